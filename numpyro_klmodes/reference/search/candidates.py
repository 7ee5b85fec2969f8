"""The search for candidate modes.

Density peaks alone mislead, since a funnel's neck has peaks and no mass. So each start climbs to
a landmark, and each new landmark seeds a Gaussian that is converged on the ELBO.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ... import effort
from ...gaussian import Gaussian, independent
from ...gaussian.climb import climb
from ...gaussian.converge import explore
from ...gaussian.fit import same_optimum
from ...gaussian.noise import FEW_DRAWS, enough_draws, matched_noise
from ...gaussian.swarm import climb_blocks
from ...model.identified import unseen_by
from ...model.job import Job
from ...model.starts import Starts
from ...model.symmetry_search import find_symmetry
from ...transport.scouting import Scouted, scout
from ..ambiguous import NO_UNITS, Ambiguous
from ..partition import Shape
from .blocks import Blocks
from .branches import branch_peaks
from .improper import runaway_sites

NEGLIGIBLE = 12.0  # nats below the best mode
_FLAT = 0.02  # slope, in sds, that counts as a peak
_SMOOTHING_COST = 8 / 3  # of a climb, relative to a plain one
_VALLEY = 0.3  # nats of ELBO
_SAME_HEIGHT, _SAME_PLACE = 0.25, 0.5  # of two climbs' ends: in nats, and in squared sds
_SURPRISE = 2.0  # nats above what the known modes explain
_LOW_SUMMITS, _LEFT_OUT = 4, 1e-3  # of scans: so many are followed, and all but this mass
_IN_VAIN = 6
_FEW = 16  # coordinates
_WORTH_BLOCKS = 3.0  # nats below the best, down to which a mode is searched from


@dataclass(frozen=True, eq=False)
class Landmark:
    """Where a climb has ended."""

    point: np.ndarray
    height: float
    frame: Gaussian  # of the optimum that it leads to, unless it is hopeless
    is_hopeless: bool = False


@dataclass(frozen=True, eq=False)
class Candidate(Shape):
    """Its ELBO stands in for its log mass, which it may understate by `slack`."""

    slack: float = 0.0
    scouted: Scouted | None = None


def _that_matter(summits: list[tuple[Gaussian, float]], peak: float) -> int:
    """How many hold nearly all the mass, beside a known `peak` as wide as the first."""
    heights = np.array([height for _, height in summits if height > -np.inf])
    widths = np.array([frame.log_det for frame, _ in summits[: len(heights)]])
    rest = np.logaddexp.accumulate((heights + widths)[::-1])[::-1]
    return int(np.sum(rest > np.logaddexp(rest[:1], peak + widths[:1]) + np.log(_LEFT_OUT)))


class Search:
    """Finds the first candidate when made, and further ones with each `next_round`.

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
        self._density, self._rng = density, rng = job.density, job.rng
        self._job, self.starts, dim = job, Starts(density, rng), density.dim
        self._draws = matched_noise(rng, enough_draws(dim), dim)
        self._few_draws = matched_noise(rng, FEW_DRAWS, dim)
        self._landmarks: list[Landmark] = []
        self._smooth = False
        self._leads_into_funnel: Callable[[np.ndarray], bool] = lambda z: False
        self.candidates: list[Candidate] = []
        self.arrivals: list[Landmark] = []
        self.num_starts, self.ambiguous, self.is_product = 0, NO_UNITS, False
        self._searched: set[Gaussian] = set()  # by block, or only another's combination
        self._block_searches, self.is_overrun = 0, False
        self.runaway_sites: list[str] = []
        z, log_p = self.starts.usable(effort.STARTS(density))
        self.symmetry = find_symmetry(density, z, log_p) if job.fold_relabellings else None
        if self.symmetry and job.question:
            self.symmetry = unseen_by(job.question, self.symmetry, z[np.argsort(-log_p)[:4]])
        self._first(z[log_p.argmax()])
        if may_scout:
            self._scout()

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda candidate: candidate.log_mass)

    def matters(self, candidate: Candidate) -> bool:
        return candidate.log_mass + candidate.slack > self.best.log_mass - NEGLIGIBLE

    def _first(self, start: np.ndarray) -> None:
        peak, _, slope = self._climb(independent(start), smooth=False)
        needle = independent(peak, 1e-6 * (np.abs(peak) + 0.01))
        self._converge(needle if slope < _FLAT else independent(start, 0.1))

    def _scout(self) -> None:
        """In a large funnel, fits stall far from the optimum, and each would pass for a mode."""
        is_large = effort.MANY_LATENTS < self._density.dim <= effort.DENSE_LIMIT
        is_funnel = self._smooth and not (self.runaway_sites or self.symmetry)
        if (
            is_large
            and is_funnel
            and (result := scout(self._density, self._rng, self.best.gaussian))
        ):
            (found, self._leads_into_funnel), slack = result, self.best.slack
            self.candidates = [
                Candidate(found.gaussian, found.log_mass, slack=slack, scouted=found)
            ]

    def leads_to_a_mode(self, landmark: Landmark) -> bool:
        poor = (c.gaussian for c in self.candidates if not self.matters(c))
        return not (landmark.is_hopeless or any(landmark.frame is each for each in poor))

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
            is_peak = np.abs(slope).max() < _FLAT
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

    @property
    def _peak(self) -> float:
        return max((landmark.height for landmark in self._landmarks), default=-np.inf)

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

    def _climb(
        self, frame: Gaussian, *, smooth: bool, evaluations: int = effort.CLIMB_EVALUATIONS
    ) -> tuple[np.ndarray, float, float]:
        """Climb from `frame.loc`. Smoothing by the frame's own noise closes any funnel's neck."""
        jitter = frame.stretch(self._few_draws)

        def objective(white: np.ndarray) -> tuple[float, np.ndarray]:
            if not smooth:
                log_p, gradient = self._density.at(frame.colour(white))
                return log_p, frame.pull(gradient)
            log_ps, gradients = self._density.with_gradients(frame.colour(white) + jitter)
            return log_ps.mean(), frame.pull(gradients.mean(axis=0))

        summit = climb(
            objective,
            np.zeros(frame.dim),
            max_evaluations=evaluations,
            flat=_FLAT / 10,
            stop=lambda white, value: bool(self._landmark_at(frame.colour(white), value)),
        )
        return frame.colour(summit.point), summit.value, summit.slope

    def _landmark_at(self, z: np.ndarray, height: float) -> Landmark | None:
        level = (each for each in self._landmarks if abs(height - each.height) < _SAME_HEIGHT)
        return next((e for e in level if e.frame.apart2(z, e.point) < _SAME_PLACE), None)

    def follow(
        self,
        start: np.ndarray,
        frame: Gaussian | None = None,
        *,
        may_redraw: bool = True,
        is_hint: bool = False,
    ) -> Landmark | None:
        """To a known or a new landmark, if any. `frame` has the scales, if not the best mode's."""
        if self.runaway_sites:
            return None
        # Smoothing at a broad mode's scale would wipe out a peak that a scan has found.
        is_sharp = frame is not None and bool(self.blocks.rugged)
        best, frame = self.best, frame or self.best.gaussian
        for smooth in dict.fromkeys([self._smooth and not is_sharp, True]):
            z, height, slope = self._climb(frame.at(start), smooth=smooth)
            if height == -np.inf:
                continue
            if known := self._landmark_at(z, height):
                return known
            z = self._aligned(z, best)
            if known := self._landmark_at(z, height):
                return known
            is_poor = self.is_product or height < self._peak - NEGLIGIBLE
            if may_redraw and is_poor and self.blocks.has_rugged_units:
                return self.follow(self.settled(z), self._unit_frame(), may_redraw=False)
            top = best.log_mass - best.gaussian.entropy
            if slope < _FLAT or (smooth and height > top - NEGLIGIBLE - best.gaussian.dim):
                hopeless = height < top - NEGLIGIBLE - 7 * z.size  # even if 1,000 times wider
                hopeless &= not is_hint  # since the report should say where a guide sits
                if self._leads_into_funnel(z):
                    frame, hopeless = best.gaussian, False
                elif not hopeless:
                    frame = self._converge(frame.at(z).scaled(1 if smooth else 0.01))
                self._landmarks.append(Landmark(z, height, frame, hopeless))
                return self._landmarks[-1]
        return None

    def _aligned(self, z: np.ndarray, candidate: Candidate) -> np.ndarray:
        if self.symmetry is None or candidate.pivot is None:
            return z
        aligned = self.symmetry.align(z[None], candidate.pivot)[0]
        return aligned if np.isfinite(aligned).all() else z

    def _twin(self, gaussian: Gaussian, align: bool = False) -> Candidate | None:
        for candidate in self.candidates:
            loc = self._aligned(gaussian.loc, candidate) if align else gaussian.loc
            # Single sds are rough here, and a relabelling permutes them.
            if same_optimum(gaussian.at(loc), candidate.gaussian, slack=np.inf):
                return candidate
        return None

    def _on_one_hill_with(self, gaussian: Gaussian) -> Candidate | None:
        """The nearest candidate, if the ELBO has no valley on the way there."""
        if not self.candidates:
            return None
        nearest = min(self.candidates, key=lambda c: c.gaussian.distance2(gaussian.loc))
        count = max(effort.VALLEY_DRAWS(self._density), len(self._draws))
        noise = matched_noise(self._rng, count, gaussian.dim)
        path = nearest.gaussian.toward(gaussian, np.linspace(0, 1, 9))
        elbos = [self._density.log_density(g.colour(noise)).mean() + g.entropy for g in path]
        shoulders = np.minimum(
            np.maximum.accumulate(elbos), np.maximum.accumulate(elbos[::-1])[::-1]
        )
        # Far apart, nine points could step over a valley, so the ends must be near as well.
        near = max(a.distance2(b.loc) for a, b in itertools.pairwise(path)) < 4
        return nearest if near and np.all(elbos > shoulders - _VALLEY) else None

    def _converge(self, seed: Gaussian) -> Gaussian:
        """Converge `seed`, and keep it if it is new."""
        noise = self._few_draws, self._draws
        fit = explore(self._density, self._rng, seed, noise, lambda now: bool(self._twin(now)))
        gaussian = fit.gaussian
        is_best = not self.candidates or fit.elbo > self.best.log_mass + 1
        if self.candidates and not is_best and fit.failed:
            return self.best.gaussian
        if is_best and (sites := runaway_sites(self._density, self._rng, fit)):
            self.runaway_sites = sites
            if self.candidates:
                return self.best.gaussian
            gaussian = independent(seed.loc).correlated()
        elif twin := self._twin(gaussian, align=True):
            return twin.gaussian
        elif twin := self._on_one_hill_with(gaussian):
            if twin.log_mass >= fit.elbo:
                return twin.gaussian
            self.candidates.remove(twin)
        z = gaussian.sample(self._rng, 64)
        log_weights = self._density.log_density(z) - gaussian.log_density(z)
        finite = log_weights[np.isfinite(log_weights)]
        slack = 3 * np.subtract(*np.quantile(finite, [0.84, 0.16])) / 2 if len(finite) else 0.0
        pivot = self.symmetry.pivot(z) if self.symmetry else None
        self.candidates.append(Candidate(gaussian, max(fit.elbo, -1e300), pivot, slack=slack))
        if self.best is self.candidates[-1] and not self.runaway_sites:
            self._choose_climb(gaussian)
        return gaussian

    def _choose_climb(self, best: Gaussian) -> None:
        """Climb the plain density only if the best mode has a peak."""
        for self._smooth in (False, True):
            z, height, slope = self._climb(best, smooth=self._smooth)
            if self._landmark_at(z, height):
                return
            if slope < _FLAT and best.distance2(z) < 9 * best.dim:
                # A peak far above the fit's typical density may be a narrow mode within it.
                typical = self.best.log_mass - best.entropy
                is_needle = not self._smooth and height > typical + best.dim + NEGLIGIBLE
                frame = self._converge(best.at(z).scaled(0.01)) if is_needle else best
                self._landmarks.append(Landmark(z, height, frame))
                return
