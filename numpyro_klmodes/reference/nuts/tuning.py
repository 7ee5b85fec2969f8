"""Acting on doubt: a better frame, other coordinates, smaller steps, and a probe of the necks."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ... import effort
from ...effort import DENSE_LIMIT, NUM_CHAINS
from ...gaussian.moments import refit
from ...montecarlo import spread_effective_size
from ...transport.choose import best_survey, completed, full_transport, refitted
from ...transport.clouds import Cloud
from ...transport.spreads import Spreads
from ...transport.stages import Stages
from ...transport.survey import Survey
from .chains import PILOT_DRAWS, TARGET_ACCEPTS, Chains
from .masses import log_mass

_RARE_DIVERGENCES = 1e-3  # a rate that is left alone; a third of it where drivers are known
_NEARLY_GAUSSIAN = 0.4  # sd of log p − log q, over the fourth root of the dimension
_RESHAPED = np.log(1.6)  # by a refit
_SLOW = 5.0  # gradients for each effective draw, over those that a Gaussian takes
_WORSE = 1.5  # cost of new coordinates, relative to the old, at which those come back
_DIVERGENCE_COST = 100  # so that one in a hundred doubles it
_MOST_PILOT_GRADIENTS = 1 / 3  # of the budget


class Pace(NamedTuple):
    ess: float  # the least of any coordinate
    gradients: float  # for each unit of it
    work: float


def tune(chains: Chains, mode: int, wanted_ess: float, gradients: float) -> None:
    """Sample, and start again with better settings, until none helps."""
    for attempt, count in enumerate(PILOT_DRAWS):
        chains.sample(mode, count)
        z, log_p = chains.draws_in(mode)
        if len(z) < count or chains.gradients > _MOST_PILOT_GRADIENTS * gradients:
            return
        if not attempt and _reframe(chains, mode):
            continue
        if not (improve(chains, mode, wanted_ess) or (attempt and _reframe(chains, mode))):
            tuning = chains.tunings[mode]
            misfit = np.std(log_p - tuning.transport.log_density(z)) / z.shape[1] ** 0.25
            chains.adjust(mode, short=bool(misfit < _NEARLY_GAUSSIAN and not tuning.slowdowns))
            return
    chains.sample(mode, PILOT_DRAWS[0])


def _reframe(chains: Chains, mode: int) -> bool:
    """Start again if the draws have another shape than the frame."""
    job, tuning, z = chains.job, chains.tunings[mode], chains.draws_in(mode)[0]
    if tuning.rebuilt_from:
        return False
    frame, inside = tuning.transport.frame, tuning.transport.outer.whiten(z)
    ess = float(np.median(spread_effective_size(frame.whiten(inside).T)))
    if np.abs(frame.log_stretches(refit(frame, inside, ess))).max() <= _RESHAPED:
        return False
    transport = refitted(job.density, job.rng, tuning.transport, z, ess)
    chains.restart(mode, frame=refit(tuning.frame, z, ess), transport=transport)
    return True


def improve(chains: Chains, mode: int, wanted_ess: float) -> bool:
    """Whether the mode's draws gave reason to start again."""
    tuning, z = chains.tunings[mode], chains.draws_in(mode)[0]
    if len(z) < PILOT_DRAWS[0]:
        return False
    rate = chains.divergence_rate(mode)
    diverges = rate > _RARE_DIVERGENCES / (3 if tuning.drivers else 1) and rate * len(z) > 1.5
    if wanted_ess:  # a light mode wants none, and is worth only a smaller step
        is_slow = _is_slow(chains, mode, wanted_ess)
        if tuning.profiles is None and not is_slow:
            probe(chains, mode, tuning.transport.outer)
        # With no driver to blame, a smaller step is the cheaper thing to try.
        has_cause = chains.tunings[mode].drivers or tuning.slowdowns
        is_at_smallest = tuning.slowdowns + 1 == len(TARGET_ACCEPTS)
        is_bent = diverges and has_cause and (is_at_smallest or not tuning.rebuilt_from)
        knows_more = len(z) > 2 * max(tuning.rebuilt_from, default=0)
        may_rebuild = knows_more and len(tuning.rebuilt_from) < effort.REBUILDS
        is_needed = is_slow or is_bent or unvisited(chains, mode)[0]
        if may_rebuild and is_needed and _rebuild(chains, mode):
            return True
    return diverges and _slow_down(chains, mode)


def _is_slow(chains: Chains, mode: int, wanted_ess: float) -> bool:
    """Whether a better transport could repay its making."""
    density, (ess, gradients, work) = chains.job.density, pace(chains, mode)
    price = effort.rebuild_work(density) * (1 + len(chains.tunings[mode].rebuilt_from))
    has_room = gradients > _SLOW * effort.gradients_per_ess(density.dim)
    return has_room and work * (wanted_ess - ess) > price


def pace(chains: Chains, mode: int) -> Pace:
    z = chains.draws_in(mode)[0]
    ess = float(spread_effective_size(z.T).min()) if len(z) else 1.0
    gradients = chains.rate(mode, "gradients") * len(z) / ess
    return Pace(ess, gradients, gradients * (chains.job.density.work + effort.LEAPFROG_WORK))


def probe(chains: Chains, mode: int, outer: Stages | None) -> tuple[Survey, Cloud]:
    """Find the mode's profiles, under the centring `outer` or else the one that measures best."""
    density, rng = chains.job.density, chains.job.rng
    cloud = Cloud.of(density, chains.draws_in(mode)[0])

    def belong(z: np.ndarray) -> np.ndarray:
        return chains.partition.assign(z).is_in(mode)

    survey = (
        best_survey(density, rng, cloud, belong)
        if outer is None
        else Survey.of(density, rng, outer, cloud, belong)
    )
    mass = cache(lambda: log_mass(chains, mode)[0])
    profiles = survey.profiles(mass) + (survey.other_profiles(mass) if outer is None else ())
    chains.adjust(mode, profiles=profiles, drivers=tuple(survey.marginal.drivers))
    return survey, cloud


def unvisited(chains: Chains, mode: int) -> tuple[float, int]:
    """The share of the mode in a tail that its draws lack, or zero; and the coordinate."""
    z, profiles = chains.draws_in(mode)[0], chains.tunings[mode].profiles or ()
    return max(
        ((each.unvisited(z), each.coordinate) for each in profiles if len(z)), default=(0.0, 0)
    )


def _rebuild(chains: Chains, mode: int) -> bool:
    """Try a transport with every stage, and go back if it samples clearly worse."""
    job, least = chains.job, 3 * min(chains.job.density.dim, DENSE_LIMIT) // NUM_CHAINS
    count = max(least, PILOT_DRAWS[1])
    if (lacking := count - len(chains.draws_in(mode)[0]) // NUM_CHAINS) > 0:
        chains.sample(mode, lacking)
    z, old = chains.draws_in(mode)[0], chains.tunings[mode]
    survey, cloud = probe(chains, mode, None)
    chains.adjust(mode, rebuilt_from=(*old.rebuilt_from, len(z)))
    transports = [full_transport(survey, job.rng, cloud)]
    if old.drivers and any(isinstance(stage, Spreads) for stage in old.transport.outer.maps):
        transports.append(
            completed(job.density, job.rng, old.transport.outer, cloud, np.array(old.drivers))
        )
    departures = [cloud.inside(each.stages).departure() for each in (*transports, old.transport)]
    transport, is_blocked = transports[np.argmin(departures[:-1])], unvisited(chains, mode)[0] > 0
    if min(departures[:-1]) > _WORSE * departures[-1] and not is_blocked:
        return False

    def cost() -> float:
        return pace(chains, mode).gradients * (1 + _DIVERGENCE_COST * chains.divergence_rate(mode))

    # Draws that keep out of a neck look better than they are.
    old_cost = np.inf if is_blocked else cost()
    tuning, records = chains.tunings[mode], chains.records[:]
    chains.restart(mode, frame=refit(tuning.frame, z), transport=transport, slowdowns=1)
    chains.sample(mode, PILOT_DRAWS[1])
    if len(chains.draws_in(mode)[0]) >= PILOT_DRAWS[0] and cost() < _WORSE * old_cost:
        return True
    chains.tunings[mode], chains.records = tuning, records
    return False


def _slow_down(chains: Chains, mode: int) -> bool:
    if (slowdowns := chains.tunings[mode].slowdowns + 1) == len(TARGET_ACCEPTS):
        return False
    chains.restart(mode, slowdowns=slowdowns)
    return True
