"""The search's rounds: which points are followed, from blind starts, screens and blocks."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from ... import effort
from ...gaussian import Gaussian, independent
from ...gaussian.swarm import climb_blocks
from ...model.job import Job
from ..ambiguous import NO_UNITS, Ambiguous
from .blocks import Blocks
from .branches import branch_peaks
from .candidates import FLAT, NEGLIGIBLE, Candidate, Candidates, Landmark

_SMOOTHING_COST = 8 / 3  # of a climb, relative to a plain one
_SURPRISE = 2.0  # nats above what the known modes explain
_LOW_SUMMITS, _LEFT_OUT = 4, 1e-3  # of scans: so many are followed, and all but this mass
_IN_VAIN = 6
_FEW = 16  # coordinates
_WORTH_BLOCKS = 3.0  # nats below the best, down to which a mode is searched from


def _that_matter(summits: list[tuple[Gaussian, float]], peak: float) -> int:
    """How many hold nearly all the mass, beside a known `peak` as wide as the first."""
    heights = np.array([height for _, height in summits if height > -np.inf])
    widths = np.array([frame.log_det for frame, _ in summits[: len(heights)]])
    rest = np.logaddexp.accumulate((heights + widths)[::-1])[::-1]
    return int(np.sum(rest > np.logaddexp(rest[:1], peak + widths[:1]) + np.log(_LEFT_OUT)))


class Search(Candidates):
    """Adds to its candidates with each `next_round`.

    Attributes
    ----------
    arrivals
        The end of each blind start that could be followed.
    ambiguous, is_product
        The best mode's units that have other modes; and whether those are too many to list.
    is_overrun
        Whether a scan showed more peaks that matter than can be followed.
    """

    def __init__(self, job: Job, *, may_scout: bool = True) -> None:
        super().__init__(job, may_scout=may_scout)
        self._job = job
        self.arrivals: list[Landmark] = []
        self.num_starts, self.ambiguous, self.is_product = 0, NO_UNITS, False
        self._searched: set[Gaussian] = set()  # by block, or only another's combination
        self._block_searches, self.is_overrun = 0, False

    def follow(
        self,
        start: np.ndarray,
        frame: Gaussian | None = None,
        *,
        may_redraw: bool = True,
        is_hint: bool = False,
    ) -> Landmark | None:
        """To a known or a new landmark, if any. `frame` has the scales, if not the best mode's."""
        # Smoothing at a broad mode's scale would wipe out a peak that a scan has found.
        is_sharp = frame is not None and bool(self.blocks.rugged)
        detour = self._with_units_settled if may_redraw else None
        return self._follow(start, frame, is_sharp, is_hint, detour)

    def _with_units_settled(self, z: np.ndarray, height: float) -> Gaussian | None:
        if self.blocks.has_rugged_units and (self.is_product or height < self._peak - NEGLIGIBLE):
            z = self.settled(z)
            return self._unit_frame().at(z)
        return None

    @cached_property
    def blocks(self) -> Blocks:
        best, left_out = self.best.gaussian, self.symmetry.sites if self.symmetry else ()
        return Blocks(self._job, self.starts, best.loc, best.conditional_sd, left_out)

    def next_round(self, hints: Sequence[np.ndarray] = ()) -> None:
        branches = [] if self._block_searches else branch_peaks(self._density, self.best.gaussian)
        self.by_block([*hints, *branches])
        if self.is_overrun:
            return
        for start in branches:
            self.follow(start)
        count = effort.CLIMBS(self._density, _SMOOTHING_COST if self._smooth else 1)
        has_units = self.blocks.has_rugged_units
        is_costly = self.best.scouted or self.is_product or (has_units and self._density.dim > _FEW)
        count = min(count, effort.COSTLY_CLIMBS) if is_costly else count
        for start in hints[:: 4 if count < 6 else 1]:
            self.follow(start, is_hint=True)
        # With one peak so far, one swarm is enough.
        is_plain = (
            is_costly or has_units or self._smooth or (self.arrivals and len(self._landmarks) == 1)
        )
        if is_plain or effort.SWARM(self._density) <= count:
            arrivals = list(filter(None, map(self.follow, self.starts.usable(count)[0])))
        else:
            arrivals = self._swarm(count)
        self.arrivals += arrivals
        self.num_starts += len(arrivals)
        for start in self._surprises(count):
            self.follow(start)
        self.by_block(hints)

    def _swarm(self, count: int) -> list[Landmark]:
        """Many starts climb at once. Of those that end low or on a slope, `count` are followed."""
        density, frame = self._density, self.best.gaussian

        def slopes(white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            log_p, gradients = density.with_gradients(frame.colour(white))
            return log_p, frame.pull(gradients)

        white = frame.whiten(self.starts.usable(effort.SWARM(density))[0])
        reach = 1 + np.linalg.norm(white, axis=1, keepdims=True) / 30
        whole, unit = np.arange(density.dim)[None], np.ones(density.dim)
        white = climb_blocks(slopes, white, whole, unit, reach, effort.SWARM_STEPS)
        (heights, gradients), arrivals = slopes(white), list[Landmark]()
        ends, pivot = frame.colour(white), self.best.pivot
        ends = self.symmetry.align(ends, pivot) if self.symmetry and pivot else ends
        for z, height, slope in zip(ends, heights, gradients, strict=True):
            is_peak = np.abs(slope).max() < FLAT
            if not (landmark := self._landmark_at(z, height)):
                if (is_peak and height > self._peak - NEGLIGIBLE) or count > 0:
                    known, landmark = len(self._landmarks), self.follow(z)
                    count -= not is_peak or len(self._landmarks) > known
                elif is_peak:
                    landmark = Landmark(z, height, frame, is_hopeless=True)
            arrivals += filter(None, [landmark])
        return arrivals

    def by_block(self, hints: Sequence[np.ndarray] = ()) -> None:
        """From the best modes, as long as that brings better ones."""
        while self._block_searches < effort.BLOCK_SEARCHES and not (
            self.runaway_sites or self.is_overrun
        ):
            is_early = self._block_searches < effort.BLOCK_SEARCHES / 2
            floor = self.best.log_mass - _WORTH_BLOCKS * is_early
            waiting = [c for c in self.candidates if c.gaussian not in self._searched]
            if (origin := max(waiting, key=lambda c: c.log_mass, default=None)) is None:
                break
            if origin.log_mass < floor:
                break
            self._searched.add(origin.gaussian)
            self._block_searches += 1
            self._search_from(origin, hints)

    def _search_from(self, origin: Candidate, hints: Sequence[np.ndarray]) -> None:
        frame, scales = origin.gaussian, origin.gaussian.conditional_sd
        z, ambiguous = self.blocks.redrawn(frame.loc, scales, hints)
        if (z != frame.loc).any() and self.blocks.has_rugged_units:
            self.follow(z, self._unit_frame(), may_redraw=False)
            if self.best.log_mass > origin.log_mass + _WORTH_BLOCKS:
                return
        self._follow_summits(self.blocks.summits(frame.loc, scales))
        if ambiguous.units and self.best.log_mass < origin.log_mass + _WORTH_BLOCKS:
            self._combine(z, ambiguous)

    def _follow_summits(self, summits: list[tuple[Gaussian, float]]) -> None:
        """Highest first, until several in turn are only new places on a known ridge."""
        count, in_vain = max(_that_matter(summits, self._peak), _LOW_SUMMITS), 0
        self.is_overrun |= bool(self.blocks.rugged) and count > effort.MAX_SUMMITS
        for summit, _ in summits[: effort.OVERRUN_SUMMITS if self.is_overrun else count]:
            if in_vain >= _IN_VAIN:
                break
            places, modes = len(self._landmarks), len(self.candidates)
            self.follow(summit.loc, summit)
            in_vain = (in_vain + len(self._landmarks) - places) * (len(self.candidates) <= modes)

    def _combine(self, z: np.ndarray, ambiguous: Ambiguous) -> None:
        """Each combination of the units' modes becomes a candidate, if they are few."""
        most, level = effort.LISTED_COMBINATIONS(self._density), self.best.log_mass
        labels = ambiguous.combinations(most + 1)
        if len(ambiguous.units) > len(self.ambiguous.units):
            self.ambiguous = ambiguous
        self.is_product |= len(labels) > most
        points = ambiguous.carried(np.tile(z, (len(labels), 1)), labels)
        for point in points[: 1 if self.is_product else None]:
            landmark = self.follow(point, self._unit_frame(), may_redraw=False)
            if landmark and self.best.log_mass < level + _WORTH_BLOCKS:
                self._searched.add(landmark.frame)

    def _unit_frame(self) -> Gaussian:
        """The best mode's, unless that is too wide for the units' peaks."""
        best = self.best.gaussian
        scales = self.blocks.refined(best.conditional_sd)
        return independent(best.loc, scales) if np.any(scales < best.conditional_sd / 3) else best

    def settled(self, z: np.ndarray) -> np.ndarray:
        """With each unit in its heaviest mode."""
        best = self.best.gaussian
        return self.blocks.redrawn(z, best.conditional_sd, [best.loc], may_scan=False)[0]

    def summits(self, hints: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The ends of climbs from the hints and then from blind starts, and their heights."""
        cost = _SMOOTHING_COST if self._smooth else 1
        blind = self.starts.usable(effort.BASIN_CLIMBS(self._density, cost))[0]
        frame = self.best.gaussian.mean_field()  # as correlations differ from basin to basin
        up = partial(self._climb, smooth=self._smooth, evaluations=effort.BASIN_CLIMB_EVALUATIONS)
        ends = [up(frame.at(start))[:2] for start in (*hints, *blind)]
        self.num_starts += len(blind)
        return np.array([z for z, _ in ends]), np.array([height for _, height in ends])

    def _surprises(self, count: int) -> np.ndarray:
        """Screen many points for ones that are denser than the known modes can explain.

        Far from every mode the widest one takes all climbs, so a narrow mode is reached only
        from the few points where it dominates. Screening is far cheaper than climbing.
        """
        density, known = self._density, [c for c in self.candidates if self.matters(c)]
        # With a few modes there are likely to be more; with many, each point costs too much.
        size = effort.SCREENED(density, 1 / min(len(known), 2))
        size = 2 * effort.SCREENED(density) if 1 < len(known) < 10 else size
        informed = self.starts.informed(size - size // 4, [c.gaussian for c in known])
        z = np.concatenate([self.starts.blind(size // 4), informed])
        log_p, drop = density.log_density(z), np.full(len(z), np.inf)
        top = self.best.log_mass - self.best.gaussian.entropy + density.dim / 2
        with np.errstate(all="ignore"):
            for candidate in known:
                drop = np.fmin(drop, top - candidate.log_mass - candidate.gaussian.log_density(z))
            log_p[~(log_p > top - drop + _SURPRISE + 0.02 * np.abs(drop))] = -np.inf
        # The best of each stretch of the pool, so that every family and scale gets a turn.
        winners = [i[log_p[i].argmax()] for i in np.array_split(np.arange(len(z)), count)]
        return z[[i for i in winners if log_p[i] > -np.inf]]
