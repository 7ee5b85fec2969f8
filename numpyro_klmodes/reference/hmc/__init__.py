"""The reference for large models: many short HMC chains, in coordinates that use the structure.

The coordinates only save time. Metropolis steps correct each unit's skew, however many there are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from tqdm.auto import tqdm

from ... import effort
from ...effort import HMC_CHAINS, Budget
from ...gaussian import Gaussian, independent
from ...gaussian.moments import moments_of
from ...model.density import Density
from ...model.job import Job
from ...montecarlo import bridge, spread_effective_size
from ...transport.stages import Transport
from ..partition import Masses, Shape
from ..posterior import Mode, Posterior, ReferenceMethod, Request, pool
from ..problems import DIVERGENCES, LOW_ESS, MAX_DIVERGENCE_RATE, Problem
from ..tails import FAR_TAIL, NOTABLE_VARIANCE, variance_along
from .frames import Framed, framed
from .paths import Points, points_at
from .warm_up import Tuned, warmed_up

_GROWTH = 3  # of the sample, at most, between two looks at it
_FIRST_LOOK, _LONG = 32, 400  # draws of each chain; after which those that differ are stuck
_LEFT_OUT, _LEAST = 0.02, 0.15  # of a site's entries; which need only this share of the ESS
_ROOMY = 5  # draws that are kept for each effective one
_RARE = MAX_DIVERGENCE_RATE / 2  # and left alone
_FAR, _SEEN = 4.0, 2.0  # sds; and how many times the draws' variance out there a probe may find
_UNWEIGHED = Masses(np.zeros(1), np.zeros(1), is_absolute=False)
_BRIDGE_DRAWS = 256
_HOPELESS_SPREAD = 6.0  # sd of the log weights, from which no bridge can hold


@dataclass(frozen=True)
class HmcState:
    """All that it takes to sample on."""

    found: Framed
    tuned: Tuned
    log_weights: np.ndarray  # of the draws so far against the transport, as (chain, draw)
    ess: float = 0.0  # the least of any site, leaving out the worst entries of a large one
    thinning: int = 1
    divergences: int = 0
    is_spent: bool = False


class Hmc(ReferenceMethod):
    name, title = "hmc", "HMC"

    def doubt(self, posterior: Posterior) -> str:
        return f"{super().doubt(posterior)} Try reference='nuts', or reparameterise the model."

    def prepare(self, density: Density) -> None:
        density.start_compiling("gradient", "density", "prior", "constrain")

    def estimate(self, job: Job, request: Request) -> Posterior:
        found = framed(job, request)
        assert found is not None
        return self.sampled(job, found, request.budget)

    def sampled(self, job: Job, found: Framed, budget: Budget) -> Posterior:
        budget = budget.on(job.density)
        if found.is_improper:  # a few draws, only so that there is something to show
            z = found.transport.sample(job.rng, HMC_CHAINS * _FIRST_LOOK)[0]
            mode = Mode(Shape(frame := _frame_of(z), 0.0), frame, z)
            posterior = pool(job, self, [mode], _UNWEIGHED, independent=True, budget=budget)
            return replace(posterior, problems=found.problems)
        budget = replace(budget, ess=effort.HMC_ESS) if budget.is_frugal else budget
        state = HmcState(
            found, warmed_up(job, found.transport, found.rivals), np.empty((HMC_CHAINS, 0))
        )
        return _sample(job, state, None, budget)

    def sample_on(self, job: Job, posterior: Posterior) -> Posterior | None:
        if posterior.state.is_spent:
            return None
        budget = replace(posterior.budget, ess=_GROWTH * posterior.state.ess)
        finer = _sample(job, posterior.state, posterior.z, budget)
        return replace(finer, budget=posterior.budget, replaced=posterior.replaced)

    def redraw(self, job: Job, posterior: Posterior) -> Posterior:
        old = posterior.state
        state = HmcState(
            old.found,
            replace(old.tuned, gradients=0),
            old.log_weights[:, :0],
            thinning=old.thinning,
        )
        return _sample(job, state, None, posterior.budget)


def _sample(job: Job, state: HmcState, earlier: np.ndarray | None, budget: Budget) -> Posterior:
    """Until the ESS is reached or the budget is spent. Slow chains are thinned to save memory."""
    dim, most = job.density.dim, max(budget.draws // HMC_CHAINS, _FIRST_LOOK)
    z = np.empty((HMC_CHAINS, 0, dim)) if earlier is None else earlier.reshape(HMC_CHAINS, -1, dim)
    wanted = max(1.5 * budget.ess / HMC_CHAINS, _FIRST_LOOK)
    wanted = z.shape[1] * budget.ess / state.ess if z.size else wanted
    with job.progress("Running HMC", "draws", total=0) as bar:
        while True:
            while (
                z.size
                and wanted > min(most, _ROOMY * budget.ess / HMC_CHAINS)
                and _is_slow(state, z)
            ):
                state = replace(
                    state,
                    log_weights=state.log_weights[:, ::-2][:, ::-1],
                    thinning=2 * state.thinning,
                )
                z, wanted = z[:, ::-2][:, ::-1], wanted / 2
            count = max(int(min(wanted, most)), z.shape[1])
            bar.total = bar.n + HMC_CHAINS * state.thinning * (count - z.shape[1])
            state, z = _extended(job, state, z, count, bar)
            ess, least = _sizes(job.density, z.reshape(-1, dim))
            state, room = replace(state, ess=ess), budget.gradients / state.tuned.gradients
            room = room if _is_slow(state, z) else min(room, most / count)
            is_stuck = count * state.thinning >= _LONG and least < HMC_CHAINS
            is_spent = is_stuck or room < 1.05 or 4 * room * ess < _needed(budget)
            if ess >= budget.ess or is_spent:
                break
            wanted = count * min(1.15 * budget.ess / ess, _GROWTH, room)
    return _posterior(job, replace(state, is_spent=is_spent), z.reshape(-1, dim), least, budget)


def _is_slow(state: HmcState, z: np.ndarray) -> bool:
    """Whether every other draw would tell nearly as much."""
    return z.shape[1] >= _FIRST_LOOK and state.ess < HMC_CHAINS * z.shape[1] / _ROOMY


def _sizes(density: Density, z: np.ndarray) -> tuple[float, float]:
    """The least ESS without each site's worst entries, which mostly show noise; and with them."""
    values = (value.reshape(len(z), -1).T for value in density.constrain(z).values() if value.size)
    sizes = list(map(spread_effective_size, values))
    most = min(np.quantile(own, _LEFT_OUT, method="lower") for own in sizes)
    return float(most), float(min(map(np.min, sizes)))


def _extended(
    job: Job, state: HmcState, earlier: np.ndarray, count: int, bar: tqdm
) -> tuple[HmcState, np.ndarray]:
    done, tuned, divergences = earlier.shape[1], state.tuned, state.divergences
    z, log_weights = np.empty((HMC_CHAINS, count, job.density.dim)), np.empty((HMC_CHAINS, count))
    z[:, :done], log_weights[:, :done] = earlier, state.log_weights
    for index in range(done, count):
        for _ in range(state.thinning):
            tuned, move = tuned.after_move(job)
            divergences += move.divergences
            if move.divergences and divergences > _RARE * (index + 1) * state.thinning * HMC_CHAINS:
                tuned = replace(tuned, size=tuned.size * 0.9)
            bar.update(HMC_CHAINS)
        z[:, index], log_weights[:, index] = move.points.z, _log_weights(move.points)
    return replace(state, tuned=tuned, log_weights=log_weights, divergences=divergences), z


def _log_weights(points: Points) -> np.ndarray:
    return points.log_p - independent(0 * points.white[0]).log_density(points.white)


def _needed(budget: Budget) -> float:
    """The ESS from which errors can be trusted; the largest models have room for fewer draws."""
    return min(effort.HMC_ESS / 2, budget.ess, budget.draws / 4)


def _posterior(job: Job, state: HmcState, z: np.ndarray, ess: float, budget: Budget) -> Posterior:
    frame = _frame_of(z)
    masses = _evidence(job, state.tuned.transport, state.log_weights.ravel())
    mode = Mode(Shape(frame, masses.log_z[0]), frame, z)
    posterior = pool(
        job,
        Hmc(),
        [mode],
        masses,
        independent=False,
        ess=ess,
        budget=budget,
        searched=state.found.searched,
        strands=state.tuned.transport,
        state=state,
    )
    return posterior.with_problems(_problems(job, posterior, state))


def _frame_of(z: np.ndarray) -> Gaussian:
    return moments_of(z[:: max(len(z) // 500, 1)], correlated=False).correlated()


def _evidence(job: Job, transport: Transport, log_weights: np.ndarray) -> Masses:
    """Out of reach where the skews of thousands of units add up."""
    if log_weights.std() < _HOPELESS_SPREAD:
        white = job.rng.standard_normal((_BRIDGE_DRAWS, job.density.dim))
        proposed = _log_weights(points_at(job.density, transport.stages, white))
        if np.isfinite((found := bridge(log_weights, proposed))[1]):
            return Masses(*np.array(found)[:, None])
    return _UNWEIGHED


def _problems(job: Job, posterior: Posterior, state: HmcState) -> Iterator[Problem]:
    yield from state.found.problems
    needed = _needed(posterior.budget)
    for ess, least in ((state.ess, needed), (posterior.ess, _LEAST * needed)):
        if ess < least:
            yield LOW_ESS(sampler="HMC", ess=ess, needed=least)
            break
    moves = len(posterior.z) * state.thinning
    if state.divergences > max(MAX_DIVERGENCE_RATE * moves, 2):
        yield DIVERGENCES(sampler="HMC", period=moves / state.divergences)
    yield from _far_tails(job, posterior, state.tuned)


def _far_tails(job: Job, posterior: Posterior, tuned: Tuned) -> Iterator[Problem]:
    """Of the globals, with the locals following. Among thousands of those, some would stray."""
    stages, shared = tuned.transport.stages, tuned.transport.outer.maps[-1].layout.shared
    if not len(shared):
        return
    some = posterior.z[:: -(-len(posterior.z) // effort.TAIL_DRAWS(job.density))]
    white = stages.whiten(some)[:, shared]
    mean, sd = white.mean(axis=0), white.std(axis=0)
    axes = 1.0 * (shared[:, None] == np.arange(job.density.dim))

    def through(draw: np.ndarray) -> np.ndarray:
        centres, steps = draw + axes * (mean - draw[shared])[:, None], axes * sd[:, None]
        return variance_along(lambda w: points_at(job.density, stages, w).log_p, centres, steps)

    # A line through an unusual draw may have a heavier tail than the whole.
    variances = through(tuned.points.white[0])
    if variances.max() > NOTABLE_VARIANCE:
        variances = np.median([variances, *map(through, tuned.points.white[1:5])], axis=0)
    squares = ((white - mean) / sd) ** 2
    variances -= _SEEN * np.mean(squares * (squares > _FAR**2), axis=0)
    if variances.max() > NOTABLE_VARIANCE:
        yield FAR_TAIL(site=job.density.model.site_at(shared[variances.argmax()]))
