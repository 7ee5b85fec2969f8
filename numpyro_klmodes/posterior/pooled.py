"""Every mode's draws, pooled into one equally weighted sample."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..adapters.draws import read_draws
from ..numerics.chains import NUM_CHAINS, spread_effective_size
from ..numerics.gaussian import Gaussian
from ..numerics.threads import exclusive
from .confirmation import Reweighting
from .masses import Masses
from .modes import Modes
from .partition import Assignment
from .sampler import Sampler
from .symmetry import components_overlap
from .target import Target
from .walls import BREAKDOWN, breaks_down

TARGET_ESS = 4000
MAX_DRAWS = 100_000
_MAX_ELEMENTS = 10**8  # draws times dimensions


@dataclass(frozen=True)
class Budget:
    ess: float = TARGET_ESS
    draws: int = MAX_DRAWS
    gradients: int | None = None
    cautious_ess: float = 0  # the target once NUTS has had to take smaller steps

    def for_target(self, target: Target) -> "Budget":
        gradients = self.gradients or target.affordable(1e11, 600_000, 4_000_000)
        return replace(
            self, draws=min(self.draws, _MAX_ELEMENTS // target.dim), gradients=gradients
        )


@dataclass(frozen=True)
class Posterior:
    """Equally weighted draws, chain after chain, with modes numbered from the heaviest."""

    z: np.ndarray
    landmarks: tuple[np.ndarray, np.ndarray]  # a few draws, then points beyond; log densities
    density_id: str
    labels: np.ndarray
    values: dict[str, np.ndarray]
    masses: Masses
    ess: float
    order: np.ndarray  # the sampler's index of each mode
    sampler: Sampler
    budget: Budget
    exhausted: bool = False
    user_draws_rejected: str | None = None
    problems: tuple[str, ...] = ()  # every reason not to rely on the draws
    method: str = "nuts"
    solved: np.ndarray | None = None  # the coordinates whose spread is known, if not all
    reweightings: tuple[Reweighting, ...] = ()  # that confirmed a local reference's modes

    @property
    def target(self) -> Target:
        return self.sampler.target

    @property
    def improper(self) -> bool:
        return bool(self.sampler.modes.runaway_sites)

    @property
    def is_cut_off(self) -> bool:
        return BREAKDOWN in self.problems

    @property
    def copies(self) -> int:
        symmetry = self.sampler.partition.symmetry
        return symmetry.copies if symmetry else 1

    @property
    def labels_switch(self) -> bool:
        """Whether components overlap, stand empty or trade places, so labels mean little."""
        heavy = self.order[self.masses.shares > 0.05]
        for pivot in (self.sampler.partition.shapes[mode].pivot for mode in heavy):
            if pivot and components_overlap(pivot):
                return True
        records = [record for record in self.sampler.records if record.source in heavy]
        mixed = sum(min(r.relabelled.sum(), (~r.relabelled).sum()) for r in records)
        return mixed > 0.005 * sum(len(record.z) for record in records)

    def log_evidence(self) -> tuple[float, float]:
        if self.improper or self.is_cut_off or (self.method == "local" and self.problems):
            return np.nan, np.nan
        value, error = self.masses.total()
        return value + float(np.log(float(self.copies))), error

    def frame(self, mode: int) -> Gaussian:
        """The Gaussian that whitens a mode."""
        return self.sampler.tunings[self.order[mode]].frame

    def assign(self, z: np.ndarray) -> Assignment:
        partition = self.sampler.partition
        return replace(partition, shapes=tuple(partition.shapes[i] for i in self.order)).assign(z)

    @exclusive
    def aligned_draws(self, draws: Any, argument: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The mode of each of the user's draws, and the draws in that mode's labelling."""
        shapes = {name: site.shape for name, site in self.target.model.latents.items()}
        values = read_draws(draws, argument).matching(shapes, argument)
        labels, _, orders = self.assign(self.target.unconstrain(values))
        symmetry = self.sampler.partition.symmetry
        return labels, symmetry.relabel(values, orders) if symmetry else values


def search_problems(modes: Modes) -> tuple[str, ...]:
    if sites := ", ".join(modes.runaway_sites[:3]):
        return (
            f"the posterior looks improper: it does not fall off along {sites}; "
            "add a proper prior there",
        )
    early = "the mode search stopped early, while new modes were still appearing"
    return (early,) if modes.stopped_early else ()


def wall_problems(posterior: Posterior) -> tuple[str, ...]:
    sampler = posterior.sampler
    for label in np.flatnonzero(posterior.masses.shares > 0.01).tolist():
        z, frame = posterior.z[posterior.labels == label], posterior.frame(label)
        if len(z) and breaks_down(sampler.target, z, frame, np.random.default_rng(0)):
            return (BREAKDOWN,)
    return ()


def pool(sampler: Sampler, masses: Masses, budget: Budget, measure_ess: bool = True) -> Posterior:
    """Thin each mode's draws to its share of as large a sample as they allow, and interleave."""
    draws = [sampler.draws_in(mode)[0] for mode in range(len(sampler.tunings))]
    available, shares = np.array([len(z) for z in draws]), masses.shares
    size = np.min((available + 0.5)[shares > 1e-4] / shares[shares > 1e-4])
    size = max(int(min(size, available.sum())) // NUM_CHAINS * NUM_CHAINS, NUM_CHAINS)
    order = np.argsort(-shares, kind="stable")
    counts = np.diff(np.round(size * np.cumsum(shares[order])), prepend=0).astype(int)
    kept = (available[order] > 0) & ((counts > 0) | (shares[order] > 1e-4))
    order, counts = order[kept], counts[kept]
    counts[0] += size - counts.sum()
    labels = sampler.rng.permutation(np.repeat(np.arange(len(order)), counts))
    z = np.empty((size, sampler.target.dim))
    for label, (mode, count) in enumerate(zip(order, counts, strict=True)):
        picks = np.arange(count) * available[mode] // max(count, 1)
        z[labels == label] = draws[mode][picks]
    values = sampler.target.constrain(z)
    masses = Masses(masses.log_z[order], masses.log_z_se[order])
    ess = _least_ess(values, labels, masses.shares) if measure_ess else np.nan
    few = z[:: max(size // 16, 1)]
    few = np.concatenate([few, 3 * few - 2 * few.mean(axis=0)])
    return Posterior(
        z,
        (few, sampler.target.log_density(few)),
        sampler.target.model.density_id,
        labels,
        values,
        masses,
        ess,
        order,
        sampler,
        budget,
    )


def _least_ess(values: dict[str, np.ndarray], labels: np.ndarray, shares: np.ndarray) -> float:
    """Over all scalars, and within modes, whose separation would hide poor mixing."""
    least = np.inf
    for value in values.values():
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
