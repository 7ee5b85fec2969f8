"""What a centring leaves: the drivers, a walk along each, and the layers that follow from those."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from .. import effort
from ..effort import DENSE_LIMIT
from ..gaussian.matching import differing_directions, matched
from ..gaussian.moments import moments_of, tamed
from ..model.density import Density
from .bounds import SoftEdges, SoftFloors
from .centring import Centring
from .clouds import CLEARLY, NO_DRIVERS, Cloud, misfit
from .drivers import Driver, find_drivers
from .hierarchy import smallest_sites
from .marginal import Marginal, Stop, notable
from .profiles import Profile, slide
from .spreads import Basis, Curves, Spreads
from .stages import PulledBack, Stages

_NEGLIGIBLE = 0.1  # misfit
_WALKED_SHARE = 0.25  # of draws that the walks add


def kept_by(density: Density, outer: Stages) -> np.ndarray:
    """Whether each coordinate may be a driver: it stays as it is, or only gets a floor."""
    is_kept = np.ones(density.dim, bool)
    for stage in outer.maps:
        if isinstance(stage, Centring):
            is_kept &= stage.hierarchy.is_kept
        elif isinstance(stage, SoftEdges):
            is_kept[stage.columns] = False
    return is_kept


def drivers_in(density: Density, outer: Stages, cloud: Cloud) -> list[Driver]:
    """`cloud` lies inside `outer`. Whitened gradients also show what the tightest term hides."""
    white = matched(*cloud, NO_DRIVERS).pull(cloud.gradients)
    return find_drivers(density.model, cloud.z, white, kept_by(density, outer))


class Survey(NamedTuple):
    density: Density
    outer: Stages
    cloud: Cloud  # inside `outer`, like the stops
    marginal: Marginal
    walks: list[list[Stop]]  # none where Laplace's method fails

    @classmethod
    def of(
        cls,
        density: Density,
        rng: np.random.Generator,
        outer: Stages,
        cloud: Cloud,
        belong: Callable,
    ) -> Self:
        """`belong` says which rows lie in the mode that is surveyed."""
        cloud, target = cloud.inside(outer).finite(), PulledBack(density, outer)
        drivers = np.array([driver.coordinate for driver in drivers_in(density, outer, cloud)], int)
        marginal, walks = Marginal(target, rng, drivers, lambda z: belong(outer.image(z).z)), []
        if len(drivers):
            metric = moments_of(tamed(cloud.z[:, drivers]))
            if (first := marginal.at(metric.loc, matched(*cloud, drivers))).is_sound:
                walks = marginal.walks(first, metric)
        return cls(density, outer, cloud, marginal, walks)

    def profiles(self, log_mass: Callable[[], float]) -> tuple[Profile, ...]:
        """Of the drivers, and of the parents that the centring has freed."""
        density, drivers, found = self.density, self.marginal.drivers, []
        if self.walks:
            whole, metric = log_mass(), moments_of(tamed(self.cloud.z[:, drivers]))
        for index, stops in enumerate(self.walks):
            # The other drivers are integrated out as if they kept their spread.
            others = metric.log_det - np.log(
                metric.sd[index] / (2 * np.pi) ** ((metric.dim - 1) / 2)
            )
            if len(stops) > 1:
                found.append(_profile_along(stops, index, drivers[index], whole, others))
        if self.outer.maps:
            parents = smallest_sites(density.model, kept_by(density, self.outer), effort.MAX_SLID)
            target, left = (
                PulledBack(density, self.outer),
                np.setdiff1d(parents, drivers if self.walks else []),
            )
            found += filter(None, (slide(target, self.cloud.z, each) for each in left))
        return tuple(map(self._outside, found))

    def other_profiles(self, log_mass: Callable[[], float]) -> tuple[Profile, ...]:
        """Of a small model's other coordinates, in which layers could shut a branch out."""
        density, found = self.density, []
        rest = np.setdiff1d(np.flatnonzero(kept_by(density, self.outer)), self.marginal.drivers)
        for each in rest[:, None] if self.walks and density.dim <= effort.MAX_SLID else ():
            marginal, metric = self.marginal.of_others(each), moments_of(self.cloud.z[:, each])
            (stops,) = marginal.walks(marginal.at(metric.loc, matched(*self.cloud, each)), metric)
            if len(stops) > 1:
                found.append(_profile_along(stops, 0, each[0], log_mass()))
        return tuple(map(self._outside, found))

    def _outside(self, profile: Profile) -> Profile:
        """With its values in the model's coordinates."""
        for floors in (stage for stage in self.outer.maps if isinstance(stage, SoftFloors)):
            rows = np.broadcast_to(profile.values[:, None], (len(profile.values), self.density.dim))
            profile = profile._replace(values=floors.image(rows).z[:, profile.coordinate])
        return profile

    def layers(self, rng: np.random.Generator) -> Stages:
        """The walks supply draws from the necks, where the sampler may have none."""
        walks = [stops for stops in map(notable, self.walks) if stops]
        dim, drivers, cloud = self.density.dim, self.marginal.drivers, self.cloud
        if not len(drivers):
            return Stages()
        fitted, held = cloud.split()
        real = slice(len(fitted.z))
        if walks:
            count = max(int(_WALKED_SHARE * len(cloud.z)) // sum(map(len, walks)), 4)
            walked = [self.marginal.draws_at(stop, count) for stops in walks for stop in stops]
            more = Cloud.of(
                PulledBack(self.density, self.outer), rng.permutation(np.concatenate(walked))
            )
            fitted, held = map(Cloud.joined, (fitted, held), more.split(), strict=True)
        curves, rest = (
            Curves.spanning(cloud.z, fitted.z, drivers),
            np.setdiff1d(np.arange(dim), drivers),
        )
        options: list[tuple[Curves, Basis | None]] = [(curves, None)]
        for stops in walks if dim <= DENSE_LIMIT else ():
            basis = Basis(*differing_directions(stops[0].gaussian, stops[-1].gaussian, rest))
            options += [(curves, basis)] * bool(len(basis.read))
        return _greedily(options, fitted, held, lambda a, b: misfit(a.rows(real), b, drivers))


def _profile_along(
    stops: list[Stop], index: int, coordinate: int, log_mass: float, log_volume: float = 0.0
) -> Profile:
    """Of the walk's driver at `index`. `log_volume` is that of its other drivers."""
    heights = np.array([stop.elbo for stop in stops]).clip(-1e100) + log_volume
    return Profile.of(coordinate, [stop.values[index] for stop in stops], heights, log_mass)


def bends_among(drivers: np.ndarray, cloud: Cloud) -> Stages:
    """Layers in which one driver moves the others. `cloud` has the rest out of the way."""
    options = []
    for driver in drivers if len(drivers) > 1 else ():
        others = 1.0 * (np.arange(cloud.z.shape[1]) == drivers[drivers != driver, None])
        options.append((Curves.spanning(cloud.z, cloud.z, driver[None]), Basis(others, others)))
    return _greedily(
        options, *cloud.split(), lambda *both: misfit(*(c.columns(drivers) for c in both))
    )


def _greedily(options: list, fitted: Cloud, held: Cloud, measure: Callable) -> Stages:
    layers: tuple[Spreads, ...] = ()
    least = measure(fitted, held) if options else 0
    while options and len(layers) < effort.MAX_LAYERS and least > _NEGLIGIBLE:
        trials = []
        for curves, basis in options:
            with np.errstate(all="ignore"):
                layer = Spreads.fitted(curves, basis, *fitted)
            inside = [each.inside(Stages((layer,))) for each in (fitted, held)]
            trials.append((measure(*inside), layer, inside))
        best = int(np.argmin([trial[0] for trial in trials]))
        if not trials[best][0] < CLEARLY * least:
            break
        least, layer, (fitted, held) = trials[best]
        layers, options = (layer, *layers), options[:best] + options[best + 1 :]
    return Stages(layers)
