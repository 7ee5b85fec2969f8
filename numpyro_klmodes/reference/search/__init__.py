"""From candidates to modes: those between which NUTS moves freely are one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...effort import MANY_MODES, MAX_CANDIDATES, SEARCH_ROUNDS
from ...model.job import Job
from ...results.reference import Searched
from ...transport.scouting import Scouted
from ..agreement import classes_of
from ..ambiguous import NO_UNITS, Ambiguous
from ..partition import Partition, Shape
from ..problems import IMPROPER, SEARCH_UNFINISHED, Problem
from .candidates import NEGLIGIBLE, Candidate
from .flows import Flows
from .rounds import Search
from .rugged import RUGGED, Outcome, search_globally, unseen_share

NOT_RECURRING = Problem(
    SEARCH_UNFINISHED.code,
    "the mode search is incomplete: {share:.0%} of starts end in a basin of their own, and "
    "independent searches did not return to the best modes",
)
UNSCANNED = Problem(
    SEARCH_UNFINISHED.code,
    "the mode search is incomplete: {site} has more peaks than could be scanned, so narrow its "
    "prior if you can",
)

_ALIKE_MODES = 4  # for each answer, from which a list is mostly repeats
_TOO_MANY = 64  # modes
_HINTS = 4  # that are followed where modes are not listed
_WIDER = 2.0  # nats that a basin may gain in each dimension


@dataclass(frozen=True)
class Modes:
    partition: Partition
    starts: tuple[np.ndarray | None, ...]  # draws that span each merged mode
    scouted: tuple[Scouted | None, ...]
    searched: Searched
    ambiguous: Ambiguous
    problems: tuple[Problem, ...]
    poor: tuple[Shape, ...]  # optima with next to no mass
    unlisted: np.ndarray | None = None  # points in many basins, if the partition is only a start

    @property
    def is_improper(self) -> bool:
        return any(problem.code == IMPROPER.code for problem in self.problems)


def find_modes(job: Job, hints: Sequence[np.ndarray], *, use_nuts: bool = True) -> Modes:
    """Search until rounds stop bringing new modes, or until a list turns out to be of no use."""
    with job.progress("Searching for modes", "rounds") as bar:
        search = Search(job, may_scout=use_nuts)
        flows, outcome = Flows(job, search.symmetry), None
        groups, last_news, finished = [[search.best]], 0, False
        is_unlisted = _has_no_labels(search)
        for round_ in range(1, 0 if is_unlisted else SEARCH_ROUNDS + 1):
            seen = {candidate for group in groups for candidate in group if round_ > 1}
            search.next_round(hints if round_ == 1 else ())
            is_rugged = search.blocks.has_rugged_globals or unseen_share(search) > RUGGED
            if round_ > 1 and is_rugged and not (outcome or search.is_product):
                outcome = search_globally(job, search)
            candidates = [c for c in search.candidates if search.matters(c)]
            groups = flows.groups(candidates) if use_nuts else [[c] for c in candidates]
            if len(groups) > 1 and any(seen.isdisjoint(group) for group in groups):
                last_news = round_
                is_unlisted = use_nuts and _needs_no_list(job, search, flows, groups)
            is_scanned = outcome and search.blocks.rugged  # which blind starts cannot better
            patience = 2 if len(groups) == 1 or is_scanned else max(4, last_news // 2)
            finished = round_ - last_news >= patience or bool(search.runaway_sites)
            bar.set_postfix(modes=len(groups), refresh=False)
            bar.update()
            is_unlisted |= search.is_product and round_ > 1
            finished &= not search.is_overrun
            if (
                finished
                or is_unlisted
                or search.is_overrun
                or len(search.candidates) > MAX_CANDIDATES
            ):
                break
        if search.runaway_sites:
            problems, unlisted = [IMPROPER(sites=", ".join(search.runaway_sites[:3]))], None
        else:
            is_unlisted |= not (finished or search.is_overrun) and job.asked.restricted
            unlisted = _points_in_basins(search, hints) if is_unlisted and use_nuts else None
            problems = [SEARCH_UNFINISHED] * (unlisted is None and (is_unlisted or not finished))
            if unlisted is None or search.is_product:
                problems += _gaps_in(job, search, outcome)
    shapes, starts = zip(*map(flows.merged, groups), strict=True)
    return Modes(
        Partition(shapes, search.symmetry),
        starts,
        tuple(next(filter(None, (c.scouted for c in group)), None) for group in groups),
        _searched(search, outcome),
        search.ambiguous if search.is_product or len(groups) > 1 else NO_UNITS,
        tuple(problems),
        tuple(c for c in search.candidates if not search.matters(c)),
        unlisted,
    )


def _searched(search: Search, outcome: Outcome | None) -> Searched:
    if not (search.arrivals or search.is_overrun) and _has_no_labels(search):
        return Searched(search.num_starts)
    blocks, evidence = search.blocks, outcome and outcome.log_evidence
    return Searched(
        search.num_starts,
        unseen_share(search),
        sum(map(len, blocks.layers)),
        len(blocks.scanned),
        blocks.scan_points,
        *map(float, evidence or ()),
    )


def _gaps_in(job: Job, search: Search, outcome: Outcome | None) -> Iterator[Problem]:
    if outcome and not outcome.recurs:
        yield NOT_RECURRING(share=unseen_share(search))
    if unfinished := search.blocks.unfinished:
        yield UNSCANNED(site=job.density.model.site_at(min(unfinished)))


def _has_no_labels(search: Search) -> bool:
    """Whether units turn into each other, so that no mode is apart from its copies.

    A mixture's few components can be listed even so, which gives its evidence.
    """
    symmetry, pivot = search.symmetry, search.best.pivot
    if symmetry is None or pivot is None or search.runaway_sites:
        return False
    return not symmetry.has_labels or (not symmetry.is_mixture and symmetry.overlaps(pivot))


def _needs_no_list(job: Job, search: Search, flows: Flows, groups: list[list[Candidate]]) -> bool:
    """Whether the modes are many, and are hidden units', endless, or alike in what is asked."""
    if len(groups) <= MANY_MODES:
        return False
    if search.symmetry and not search.symmetry.is_mixture:
        return True
    if not job.asked.restricted:
        return False
    if len(groups) > max(_TOO_MANY, search.num_starts):  # so nearly every start finds a new one
        return True
    rows = [job.asked.at(flows.pilot_of(group[0]), job.rng) for group in groups]
    return classes_of(rows).max() < len(groups) / _ALIKE_MODES


def _points_in_basins(search: Search, hints: Sequence[np.ndarray]) -> np.ndarray:
    """Without those that are too low to hold mass, however wide they are."""
    known = [c.gaussian.loc for c in search.candidates if search.matters(c)]
    if search.is_product:
        return np.array([search.settled(z) for z in known])
    z, heights = search.summits([*hints[:: max(len(hints) // _HINTS, 1)]])
    return np.vstack([*known, z[heights > heights.max() - NEGLIGIBLE - _WIDER * z.shape[1]]])
