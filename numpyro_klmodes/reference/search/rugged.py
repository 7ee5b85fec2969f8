"""Where blind starts keep ending in new basins: the global search, and whether that recurs."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy import special

from ... import effort
from ...model.job import Job
from ...montecarlo import Estimate
from ..tempering import SEARCHING, tempered
from .candidates import Landmark
from .rounds import Search

RUGGED = 0.25  # the unseen share from which blind starts are not enough
_RECURRENCES = 2  # independent returns to the modes that matter, which end the search
_SWEEPS, _GAIN = 5, 1.0  # of one deep start, while each gains so many nats
_MIN_PARTICLES = 16
_ENDS = 4  # of each tempered run, that are followed


class Outcome(NamedTuple):
    recurs: bool
    log_evidence: Estimate | None = None  # by tempering


def _basin(landmark: Landmark) -> object:
    return landmark if landmark.is_hopeless else landmark.frame


def unseen_share(search: Search) -> float:
    """Good and Turing's estimate of the starts that would end in a basin not yet seen."""
    counts = Counter(map(_basin, search.arrivals)).values()
    return sum(count == 1 for count in counts) / len(search.arrivals) if counts else 0.0


def _recurrences(search: Search, arrivals: list[Landmark]) -> int:
    basins = [_basin(each) for each in arrivals if search.leads_to_a_mode(each)]
    return len(basins) - len(set(basins))


def search_globally(job: Job, search: Search) -> Outcome:
    """By tempering, and from poor ends that are improved block by block."""
    is_affordable = SEARCHING.particles(job.density) >= _MIN_PARTICLES
    # A mode that no blind start has reached was reached once, by whatever found it.
    reached = set(map(_basin, search.arrivals))
    others = (c.gaussian for c in search.candidates if c.gaussian not in reached)
    arrivals, evidence = [*search.arrivals, *(Landmark(g.loc, np.nan, g) for g in others)], None
    if is_affordable and (runs := tempered(job, search.starts.spanning(), SEARCHING)):
        weights = special.softmax(runs.log_evidence) * len(runs.z)
        error = weights.std(ddof=1) / np.sqrt(len(weights))
        evidence = Estimate(special.logsumexp(runs.log_evidence, b=1 / len(weights)), error)
        for run in runs.z:
            ends = [search.follow(z) for z in _outlying(search, run)]
            arrivals += filter(None, ends[:1])
        search.by_block()
    poor = [each for each in search.arrivals if not search.leads_to_a_mode(each)]
    for landmark in poor[: effort.DEEP_STARTS(job.density)]:
        if _recurrences(search, arrivals) >= _RECURRENCES:
            break
        arrivals += filter(None, [_deepened(search, landmark)])
        search.by_block()
    return Outcome(_recurrences(search, arrivals) >= _RECURRENCES, evidence)


def _outlying(search: Search, z: np.ndarray) -> np.ndarray:
    """Any one draw, and then some that are far from every candidate."""
    distance2 = np.min([each.gaussian.distance2(z) for each in search.candidates], axis=0)
    far = z[distance2 > special.chdtri(z.shape[1], 1e-6)]
    return np.vstack([z[:1], far[:: max(len(far) // _ENDS, 1)][:_ENDS]])


def _deepened(search: Search, landmark: Landmark) -> Landmark | None:
    for _ in range(_SWEEPS):
        summits = search.blocks.summits(landmark.point, landmark.frame.conditional_sd)
        better = summits and search.follow(summits[0][0].loc, summits[0][0])
        if not better or better.height < landmark.height + _GAIN:
            break
        if search.leads_to_a_mode(landmark := better):
            break
    return landmark
