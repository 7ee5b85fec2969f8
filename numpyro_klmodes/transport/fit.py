"""Transports from draws and their gradients. Each stage is kept only if it measures better."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from .. import effort
from ..effort import DENSE_LIMIT
from ..gaussian import Gaussian, independent
from ..gaussian.curvature import low_rank_curvature
from ..gaussian.matching import differing_directions, matched
from ..gaussian.moments import moments_of, refit, tamed
from ..model.density import Density
from ..montecarlo import effective_size
from .bounds import SoftEdges
from .centring import Centring
from .drivers import Driver, find_drivers
from .hierarchy import Hierarchy, hierarchy_of, smallest_sites
from .margins import Margins
from .necks import Marginal, Profile, Stop, notable, slide
from .spreads import Basis, Curves, Spreads
from .stages import PulledBack, Stages, Transport

_CLEARLY = 0.8  # a misfit relative to that of a simpler map, under which the richer one is kept
_NEGLIGIBLE = 0.1  # misfit
_OWN_COORDINATES = 0.5  # the same for giving up a centring, which may see further than the draws
_LOOSE = 0.5  # conditional over marginal sd
_STRONG = 0.2  # a driver, under a Gaussian that is too narrow to show more than about 0.5
_JITTER = 0.03  # of a log scale, that a Gaussian over many entries can have
_HELD_OUT = 4  # one draw in so many measures what the others fitted
_NO_DRIVERS = np.zeros(0, int)


class Cloud(NamedTuple):
    """Draws, chain after chain, and the log density's gradients at them."""

    z: np.ndarray
    gradients: np.ndarray

    @classmethod
    def of(cls, target: PulledBack | Density, z: np.ndarray) -> "Cloud":
        z = z[:: -(-len(z) // effort.TRANSPORT_DRAWS(target))]
        return cls(z, target.with_gradients(z)[1]).finite()

    def finite(self) -> "Cloud":
        return self.rows((np.abs(self.z) + np.abs(self.gradients)).max(axis=1) < 1e100)

    def rows(self, keep: np.ndarray) -> "Cloud":
        return Cloud(self.z[keep], self.gradients[keep])

    def columns(self, keep: np.ndarray) -> "Cloud":
        return Cloud(self.z[:, keep], self.gradients[:, keep])

    def inside(self, stages: Stages) -> "Cloud":
        with np.errstate(all="ignore"):
            return Cloud(*stages.seen_from_inside(*self))

    def split(self) -> tuple["Cloud", "Cloud"]:
        """In runs, since neighbours in a chain are alike."""
        is_held = np.arange(len(self.z)) // 10 % _HELD_OUT == 0
        return self.rows(~is_held), self.rows(is_held)

    def joined(self, other: "Cloud") -> "Cloud":
        return Cloud(*map(np.concatenate, zip(self, other, strict=True)))


def misfit(fitted: Cloud, held: Cloud, drivers: np.ndarray = _NO_DRIVERS) -> float:
    """The Fisher divergence from the best Gaussian, given the drivers: what NUTS will feel."""
    if len(fitted.finite().z) < len(fitted.z):
        return np.inf
    with np.errstate(all="ignore"):
        frame = matched(*fitted, drivers)
        residuals = np.delete(frame.whiten(held.z) + frame.pull(held.gradients), drivers, axis=1)
        squares = np.nan_to_num(np.sum(residuals**2, axis=1), nan=1e100).clip(max=1e100)
    return float(np.mean(squares.clip(max=np.quantile(squares, 0.98))))


def blank_transport(density: Density) -> Transport:
    """With the stages of `first_transport`, so that their kernel can be compiled early."""
    hierarchy, frame = hierarchy_of(density), independent(density.model.example)
    return Transport(frame, Stages(() if hierarchy.adds_nothing else (Centring(hierarchy, hierarchy.no_data),)))


def first_transport(density: Density, rng: np.random.Generator, gaussian: Gaussian) -> Transport:
    """Before any sampling: the Gaussian itself, unless the model has a hierarchy."""
    if (hierarchy := hierarchy_of(density)).adds_nothing:
        return Transport(gaussian)
    cloud = Cloud.of(density, gaussian.sample(rng, effort.FIRST_DRAWS + 2 * min(density.dim, DENSE_LIMIT)))
    return _centred(density, rng, hierarchy, cloud) or blank_transport(density)


def _centred(density: Density, rng: np.random.Generator, hierarchy: Hierarchy, cloud: Cloud) -> Transport | None:
    if len(cloud.z) < effort.FIRST_DRAWS / 2:
        return None
    outer = Stages((Centring.fitted(hierarchy, *cloud),))
    inside = cloud.inside(outer).finite()
    return Transport(_frame(density, rng, outer, inside), outer) if len(inside.z) == len(cloud.z) else None


def refitted(density: Density, rng: np.random.Generator, transport: Transport, z: np.ndarray, ess: float) -> Transport:
    """With the same stages, so that the same kernel serves."""
    match transport:
        case Transport(_, Stages([Centring(hierarchy)]), None):
            if new := _centred(density, rng, hierarchy, Cloud.of(density, z)):
                transport = new
    return transport._replace(frame=refit(transport.frame, transport.outer.whiten(z), ess))


def _frame(
    density: Density, rng: np.random.Generator, outer: Stages, cloud: Cloud, drivers: np.ndarray = _NO_DRIVERS
) -> Gaussian:
    frame = matched(*cloud, drivers)
    if density.dim <= DENSE_LIMIT:
        return frame
    slopes, products = PulledBack(density, outer).with_gradients, effort.HESSIAN_PRODUCTS(density)
    return low_rank_curvature(slopes, frame, rng, products)


class Survey(NamedTuple):
    """What a centring leaves: the drivers, and a walk along each."""

    outer: Stages
    cloud: Cloud  # inside `outer`, like the stops
    marginal: Marginal
    walks: list[list[Stop]]

    @classmethod
    def of(cls, density: Density, rng: np.random.Generator, outer: Stages, cloud: Cloud, belong: Callable) -> "Survey":
        """`belong` says which rows lie in the mode that is surveyed."""
        cloud = cloud.inside(outer).finite()
        found = _drivers(density, outer, cloud)
        if effort.DEBUG: print("drivers", [(d.coordinate, round(d.strength,2)) for d in found])
        drivers = np.array([driver.coordinate for driver in found], int)
        marginal = Marginal(PulledBack(density, outer), rng, drivers, lambda rows: belong(outer.image(rows).z))
        if not found:
            return cls(outer, cloud, marginal, [])
        metric = moments_of(tamed(cloud.z[:, drivers]))
        first = marginal.at(metric.loc, matched(*cloud, drivers))
        if effort.DEBUG: print('misfit', first.misfit)
        walked = range(len(found) if first.is_sound else 0)
        return cls(outer, cloud, marginal, [marginal.walk(first, metric, index) for index in walked])

    def profiles(self, density: Density, log_mass: Callable[[], float]) -> tuple[Profile, ...]:
        """Of the drivers, and of the parents that the centring has freed."""
        drivers, found = self.marginal.drivers, []
        if self.walks:
            whole, metric = log_mass(), moments_of(tamed(self.cloud.z[:, drivers]))
        for index, stops in enumerate(self.walks):
            # The other drivers are integrated out as if they kept their spread.
            others = metric.log_det - np.log(metric.sd[index]) + (len(drivers) - 1) * np.log(2 * np.pi) / 2
            if len(stops) > 1:
                values, heights = zip(*((s.values[index], max(s.elbo, -1e6) + others) for s in stops), strict=True)
                found.append(Profile.of(drivers[index], values, heights, whole))
        if self.outer.maps:
            parents = smallest_sites(density.model, _kept_by(density, self.outer), effort.MAX_SLID)
            target = PulledBack(density, self.outer)
            found += filter(None, (slide(target, self.cloud.z, k) for k in np.setdiff1d(parents, drivers if self.walks else [])))
        return tuple(found)


class Scouted(NamedTuple):
    """A mode as it is known before any sampling."""

    transport: Transport
    profiles: tuple[Profile, ...]
    gaussian: Gaussian  # around the peak of the drivers' marginal density
    elbo: float


def scout(density: Density, rng: np.random.Generator, gaussian: Gaussian) -> tuple[Scouted, Callable] | None:
    """From walks alone, for a funnel that the centring leaves and that is too large to sample raw.

    It comes with a test of whether a point leads into it.
    """
    count = effort.SCOUTING_DRAWS * density.dim
    if len((cloud := Cloud.of(density, gaussian.sample(rng, count))).z) < count / 2:
        return None
    outer = _with_soft_edges(density, first_transport(density, rng, gaussian).outer, cloud)
    found = _drivers(density, outer, cloud := cloud.inside(outer).finite())
    if effort.DEBUG: print("scout", [(d.coordinate, round(d.strength,2)) for d in found], effort.time.perf_counter()-effort.T0)
    if not any(driver.strength > _STRONG for driver in found):
        return None
    drivers, target = np.array([driver.coordinate for driver in found]), PulledBack(density, outer)
    marginal = Marginal(target, rng, drivers, lambda rows: np.ones(len(rows)))
    frame = matched(*cloud, drivers)
    if effort.DEBUG: print('misfit', marginal.at(frame.loc[drivers], frame)[-2:])
    if not marginal.at(frame.loc[drivers], frame).is_sound:
        return None
    peak, metric = marginal.peak(frame)
    if effort.DEBUG: print("peak", peak.values, peak.log_density, metric.sd, effort.time.perf_counter()-effort.T0)
    walks = [marginal.walk(peak, metric, index) for index in range(len(drivers))]
    if effort.DEBUG:
        for w in walks: print([(s.values.round(2), round(s.log_density,1),round(s.misfit)) for s in w], effort.time.perf_counter()-effort.T0)
    survey = Survey(outer, Cloud.of(target, marginal.draws_around(walks, metric, count)), marginal, walks)
    layers = Stages(_layers(density, rng, survey))
    frame = matched(*survey.cloud.inside(layers).finite(), drivers)
    z = marginal.draws_at(peak, count)
    z[:, drivers] += _JITTER * rng.standard_normal((count, len(drivers)))
    local = matched(*Cloud.of(density, outer.image(z).z), drivers)
    elbo = peak.elbo + metric.entropy - metric.dim / 2
    profiles = survey.profiles(density, lambda: np.nan)
    scouted = Scouted(Transport(frame, Stages((*layers.maps, *outer.maps))), profiles, local, elbo)
    return scouted, lambda z: marginal.leads_to([*chain(*walks)], metric, outer.whiten(z))


def _drivers(density: Density, outer: Stages, cloud: Cloud) -> list[Driver]:
    return find_drivers(density.model, cloud.z, matched(*cloud, _NO_DRIVERS).pull(cloud.gradients), _kept_by(density, outer))


def best_centring(density: Density, cloud: Cloud) -> Stages:
    """Among the model's own coordinates and its plain and thorough centring."""
    fitted, held = cloud.split()
    best, least = None, misfit(fitted, held)
    for hierarchy in (hierarchy_of(density), hierarchy_of(density, thorough=True)):
        if not hierarchy.adds_nothing:
            stages = Stages((Centring.fitted(hierarchy, *fitted),))
            found = misfit(fitted.inside(stages), held.inside(stages))
            print("centring", hierarchy.thorough, least, found) if effort.DEBUG else None
            if found < (_CLEARLY * least if hierarchy.thorough else least / _OWN_COORDINATES):
                best, least = hierarchy, found
    return _with_soft_edges(density, Stages((Centring.fitted(best, *cloud),) if best else ()), cloud)


def _with_soft_edges(density: Density, outer: Stages, cloud: Cloud) -> Stages:
    """For the large sites between two bounds, if that measures better."""
    model, is_kept = density.model, _kept_by(density, outer)
    is_kept[smallest_sites(model, is_kept, effort.MAX_SLID)] = False  # as they may be drivers
    if not len(columns := np.flatnonzero(is_kept & model.by_coordinate("is_interval"))):
        return outer
    cloud = cloud.inside(outer).finite()
    edges = SoftEdges.around(matched(*cloud, _NO_DRIVERS), columns)
    before, after = (misfit(*each.split()) for each in (cloud, cloud.inside(Stages((edges,)))))
    if effort.DEBUG: print("edges", before, after)
    return Stages((edges, *outer.maps)) if after < before else outer


def _kept_by(density: Density, outer: Stages) -> np.ndarray:
    """Whether each coordinate is the same on both sides."""
    is_kept = np.ones(density.dim, bool)
    for stage in outer.maps:
        is_kept[stage.columns if isinstance(stage, SoftEdges) else ~stage.hierarchy.is_kept] = False
    return is_kept


def full_transport(density: Density, rng: np.random.Generator, survey: Survey) -> Transport:
    """The survey's centring, then layers for its drivers, a frame, and margins."""
    maps, drivers = _layers(density, rng, survey), survey.marginal.drivers
    cloud = survey.cloud.inside(Stages(maps)).finite()
    # A curve would bend a tight ridge, so a coordinate on one gets its curve after whitening.
    frame = _frame(density, rng, Stages((*maps, *survey.outer.maps)), cloud, drivers)
    if margins := Margins.fitted(cloud.z, np.flatnonzero(frame.conditional_sd > _LOOSE * frame.sd)):
        maps, cloud = (margins, *maps), cloud.inside(Stages((margins,))).finite()
        frame = _frame(density, rng, Stages((*maps, *survey.outer.maps)), cloud, drivers)
    frame = refit(frame, cloud.z, float(np.median(effective_size(frame.whiten(cloud.z).T[:64] ** 2))))
    outer, rest = Stages((*maps, *survey.outer.maps)), np.setdiff1d(np.arange(density.dim), margins.columns if margins else [])
    return Transport(frame, outer, Margins.fitted(frame.whiten(cloud.z), rest, standard=True))


def _layers(density: Density, rng: np.random.Generator, survey: Survey) -> tuple:
    """Innermost first. The walks supply draws from the necks, where the sampler may have none."""
    walks = [stops for stops in map(notable, survey.walks) if stops]
    drivers, cloud, target = survey.marginal.drivers, survey.cloud, PulledBack(density, survey.outer)
    if not len(drivers):
        return ()
    fitted, held = cloud.split()
    real = np.arange(len(fitted.z))
    if walks:
        count = max(len(cloud.z) // 4 // sum(map(len, walks)), 4)
        walked = [survey.marginal.draws_at(stop, count) for stops in walks for stop in stops]
        more = Cloud.of(target, rng.permutation(np.concatenate(walked))).split()
        fitted, held = fitted.joined(more[0]), held.joined(more[1])
    curves, rest = Curves.spanning(cloud.z, fitted.z, drivers), np.setdiff1d(np.arange(density.dim), drivers)
    options: list[tuple[Curves, Basis | None]] = [(curves, None)]
    for stops in walks if density.dim <= DENSE_LIMIT else ():
        basis = Basis(*differing_directions(stops[0].gaussian, stops[-1].gaussian, rest))
        options += [(curves, basis)] * bool(len(basis.read))
    layers, fitted, held = _greedily(options, fitted, held, lambda a, b: misfit(a.rows(real), b, drivers))
    # With the rest out of the way, the drivers' gradients show how they bend among themselves.
    options = []
    for driver in drivers if len(drivers) > 1 else ():
        others = 1.0 * (np.arange(density.dim) == drivers[drivers != driver, None])
        options.append((Curves.spanning(cloud.z, fitted.z, driver[None]), Basis(others, others)))
    return (*_greedily(options, fitted, held, lambda a, b: misfit(a.rows(real).columns(drivers), b.columns(drivers)))[0], *layers)


def _greedily(options: list, fitted: Cloud, held: Cloud, measure: Callable) -> tuple[tuple, Cloud, Cloud]:
    """The layers that help, innermost first, and the two clouds inside them."""
    layers: tuple[Spreads, ...] = ()
    least = measure(fitted, held) if options else 0
    while options and len(layers) < effort.MAX_LAYERS and least > _NEGLIGIBLE:
        trials = []
        for option in options:
            with np.errstate(all="ignore"):
                layer = Spreads.fitted(*option, *fitted)
            inside = [each.inside(Stages((layer,))) for each in (fitted, held)]
            trials.append((measure(*inside), layer, inside))
        best = int(np.argmin([trial[0] for trial in trials]))
        print("layers", least, [(round(t[0],2), t[1].offset.size) for t in trials]) if effort.DEBUG else None
        if not trials[best][0] < _CLEARLY * least:
            break
        least, layer, (fitted, held) = trials[best]
        layers, options = (layer, *layers), options[:best] + options[best + 1 :]
    return layers, fitted, held
