"""The reference posterior: sample each mode in proportion to its mass, to a stated precision."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..numerics.chains import NUM_CHAINS
from ..numerics.progress import progress
from .masses import Masses, weigh
from .modes import find_modes
from .pooled import TARGET_ESS, Budget, Posterior, pool, search_problems, wall_problems
from .sampler import MAX_DIVERGENCE_RATE, Sampler
from .target import Target
from .user_draws import adopt

MAX_NUTS_LATENTS = 10_000
_RELIABLE_ESS = 1000
_TARGET_MASS_SE, _RELIABLE_MASS_SE = 0.003, 0.02
_DRAWS_PER_ESS = 2.4  # what whitened NUTS needs for squared deviations
_LONG_RUN = 600.0  # seconds


def _check_size(target: Target) -> None:
    if target.dim > MAX_NUTS_LATENTS:
        raise ValueError(
            f"model has {target.dim:,} latent dimensions; for a NUTS reference the limit is "
            f"{MAX_NUTS_LATENTS:,}. Use audit(..., reference='local') with var_names."
        )


def start_compiling(target: Target) -> None:
    """In the order of use, with NUTS early because it takes longest."""
    _check_size(target)
    target.start_compiling(
        "gradient_program",
        "nuts",
        "prior_program",
        "point_program",
        "density_program",
        "constrain_program",
    )


def _warn_if_long(target: Target, budget: Budget) -> None:
    timings = []
    for _ in range(3):  # the first waits for compilation
        start = time.perf_counter()
        target.at(target.model.example)
        timings.append(time.perf_counter() - start)
    gradients = _DRAWS_PER_ESS * budget.ess * max(7, 4 * target.dim**0.25)
    if (seconds := gradients * min(timings)) > _LONG_RUN:
        warnings.warn(
            f"The NUTS reference will take roughly {seconds / 60:,.0f} minutes or more, at "
            f"{1000 * min(timings):.0f} ms a gradient. reference='local' needs no MCMC.",
            stacklevel=2,
        )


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
    _warn_if_long(target, budget)
    modes = find_modes(target, rng, hints, fold=fold, progress_bar=progress_bar)
    sampler = Sampler(target, rng, modes)
    if modes.runaway_sites:
        sampler.sample(0, 25)
        return replace(
            pool(sampler, _unweighed(sampler), budget),
            exhausted=True,
            problems=search_problems(modes),
        )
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
    """New draws from the same tuned chains. A local reference has no chains, and no noise."""
    if posterior.method == "local":
        return posterior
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
            posterior = pool(sampler, masses, budget)
            # A short run can miss a funnel's neck, so a sign of one asks for full precision.
            if any(tuning.caution for tuning in sampler.tunings):
                budget = replace(budget, ess=max(budget.ess, budget.cautious_ess))
                posterior = replace(posterior, budget=budget)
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
    problems = (
        *wall_problems(posterior),
        *search_problems(sampler.modes),
        *_sampling_problems(posterior),
    )
    return replace(posterior, exhausted=room <= 1.02 or hopeless, problems=problems)


def _sampling_problems(posterior: Posterior) -> Iterator[str]:
    sampler, ess, shares = posterior.sampler, posterior.ess, posterior.masses.shares
    full = min(TARGET_ESS, posterior.budget.ess)
    # Where steps had to shrink, a chain can look sound while it avoids a funnel's neck.
    cautious = shares @ [sampler.tunings[mode].caution > 1 for mode in posterior.order]
    if ess < (needed := full if cautious > 0.05 else min(_RELIABLE_ESS, full)):
        yield f"NUTS fell short (ESS {ess:,.0f} of the {needed:,.0f} needed)"
    rate = shares @ [sampler.divergence_rate(mode) for mode in posterior.order]
    if rate > (MAX_DIVERGENCE_RATE if ess >= full else 0):
        yield f"1 in {1 / rate:,.0f} NUTS transitions diverged, as they do in a funnel"
    if (error := posterior.masses.share_se.max()) > _RELIABLE_MASS_SE:
        yield f"mode masses are uncertain by {error:.2f}"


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
