"""The posterior as a value, and the interface of the methods that estimate it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..effort import LARGE, NUM_CHAINS, Budget
from ..gaussian import Gaussian
from ..model.density import Density
from ..model.draws import read_draws
from ..model.job import Job, one_at_a_time
from ..model.quantities import Quantities
from ..model.symmetry import Symmetry
from ..model.walls import breaks_down
from ..montecarlo import Design, Estimate, spread_effective_size
from ..results.reference import Searched
from ..transport.stages import Transport
from .agreement import classes_of
from .ambiguous import NO_UNITS, Ambiguous
from .partition import NEGLIGIBLE_SHARE, NOTABLE_SHARE, Assignment, Masses, Partition, Shape
from .problems import CUT_OFF, IMPROPER, Problem

_HEAVY_SHARE = 0.05  # of a mode whose labels matter
_STRAY_REACH = 10.0  # sds of a poor optimum, in each coordinate
_MAX_SWITCH_RATE = 0.005  # of its draws; fewer cannot move a moment


class Request(NamedTuple):
    budget: Budget = Budget()
    wanted: np.ndarray | None = None  # the coordinates whose spread is needed, if not all
    hints: tuple[np.ndarray, ...] = ()  # points to search from, so that no mode there is missed
    guide_draws: tuple[np.ndarray, ...] = ()  # a few from each guide that will be judged

    def with_hints(self, z: np.ndarray, count: int = 8) -> Request:
        finite = z[np.isfinite(z).all(axis=1)]
        return self._replace(hints=(*self.hints, *finite[:: max(len(finite) // count, 1)][:count]))


class ReferenceMethod(ABC):
    """A way to estimate a posterior. It keeps no state: that goes into `Posterior.state`."""

    name: str  # as in `reference=name`
    title: str
    is_approximate = False  # so that its numbers are the posterior's only if it has no problems
    coords: Mapping = MappingProxyType({})  # labels that came with the user's argument
    dims: Mapping = MappingProxyType({})

    def prepare(self, density: Density) -> None:  # noqa: B027
        """Refuse a model that is out of reach, and start compiling."""

    @abstractmethod
    def estimate(self, job: Job, request: Request) -> Posterior: ...

    def doubt(self, posterior: Posterior) -> str:
        """What its problems mean for the user."""
        return f"The reference cannot vouch for a guide: {posterior.reasons}."

    def sample_on(self, job: Job, posterior: Posterior) -> Posterior | None:
        """The same posterior more precisely, if the budget allows."""
        return None

    def redraw(self, job: Job, posterior: Posterior) -> Posterior:
        """With new noise, so that a guide that was fitted to the old draws cannot exploit it."""
        return posterior

    def for_question(self, job: Job, posterior: Posterior) -> Posterior | None:
        """One that was made earlier, judged on what is asked now; None if that takes a new one."""
        return posterior

    def unknown_rows(self, posterior: Posterior, quantities: Quantities) -> np.ndarray | bool:
        """Those that the draws do not stand for, though there is no problem."""
        return False


class Mode(NamedTuple):
    shape: Shape  # which decides the points that belong to it
    frame: Gaussian  # which whitens it
    z: np.ndarray  # all its draws: a light mode has more than its share of the pooled ones
    switch_rate: float = 0.0  # the share of them that their chain held in another labelling


class Unlisted(NamedTuple):
    """Of a posterior whose basins are pooled as they are, with no labelling in common."""

    symmetry: Symmetry | None
    assign: Callable[[np.ndarray], np.ndarray] | None  # by the asked rows, if those have modes
    chains: int  # each from a start of its own


@dataclass(frozen=True, eq=False)
class Posterior:
    """Equally weighted draws, chain after chain, with modes numbered from the heaviest.

    Make one with `pool`.
    """

    method: ReferenceMethod
    density: Density
    z: np.ndarray
    labels: np.ndarray  # each draw's mode
    values: dict[str, np.ndarray]  # by latent site, constrained
    modes: tuple[Mode, ...]
    masses: Masses
    independent: bool  # or else they come from chains
    ess: float  # NaN if they are independent
    landmarks: tuple[np.ndarray, np.ndarray]  # a few draws, then points beyond; log densities
    density_id: str
    budget: Budget
    symmetry: Symmetry | None = None  # whose copies are folded into one labelling
    unlisted: Unlisted | None = None
    sound_for: tuple[str, ...] | None = None  # the rows that its ESS is about, if not every latent
    poor: tuple[Shape, ...] = ()  # optima with too little mass to be modes
    searched: Searched = field(default_factory=Searched)
    ambiguous: Ambiguous = NO_UNITS
    problems: tuple[Problem, ...] = ()  # every reason not to rely on the draws
    replaced: Problem | None = None  # why the user's own reference was not used
    solved: np.ndarray | None = None  # the coordinates whose spread is known, if not all
    gaussian: Gaussian | None = None  # if it is known to be this one
    strands: Transport | None = None  # that nearly whitens a large model
    state: Any = None  # the method's own, and as immutable

    def __post_init__(self) -> None:
        self.z.flags.writeable = self.labels.flags.writeable = False

    def with_problems(self, problems: Iterable[Problem]) -> Posterior:
        """With the method's own problems, after any failure of the model's arithmetic."""
        found = replace(self, problems=tuple(problems))
        notable = np.flatnonzero(self.masses.shares > NOTABLE_SHARE)
        modes = ((self.z[self.labels == index], self.modes[index].frame) for index in notable)
        if not found.fatal and any(len(z) and breaks_down(self.density, z, f) for z, f in modes):
            return replace(self, problems=(CUT_OFF, *found.problems))
        return found

    @property
    def fatal(self) -> Problem | None:
        """The problem that leaves it with no moments at all, if there is one."""
        return next((p for p in self.problems if p.code in (IMPROPER.code, CUT_OFF.code)), None)

    @property
    def is_product(self) -> bool:
        """Whether its one row of modes holds every combination of some units' modes."""
        return bool(self.unlisted and self.ambiguous.units)

    @property
    def reasons(self) -> str:
        return "; ".join(map(str, self.problems))

    @property
    def is_unconfirmed(self) -> bool:
        return self.method.is_approximate and bool(self.problems)

    @property
    def design(self) -> Design:
        return Design(self.independent, self.labels, self.masses.log_z_se, self.density.dim > LARGE)

    @property
    def copies(self) -> int:
        return self.symmetry.copies if self.symmetry else 1

    @property
    def labels_switch(self) -> bool:
        """Whether components overlap, stand empty or trade places, so labels mean little."""
        return any(
            mode.switch_rate > _MAX_SWITCH_RATE or self.symmetry.overlaps(mode.shape.pivot)
            for mode, share in zip(self.modes, self.masses.shares, strict=True)
            if self.symmetry and mode.shape.pivot and share > _HEAVY_SHARE
        )

    def blurring(self, asked: Quantities) -> Symmetry | None:
        """The symmetry that takes the meaning from its sites, if one does.

        A trade of scale leaves them a distribution, on which they are judged if they are named.
        """
        if self.unlisted:
            return self.unlisted.symmetry
        if self.symmetry and (
            self.labels_switch
            or (not asked.restricted and self.symmetry.is_mostly_traded(self.values))
        ):
            return self.symmetry
        return None

    @property
    def log_evidence(self) -> Estimate:
        if self.fatal or self.is_unconfirmed:
            return Estimate(np.nan, np.nan)
        value, error = self.masses.total()
        return Estimate(value + float(np.log(float(self.copies))), error)

    def mode_table(self) -> pd.DataFrame:
        columns = {"posterior_mass": self.masses.shares, "posterior_mass_se": self.masses.share_se}
        return pd.DataFrame({**columns, "copies": self.copies}).rename_axis("mode")

    def unit_table(self, asked: Quantities, guide: np.ndarray | None = None) -> pd.DataFrame:
        names = asked.coordinate_labels() if self.ambiguous.units else np.empty(0)
        return self.ambiguous.table(names, self.z, self.design, guide)

    def answers(self, asked: Quantities, rng: np.random.Generator) -> np.ndarray:
        """For each mode, its class: modes that agree on the asked rows give one answer."""
        if not asked.restricted or len(self.modes) == 1 or self.unlisted:
            return np.arange(len(self.modes))
        return classes_of([asked.at(m.z[:: max(len(m.z) // 2000, 1)], rng) for m in self.modes])

    def assign(self, z: np.ndarray) -> Assignment:
        if self.unlisted and self.unlisted.assign:
            return Assignment(self.unlisted.assign(z), z, np.empty((len(z), 0), int))
        return Partition(tuple(mode.shape for mode in self.modes), self.symmetry).assign(z)

    def strays(self, z: np.ndarray) -> np.ndarray:
        """The points that lie on a poor optimum, and so in no mode."""
        found, some = np.zeros(len(z), bool), self.z[:: max(len(self.z) // 1000, 1)]

        def lie_on(shape: Shape, z: np.ndarray) -> np.ndarray:
            labels, z, _ = Partition((shape, *(m.shape for m in self.modes)), self.symmetry).assign(
                z
            )
            return (labels == 0) & (shape.gaussian.distance2(z) < _STRAY_REACH**2 * z.shape[1])

        for shape in self.poor:
            if lie_on(shape, z[:: max(len(z) // 64, 1)]).any() and not lie_on(shape, some).any():
                found |= lie_on(shape, z)
        return found

    @one_at_a_time
    def aligned_draws(self, draws: Any, argument: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The mode of each of the user's draws, and the draws in that mode's labelling."""
        values = read_draws(draws, argument).matching(self.density.model.shapes, argument)
        labels, _, orders = self.assign(self.density.unconstrain(values))
        return labels, self.symmetry.relabel(values, orders) if self.symmetry else values


def pool(
    job: Job,
    method: ReferenceMethod,
    modes: Sequence[Mode],
    masses: Masses,
    *,
    independent: bool,
    judged: Callable[[np.ndarray], np.ndarray] | None = None,
    poor: Sequence[Shape] = (),
    ess: float | None = None,
    **fields: Any,
) -> Posterior:
    """Thin each mode's draws to its share of as large a sample as they allow, and interleave.

    `judged` gives the (draw, row) values that the ESS is about, if not the latent sites.
    """
    density, shares = job.density, masses.shares
    available, counted = np.array([len(mode.z) for mode in modes]), shares > NEGLIGIBLE_SHARE
    size = np.min((available + 0.5)[counted] / shares[counted])
    size = max(int(min(size, available.sum())) // NUM_CHAINS * NUM_CHAINS, NUM_CHAINS)
    order = np.argsort(-shares, kind="stable")
    counts = np.diff(np.round(size * np.cumsum(shares[order])), prepend=0).astype(int)
    kept = (available[order] > 0) & ((counts > 0) | counted[order])
    poor = *poor, *(modes[index].shape for index in order[~kept])
    order, counts = order[kept], counts[kept]
    counts[0] += size - counts.sum()
    labels = job.rng.permutation(np.repeat(np.arange(len(order)), counts))
    z = modes[order[0]].z
    if len(z) != size or len(order) > 1:  # or else a copy would only double the memory
        z = np.empty((size, density.dim))
        for label, (mode, count) in enumerate(zip(order, counts, strict=True)):
            z[labels == label] = modes[mode].z[np.arange(count) * available[mode] // max(count, 1)]
    values, masses = density.constrain(z), masses.of(order)
    few = z[:: max(size // 16, 1)]
    few = np.concatenate([few, 3 * few - 2 * few.mean(axis=0)])
    return Posterior(
        method,
        density,
        z,
        labels,
        values,
        tuple(modes[index] for index in order),
        masses,
        independent,
        np.nan
        if independent
        else ess or _least_ess([judged(z)] if judged else values.values(), labels, masses.shares),
        (few, density.log_density(few)),
        density.model.density_id,
        poor=poor,
        **fields,
    )


def _least_ess(values: Iterable[np.ndarray], labels: np.ndarray, shares: np.ndarray) -> float:
    """Over all scalars, and within modes, whose separation would hide poor mixing."""
    least = np.inf
    for value in values:
        rows = value.reshape(len(value), -1).T
        if not len(rows):
            continue
        variances = [
            share**2 / spread_effective_size(rows if share == 1 else rows[:, labels == mode])
            for mode, share in enumerate(shares)
            if (labels == mode).any()
        ]
        least = min(least, 1 / np.max(np.sum(variances, axis=0)))
    return float(least)
