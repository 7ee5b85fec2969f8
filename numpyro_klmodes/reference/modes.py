"""From candidates to modes: those between which NUTS moves freely are one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..compat.step_size import StepSize
from ..effort import MANY_MODES, MAX_CANDIDATES, SEARCH_ROUNDS
from ..gaussian import Gaussian
from ..gaussian.moments import refit
from ..model.job import Job
from ..model.symmetry import Symmetry
from ..transport.choose import blank_transport, first_transport
from ..transport.scouting import Scouted
from ..transport.stages import Stages
from .agreement import classes_of
from .kernel import Kernel, feasible_draw, first_step_size, kernel_for
from .partition import Partition, Shape
from .problems import IMPROPER, SEARCH_UNFINISHED, Problem
from .search import NEGLIGIBLE, Candidate, Search

_FREE_FLOW = 0.1  # exits per draw; NUTS crosses a valley of about 1.5 nats this often
_ALIKE_MODES = 4  # for each answer, from which a list is mostly repeats
_TOO_MANY = 64  # modes
_HINTS = 4  # that are followed where modes are not listed
_WIDER = 2.0  # nats that a basin may gain in each dimension
_LAPS, _LAP_DRAWS = 8, 20  # of a pilot, enough to see a flow of one in ten


@dataclass(frozen=True)
class Modes:
    partition: Partition
    starts: tuple[np.ndarray | None, ...]  # draws that span each merged mode
    scouted: tuple[Scouted | None, ...]
    num_starts: int
    problems: tuple[Problem, ...]
    unlisted: np.ndarray | None = None  # points in many basins, if the partition is only a start

    @property
    def is_improper(self) -> bool:
        return any(problem.code == IMPROPER.code for problem in self.problems)


def find_modes(job: Job, hints: Sequence[np.ndarray], *, use_nuts: bool = True) -> Modes:
    """Search until rounds stop bringing new modes, or until a list turns out to be of no use."""
    with job.progress("Searching for modes", "rounds") as bar:
        search = Search(job, may_scout=use_nuts)
        flows = Flows(job, search.symmetry)
        groups, last_news, finished = [[search.best]], 0, False
        is_unlisted = _has_no_labels(search)
        for round_ in range(1, 0 if is_unlisted else SEARCH_ROUNDS + 1):
            seen = {candidate for group in groups for candidate in group if round_ > 1}
            search.next_round(hints if round_ == 1 else ())
            candidates = [c for c in search.candidates if search.matters(c)]
            groups = flows.groups(candidates) if use_nuts else [[c] for c in candidates]
            if len(groups) > 1 and any(seen.isdisjoint(group) for group in groups):
                last_news = round_
                is_unlisted = use_nuts and _needs_no_list(job, search, flows, groups)
            patience = 2 if len(groups) == 1 else max(4, last_news // 2)
            finished = round_ - last_news >= patience or bool(search.runaway_sites)
            bar.set_postfix(modes=len(groups), refresh=False)
            bar.update()
            if finished or is_unlisted or len(search.candidates) > MAX_CANDIDATES:
                break
        if search.runaway_sites:
            problems, unlisted = [IMPROPER(sites=", ".join(search.runaway_sites[:3]))], None
        else:
            problems = [] if finished else [SEARCH_UNFINISHED]
            is_unlisted |= not finished and job.asked.restricted
            unlisted = _points_in_basins(search, hints) if is_unlisted and use_nuts else None
    shapes, starts = zip(*map(flows.merged, groups), strict=True)
    scouted = tuple(next(filter(None, (c.scouted for c in group)), None) for group in groups)
    partition = Partition(shapes, search.symmetry)
    return Modes(partition, starts, scouted, search.num_starts, tuple(problems), unlisted)


def _has_no_labels(search: Search) -> bool:
    """Whether units turn into each other, so that no mode is apart from its copies.

    A mixture's few components can be listed even so, which gives its evidence.
    """
    symmetry, pivot = search.symmetry, search.best.pivot
    if symmetry is None or pivot is None or search.runaway_sites:
        return False
    return not symmetry.has_labels or (not symmetry.is_mixture and symmetry.overlaps(pivot))


def _needs_no_list(job: Job, search: Search, flows: "Flows", groups: list[list[Candidate]]) -> bool:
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
    z, heights = search.summits([*hints[:: max(len(hints) // _HINTS, 1)]])
    known = [c.gaussian.loc for c in search.candidates if search.matters(c)]
    return np.vstack([*known, z[heights > heights.max() - NEGLIGIBLE - _WIDER * z.shape[1]]])


class Flows:
    """Short NUTS runs from each candidate, and the traffic they show between candidates."""

    def __init__(self, job: Job, symmetry: Symmetry | None) -> None:
        self._density, self._rng, self._symmetry = job.density, job.rng, symmetry
        self._pilots: dict[Candidate, np.ndarray] = {}  # (lap, draw, coordinate)
        self._visits: dict[Candidate, np.ndarray] = {}  # the draws assigned to it

    def _pilot(
        self, nuts: Kernel, frame: Gaussian, stages: Stages, rng: np.random.Generator
    ) -> np.ndarray:
        # Every lap starts afresh in the candidate, so a chain that leaves cannot stay away.
        step = first_step_size(self._density.dim)
        for _ in range(_LAPS):
            z = feasible_draw(self._density, rng, frame)
            step = nuts.run(rng, stages, z, step, 6, target_accept=0.8).step_size
        step = StepSize.of(min(np.exp(step.log_average), 1.0))
        starts = [feasible_draw(self._density, rng, frame) for _ in range(_LAPS)]
        return np.array([nuts.run(rng, stages, z, step, _LAP_DRAWS).z for z in starts])

    def pilot_of(self, candidate: Candidate) -> np.ndarray:
        return np.vstack([*self._pilots[candidate]])

    def groups(self, candidates: list[Candidate]) -> list[list[Candidate]]:
        if len(candidates) == 1:
            return [candidates]
        new = [candidate for candidate in candidates if candidate not in self._pilots]
        nuts = kernel_for(self._density, blank_transport(self._density).stages)
        frames = [candidate.gaussian for candidate in new]
        stages = [first_transport(self._density, self._rng, frame).stages for frame in frames]
        rngs = self._rng.spawn(len(new))
        pilots = nuts.side_by_side(partial(self._pilot, nuts), frames, stages, rngs)
        self._pilots.update(zip(new, pilots, strict=True))
        flow = self._count_moves(candidates)
        groups = [[candidate] for candidate in candidates]
        while len(groups) > 1:
            exits = flow - np.diag(np.diag(flow))
            leaving = exits.sum(axis=1)
            rate = (leaving - np.sqrt(leaving)) / flow.sum(axis=1)
            source = int(rate.argmax())
            if rate[source] < _FREE_FLOW:
                break
            sink = int(exits[source].argmax())
            groups[sink] += groups[source]
            flow[sink] += flow[source]
            flow[:, sink] += flow[:, source]
            flow = np.delete(np.delete(flow, source, 0), source, 1)
            del groups[source]
        return groups

    def _count_moves(self, candidates: list[Candidate]) -> np.ndarray:
        count = len(candidates)
        partition = Partition(tuple(candidates), self._symmetry)
        z = np.array([self._pilots[candidate] for candidate in candidates])
        labels, aligned, _ = partition.assign(z.reshape(-1, z.shape[-1]))
        self._visits = {c: aligned[labels == i] for i, c in enumerate(candidates)}
        after = labels.reshape(count, _LAPS, _LAP_DRAWS)
        before = np.roll(after, 1, axis=2)
        before[:, :, 0] = np.arange(count)[:, None]
        flow = np.zeros((count, count))
        np.add.at(flow, (before, after), 1)
        return flow

    def merged(self, group: list[Candidate]) -> tuple[Shape, np.ndarray | None]:
        best = max(group, key=lambda candidate: candidate.log_mass)
        if len(group) == 1:
            return best, None
        z = np.concatenate([self._visits[candidate] for candidate in group])
        if self._symmetry and best.pivot:
            z = self._symmetry.align(z, best.pivot)
        pivot = self._symmetry.pivot(z) if self._symmetry else None
        return Shape(refit(best.gaussian, z, len(z) / 5), best.log_mass, pivot), z
