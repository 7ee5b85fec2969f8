"""From points to candidate modes.

Density peaks alone mislead, since a funnel's neck has peaks and no mass. So each start climbs to
a landmark, and each new landmark seeds a Gaussian that is converged on the ELBO.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ... import effort
from ...gaussian import Gaussian, independent
from ...gaussian.climb import climb
from ...gaussian.converge import explore
from ...gaussian.fit import same_optimum
from ...gaussian.noise import FEW_DRAWS, enough_draws, matched_noise
from ...model.identified import unseen_by
from ...model.job import Job
from ...model.starts import Starts
from ...model.symmetry_search import find_symmetry
from ...transport.scouting import Scouted, scout
from ..partition import Shape
from .improper import runaway_sites

NEGLIGIBLE = 12.0  # nats below the best mode
FLAT = 0.02  # slope, in sds, that counts as a peak
_VALLEY = 0.3  # nats of ELBO
_SAME_HEIGHT, _SAME_PLACE = 0.25, 0.5  # of two climbs' ends: in nats, and in squared sds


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


class Candidates:
    """Finds the first when made, and takes further points to a known or a new one."""

    def __init__(self, job: Job, *, may_scout: bool = True) -> None:
        self._density, self._rng = density, rng = job.density, job.rng
        self.starts, dim = Starts(density, rng), density.dim
        self._draws = matched_noise(rng, enough_draws(dim), dim)
        self._few_draws = matched_noise(rng, FEW_DRAWS, dim)
        self._landmarks: list[Landmark] = []
        self._smooth = False
        self._leads_into_funnel: Callable[[np.ndarray], bool] = lambda z: False
        self.candidates: list[Candidate] = []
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

    @property
    def _peak(self) -> float:
        return max((landmark.height for landmark in self._landmarks), default=-np.inf)

    def matters(self, candidate: Candidate) -> bool:
        return candidate.log_mass + candidate.slack > self.best.log_mass - NEGLIGIBLE

    def _first(self, start: np.ndarray) -> None:
        peak, _, slope = self._climb(independent(start), smooth=False)
        needle = independent(peak, 1e-6 * (np.abs(peak) + 0.01))
        self._converge(needle if slope < FLAT else independent(start, 0.1))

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
            flat=FLAT / 10,
            stop=lambda white, value: bool(self._landmark_at(frame.colour(white), value)),
        )
        return frame.colour(summit.point), summit.value, summit.slope

    def _landmark_at(self, z: np.ndarray, height: float) -> Landmark | None:
        level = (each for each in self._landmarks if abs(height - each.height) < _SAME_HEIGHT)
        return next((e for e in level if e.frame.apart2(z, e.point) < _SAME_PLACE), None)

    def _follow(
        self,
        start: np.ndarray,
        frame: Gaussian | None,
        is_sharp: bool,
        is_hint: bool,
        detour: Callable[[np.ndarray, float], Gaussian | None] | None,
    ) -> Landmark | None:
        """`detour` may give a better start, in its frame, for a new end and its height."""
        if self.runaway_sites:
            return None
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
            if detour and (better := detour(z, height)):
                return self._follow(better.loc, better, True, False, None)
            top = best.log_mass - best.gaussian.entropy
            if slope < FLAT or (smooth and height > top - NEGLIGIBLE - best.gaussian.dim):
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
            if slope < FLAT and best.distance2(z) < 9 * best.dim:
                # A peak far above the fit's typical density may be a narrow mode within it.
                typical = self.best.log_mass - best.entropy
                is_needle = not self._smooth and height > typical + best.dim + NEGLIGIBLE
                frame = self._converge(best.at(z).scaled(0.01)) if is_needle else best
                self._landmarks.append(Landmark(z, height, frame))
                return
