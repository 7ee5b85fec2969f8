"""The search for candidate modes.

Density peaks alone mislead, since a funnel's neck has peaks and no mass. So each start climbs to
a landmark, and each new landmark seeds a Gaussian that is converged on the ELBO.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..numerics.climb import climb
from ..numerics.curvature import fit_low_rank
from ..numerics.gaussian import DENSE_LIMIT, Gaussian, matched_noise
from ..numerics.gaussian_fit import GaussianFit, fit_gaussian
from .improper import runaway_sites
from .partition import Shape
from .starts import Starts
from .symmetry import Pivot, find_symmetry
from .target import Target

NEGLIGIBLE = 12.0  # nats below the best mode
_FLAT = 0.02  # slope, in sds, that counts as a peak
_VALLEY = 0.3  # nats of ELBO


@dataclass(frozen=True)
class Candidate:
    gaussian: Gaussian
    elbo: float
    slack: float  # by how much the ELBO may understate the mass
    pivot: Pivot | None

    @property
    def shape(self) -> Shape:
        return Shape(self.gaussian, self.elbo, self.pivot)


class Search:
    """Finds the first candidate when made, and further ones with each `next_round`."""

    def __init__(self, target: Target, rng: np.random.Generator, fold: bool) -> None:
        self._target, self._rng = target, rng
        self._starts = Starts(target, rng)
        self._noise = matched_noise(rng, 2 * target.dim + 16, target.dim) if self._dense else None
        self._few_draws = matched_noise(rng, 8, target.dim)
        self._landmarks: list[tuple[np.ndarray, float, Gaussian]] = []
        self._smooth = False
        self.candidates: list[Candidate] = []
        self.num_starts = 0  # blind starts that were followed to their end
        self.runaway_sites: list[str] = []
        z, log_p = self._starts.usable(target.affordable(3e7, target.affordable(1e8, 16, 64), 1024))
        self.symmetry = find_symmetry(target, z[np.argsort(-log_p)[:16:4]]) if fold else None
        self._first(z[log_p.argmax()])

    @property
    def _dense(self) -> bool:
        return self._target.dim <= DENSE_LIMIT

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda candidate: candidate.elbo)

    def matters(self, candidate: Candidate) -> bool:
        return candidate.elbo + candidate.slack > self.best.elbo - NEGLIGIBLE

    def _first(self, start: np.ndarray) -> None:
        unit = np.ones(self._target.dim)
        peak, _, slope = self._climb(Gaussian(start, unit), smooth=False)
        needle = 1e-6 * (np.abs(peak) + 0.01)
        self._converge(Gaussian(peak, needle) if slope < _FLAT else Gaussian(start, unit / 10))

    def next_round(self, hints: np.ndarray | None = None) -> None:
        work = 1.5e6 if self._smooth else 4e6  # a smoothed climb costs several times more
        count = self._target.affordable(work, self._target.affordable(1e8, 2, 6), 20)
        for start in () if hints is None else hints[:: 4 if count < 6 else 1]:
            self._follow(start)
        for start in self._starts.usable(count)[0]:
            self.num_starts += self._follow(start)
        for start in self._surprises(count):
            self._follow(start)

    def _surprises(self, count: int) -> np.ndarray:
        """Screen many points for ones that are denser than the known modes can explain.

        Far from every mode the widest one takes all climbs, so a narrow mode is reached only
        from the few points where it dominates. Screening is far cheaper than climbing.
        """
        target, known = self._target, [c for c in self.candidates if self.matters(c)]
        most = min(2**17, 2**21 // target.dim) * (2 if 1 < len(known) < 10 else 1)
        size = target.affordable(4e8 * min(len(known), 2), target.affordable(1e9, 32, 256), most)
        informed = self._starts.informed(size - size // 4, [c.gaussian for c in known])
        z = np.concatenate([self._starts.blind(size // 4), informed])
        log_p, drop = target.log_density(z), np.full(len(z), np.inf)
        top = self.best.elbo - self.best.gaussian.entropy + target.dim / 2
        with np.errstate(all="ignore"):
            for candidate in known:
                drop = np.fmin(drop, top - candidate.elbo - candidate.gaussian.log_density(z))
            log_p[~(log_p > top - drop + 2 + 0.02 * np.abs(drop))] = -np.inf
        # The best of each stretch of the pool, so that every family and scale gets a turn.
        winners = [i[log_p[i].argmax()] for i in np.array_split(np.arange(len(z)), count)]
        return z[[i for i in winners if log_p[i] > -np.inf]]

    def _climb(self, frame: Gaussian, *, smooth: bool) -> tuple[np.ndarray, float, float]:
        """Climb from `frame.loc`. Smoothing by the frame's own noise closes any funnel's neck."""
        jitter = frame.stretch(self._few_draws)

        def objective(white: np.ndarray) -> tuple[float, np.ndarray]:
            if not smooth:
                log_p, gradient = self._target.at(frame.colour(white))
                return log_p, frame.pull(gradient)
            log_ps, gradients = self._target.with_gradients(frame.colour(white) + jitter)
            return log_ps.mean(), frame.pull(gradients.mean(axis=0))

        summit = climb(
            objective,
            np.zeros(frame.dim),
            max_evaluations=300,
            flat=_FLAT / 10,
            stop=lambda white, value: self._at_landmark(frame.colour(white), value),
        )
        return frame.colour(summit.point), summit.value, summit.slope

    def _at_landmark(self, z: np.ndarray, height: float) -> bool:
        return any(
            abs(height - known) < 0.25 and frame.distance2(z - point + frame.loc) < 0.5
            for point, known, frame in self._landmarks
        )

    def _follow(self, start: np.ndarray) -> bool:
        """Whether the start reached a known or a new candidate."""
        if self.runaway_sites:
            return False
        best = self.best
        for smooth in dict.fromkeys([self._smooth, True]):
            z, height, slope = self._climb(Gaussian(start, best.gaussian.root), smooth=smooth)
            if height == -np.inf:
                continue
            if self._at_landmark(z, height) or self._at_landmark(self._aligned(z, best), height):
                return True
            top = best.elbo - best.gaussian.entropy
            if slope < _FLAT or (smooth and height > top - NEGLIGIBLE - best.gaussian.dim):
                z = self._aligned(z, best)
                hopeless = height < top - NEGLIGIBLE - 7 * z.size  # even if 1,000 times wider
                seed = Gaussian(z, best.gaussian.root * (1 if smooth else 0.01))
                frame = best.gaussian if hopeless else self._converge(seed)
                self._landmarks.append((z, height, frame))
                return True
        return False

    def _aligned(self, z: np.ndarray, candidate: Candidate) -> np.ndarray:
        if self.symmetry is None or candidate.pivot is None:
            return z
        aligned = self.symmetry.apply(z[None], self.symmetry.orders(z[None], candidate.pivot))[0]
        return aligned if np.isfinite(aligned).all() else z

    def _twin(self, gaussian: Gaussian, align: bool = False) -> Candidate | None:
        for candidate in self.candidates:
            known = candidate.gaussian
            loc = self._aligned(gaussian.loc, candidate) if align else gaussian.loc
            close = known.distance2(loc) < min(1 + known.dim / 50, 9)
            if close and abs(gaussian.log_det - known.log_det) < 1 + known.dim / 20:
                return candidate
        return None

    def _on_one_hill_with(self, gaussian: Gaussian) -> Candidate | None:
        """The nearest candidate, if the ELBO has no valley on the way there."""
        if not self.candidates:
            return None
        nearest = min(self.candidates, key=lambda c: c.gaussian.distance2(gaussian.loc))
        noise = self._few_draws if self._noise is None else self._noise
        noise = matched_noise(
            self._rng, self._target.affordable(1e6, len(noise), 4096), len(noise.T)
        )
        path = nearest.gaussian.toward(gaussian, np.linspace(0, 1, 9))
        elbos = [self._target.log_density(g.colour(noise)).mean() + g.entropy for g in path]
        shoulders = np.minimum(
            np.maximum.accumulate(elbos), np.maximum.accumulate(elbos[::-1])[::-1]
        )
        # Far apart, nine points could step over a valley, so the ends must be near as well.
        near = max(a.distance2(b.loc) for a, b in itertools.pairwise(path)) < 4
        return nearest if near and np.all(elbos > shoulders - _VALLEY) else None

    def _fit(self, seed: Gaussian) -> GaussianFit:
        def fit(start: Gaussian, noise: np.ndarray, **options: Any) -> GaussianFit:
            return fit_gaussian(
                self._target.with_gradients,
                start,
                noise,
                tolerance=0.01 + start.dim / 200,
                stop=lambda gaussian: self._twin(gaussian) is not None,
                **options,
            )

        if self._noise is None or (seed.dim > 16 and not seed.is_dense):
            evaluations = self._target.affordable(3e8, 3, 100)
            rounds = 10 if self._noise is None else self._target.affordable(3e8, 3, 10)
            cheap = fit(seed, self._few_draws, evaluations_per_round=evaluations, max_rounds=rounds)
            seed = cheap.gaussian
            if cheap.ran_away:
                return cheap
            if self._noise is None:
                if cheap.elbo == -np.inf or self._twin(seed):
                    return cheap
                return fit_low_rank(
                    self._target.with_gradients,
                    seed,
                    self._few_draws,
                    self._rng,
                    products=self._target.hessian_products,
                    tolerance=0.1,
                    evaluations=evaluations,
                )
        evaluations = self._target.affordable(2e8 / len(self._noise), 5, 25)
        return fit(seed.dense(), self._noise, evaluations_per_round=evaluations)

    def _converge(self, seed: Gaussian) -> Gaussian:
        """Converge `seed`, and keep it if it is new."""
        fit = self._fit(seed)
        gaussian = fit.gaussian
        is_best = not self.candidates or fit.elbo > self.best.elbo + 1
        if self.candidates and not is_best and (fit.elbo == -np.inf or fit.ran_away):
            return self.best.gaussian
        if is_best and (sites := runaway_sites(self._target, self._rng, fit)):
            self.runaway_sites = sites
            if self.candidates:
                return self.best.gaussian
            gaussian = Gaussian(seed.loc, np.ones(seed.dim)).correlated()
        elif twin := self._twin(gaussian, align=True):
            return twin.gaussian
        elif twin := self._on_one_hill_with(gaussian):
            if twin.elbo >= fit.elbo:
                return twin.gaussian
            self.candidates = [c for c in self.candidates if c is not twin]
        z = gaussian.sample(self._rng, 64)
        log_weights = self._target.log_density(z) - gaussian.log_density(z)
        finite = log_weights[np.isfinite(log_weights)]
        slack = 3 * np.subtract(*np.quantile(finite, [0.84, 0.16])) / 2 if len(finite) else 0.0
        pivot = self.symmetry.pivot(z) if self.symmetry else None
        self.candidates.append(Candidate(gaussian, max(fit.elbo, -1e300), slack, pivot))
        if self.best is self.candidates[-1] and not self.runaway_sites:
            self._choose_climb(gaussian)
        return gaussian

    def _choose_climb(self, best: Gaussian) -> None:
        """Climb the plain density only if the best mode has a peak."""
        for self._smooth in (False, True):
            z, height, slope = self._climb(best, smooth=self._smooth)
            if self._at_landmark(z, height):
                return
            if slope < _FLAT and best.distance2(z) < 9 * best.dim:
                self._landmarks.append((z, height, best))
                return
