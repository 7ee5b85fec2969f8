"""The reference posterior: sample each mode in proportion to its mass, to a stated precision."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..adapters.draws import read_draws
from ..numerics.chains import NUM_CHAINS, spread_effective_size
from ..numerics.progress import progress
from .masses import Masses, weigh
from .modes import find_modes
from .partition import Assignment
from .sampler import MAX_DIVERGENCE_RATE, Sampler
from .symmetry import components_overlap
from .target import Target
from .user_draws import adopt

TARGET_ESS = 4000
MAX_DRAWS = 100_000
_RELIABLE_ESS = 1000
_TARGET_MASS_SE, _RELIABLE_MASS_SE = 0.003, 0.02
_MAX_ELEMENTS = 10**8  # draws times dimensions
_DRAWS_PER_ESS = 2.4  # what whitened NUTS needs for squared deviations


@dataclass(frozen=True)
class Budget:
    ess: float = TARGET_ESS
    draws: int = MAX_DRAWS
    gradients: int | None = None

    def for_target(self, target: Target) -> "Budget":
        gradients = self.gradients or target.affordable(1e11, 600_000, 4_000_000)
        return Budget(self.ess, min(self.draws, _MAX_ELEMENTS // target.dim), gradients)


@dataclass(frozen=True)
class Posterior:
    """Equally weighted draws, chain after chain, with modes numbered from the heaviest."""

    z: np.ndarray
    log_p: np.ndarray
    labels: np.ndarray
    values: dict[str, np.ndarray]
    masses: Masses
    ess: float
    order: np.ndarray  # the sampler's index of each mode
    sampler: Sampler
    budget: Budget
    exhausted: bool = False
    user_draws_rejected: str | None = None

    @property
    def target(self) -> Target:
        return self.sampler.target

    @property
    def improper(self) -> bool:
        return bool(self.sampler.modes.runaway_sites)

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
        if self.improper:
            return np.nan, np.nan
        value, error = self.masses.total()
        return value + float(np.log(float(self.copies))), error

    def assign(self, z: np.ndarray) -> Assignment:
        partition = self.sampler.partition
        return replace(partition, shapes=tuple(partition.shapes[i] for i in self.order)).assign(z)

    def aligned_draws(self, draws: Any, argument: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The mode of each of the user's draws, and the draws in that mode's labelling."""
        shapes = {name: site.shape for name, site in self.target.model.latents.items()}
        values = read_draws(draws, argument).matching(shapes, argument)
        labels, _, orders = self.assign(self.target.unconstrain(values))
        symmetry = self.sampler.partition.symmetry
        return labels, symmetry.relabel(values, orders) if symmetry else values

    @cached_property
    def problems(self) -> tuple[str, ...]:
        """Every reason not to rely on these draws."""
        modes, found = self.sampler.modes, []
        if modes.runaway_sites:
            return (
                f"the posterior looks improper: it does not fall off along "
                f"{', '.join(modes.runaway_sites[:3])}; add a proper prior there",
            )
        if modes.stopped_early:
            found.append("the mode search stopped early, while new modes were still appearing")
        # Where steps had to shrink, a chain can look sound while it avoids a funnel's neck.
        cautious = self.masses.shares @ [self.sampler.tunings[m].caution > 1 for m in self.order]
        if self.ess < min(TARGET_ESS if cautious > 0.05 else _RELIABLE_ESS, self.budget.ess):
            found.append(f"NUTS mixed poorly (ESS {self.ess:.0f} in {len(self.z):,} draws)")
        rate = self.masses.shares @ [self.sampler.divergence_rate(mode) for mode in self.order]
        if rate > (MAX_DIVERGENCE_RATE if self.ess >= min(self.budget.ess, TARGET_ESS) else 0):
            found.append(f"{rate:.2%} of NUTS transitions diverged, as they do in a funnel")
        if self.masses.share_se.max() > _RELIABLE_MASS_SE:
            found.append(f"mode masses are uncertain by {self.masses.share_se.max():.2f}")
        return tuple(found)


def estimate_posterior(
    target: Target,
    rng: np.random.Generator,
    budget: Budget,
    *,
    hints: np.ndarray | None = None,
    user_draws: np.ndarray | None = None,
    fold: bool,
    progress_bar: bool,
) -> Posterior:
    budget = budget.for_target(target)
    modes = find_modes(target, rng, hints, fold=fold, progress_bar=progress_bar)
    sampler = Sampler(target, rng, modes)
    if modes.runaway_sites:
        sampler.sample(0, 25)
        return replace(_pool(sampler, _unweighed(sampler), budget), exhausted=True)
    rejected = None if user_draws is None else adopt(sampler, user_draws)
    if sampler.records:
        sufficient = replace(budget, ess=min(budget.ess, _RELIABLE_ESS))
        return _sample_on(sampler, sufficient, 0, progress_bar)
    with progress(progress_bar, "Tuning NUTS", "draws") as bar:
        sampler.on_draws = bar.update
        for mode in range(len(sampler.tunings)):
            sampler.tune(mode, (budget.gradients or 0) / 3)
    if len(sampler.tunings) > 1 or sampler.partition.symmetry:
        sampler.reshape_partition(weigh(sampler).log_z)
    posterior = _sample_on(sampler, budget, _DRAWS_PER_ESS * budget.ess, progress_bar)
    return replace(posterior, user_draws_rejected=rejected)


def refine(
    posterior: Posterior, target: Target, rng: np.random.Generator, progress_bar: bool
) -> Posterior:
    """The same posterior with about three times the ESS, as far as the budget allows."""
    budget = replace(posterior.budget, ess=3 * posterior.ess)
    sampler = posterior.sampler.fork(target, rng)
    refined = _sample_on(sampler, budget, 3 * len(posterior.z), progress_bar)
    return replace(
        refined, budget=posterior.budget, user_draws_rejected=posterior.user_draws_rejected
    )


def redraw(posterior: Posterior, rng: np.random.Generator, progress_bar: bool) -> Posterior:
    """New draws from the same tuned chains."""
    sampler = posterior.sampler.fork(posterior.target, rng)
    sampler.records, sampler.gradients = [], 0
    for mode in range(len(sampler.tunings)):
        sampler.sample(mode, 100)
    return _sample_on(
        sampler, posterior.budget, _DRAWS_PER_ESS * posterior.budget.ess, progress_bar
    )


def _sample_on(sampler: Sampler, budget: Budget, wanted: float, progress_bar: bool) -> Posterior:
    several = len(sampler.tunings) > 1
    masses = weigh(sampler) if several else _unweighed(sampler)
    with progress(progress_bar, "Running NUTS", "draws", total=0) as bar:
        sampler.on_draws = bar.update
        while True:
            wanted = min(wanted, budget.draws)
            _fill(sampler, masses.shares * wanted, budget, bar)
            masses = weigh(sampler) if several else masses
            posterior = _pool(sampler, masses, budget)
            shortfall = max(
                budget.ess / posterior.ess, (masses.share_se.max() / _TARGET_MASS_SE) ** 2
            )
            room = min(
                budget.draws / max(wanted, len(posterior.z)),
                (budget.gradients or 0) / max(sampler.gradients, 1),
            )
            hopeless = 2 * room * posterior.ess < min(_RELIABLE_ESS, budget.ess)
            if shortfall <= 1 or room <= 1.02 or hopeless:
                break
            wanted = max(1.05 * wanted, len(posterior.z) * min(1.1 * shortfall, 3))
    sampler.on_draws = None
    posterior = posterior if several else replace(posterior, masses=weigh(sampler))
    return replace(posterior, exhausted=room <= 1.02 or hopeless)


def _fill(sampler: Sampler, counts: np.ndarray, budget: Budget, bar: Any) -> None:
    """Sample until each mode has its count of draws, or the gradients are spent."""
    for mode, count in enumerate(counts):
        for _ in range(50):  # a chain may spend most of its draws in other modes
            have = len(sampler.draws_in(mode)[0])
            spent = sampler.gradients >= (budget.gradients or 0)
            if have >= count or (spent and have):
                break
            # In steps, so that divergences and the budget are noticed early.
            step = min(count - have, max(2 * have, 400) if spent else max(2 * have, 4000))
            bar.total = bar.n + int(count - have)
            sampler.sample(mode, int(np.ceil(step / NUM_CHAINS)))
            if sampler.gradients < (budget.gradients or 0) / 2:
                sampler.slow_down(mode)


def _unweighed(sampler: Sampler) -> Masses:
    log_z = np.full(len(sampler.tunings), -np.inf)
    log_z[0] = 0
    return Masses(log_z, np.zeros_like(log_z))


def _pool(sampler: Sampler, masses: Masses, budget: Budget) -> Posterior:
    """Thin each mode's draws to its share of as large a sample as they allow, and interleave."""
    draws = [sampler.draws_in(mode) for mode in range(len(sampler.tunings))]
    available, shares = np.array([len(z) for z, _ in draws]), masses.shares
    size = np.min((available + 0.5)[shares > 1e-4] / shares[shares > 1e-4])
    size = max(int(min(size, available.sum())) // NUM_CHAINS * NUM_CHAINS, NUM_CHAINS)
    order = np.argsort(-shares, kind="stable")
    counts = np.diff(np.round(size * np.cumsum(shares[order])), prepend=0).astype(int)
    kept = (available[order] > 0) & ((counts > 0) | (shares[order] > 1e-4))
    order, counts = order[kept], counts[kept]
    counts[0] += size - counts.sum()
    labels = sampler.rng.permutation(np.repeat(np.arange(len(order)), counts))
    z, log_p = np.empty((size, sampler.target.dim)), np.empty(size)
    for label, (mode, count) in enumerate(zip(order, counts, strict=True)):
        picks = np.arange(count) * available[mode] // max(count, 1)
        z[labels == label], log_p[labels == label] = (array[picks] for array in draws[mode])
    values = sampler.target.constrain(z)
    masses = Masses(masses.log_z[order], masses.log_z_se[order])
    ess = _least_ess(values, labels, masses.shares)
    return Posterior(z, log_p, labels, values, masses, ess, order, sampler, budget)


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
