"""A walk along each driver, out to where the posterior ends, whether or not a sampler went there.

With the drivers held still no funnel is left, so Laplace's method fits the rest. The ELBO of that
Gaussian is a lower bound on the drivers' marginal density: mass that it shows is there.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import special

from .. import effort
from ..effort import DENSE_LIMIT
from ..gaussian import Gaussian, from_root, independent
from ..gaussian.climb import climb
from ..gaussian.curvature import whitening
from ..gaussian.fit import Target
from ..gaussian.noise import enough_draws, matched_noise

_DEPTH = 7.0  # nats below the densest stop, at which a walk ends
_FIRST_STEP, _GROWTH = 1.6, 1.25  # in sds, and from each step to the next
_FLAT = 0.7  # a slope, per sd, that costs a quarter of a nat
_SOUND = 2.0  # nats of misfit, in few dimensions
_FIRST_GUESS, _HIDDEN = 0.5, 8  # a driver's sd: at most, and relative to what a Gaussian sees of it
_NEARBY, _CHECKED = 0.05, 64  # sds, for derivatives; and draws, for an ELBO
_VALLEY = 2.0  # nats


class Stop(NamedTuple):
    values: np.ndarray  # of the drivers
    log_density: float  # by Laplace's method
    slopes: np.ndarray
    gaussian: Gaussian  # its entries for the drivers mean nothing
    elbo: float = -np.inf
    misfit: float = np.inf  # the sd of log p − log q

    @property
    def is_sound(self) -> bool:
        return self.misfit < _SOUND + self.gaussian.dim**0.5 / 2


class Marginal:
    """The density of the `drivers` alone, wherever rows of draws `belong` to the mode."""

    def __init__(
        self, target: Target, rng: np.random.Generator, drivers: np.ndarray, belong: Callable
    ) -> None:
        self._target, self._rng, self.drivers, self._belong = target, rng, drivers, belong

    @cached_property
    def _noise(self) -> np.ndarray:
        dim = self._target.dim
        return matched_noise(self._rng, max(enough_draws(dim), _CHECKED), dim)

    def of_others(self, drivers: np.ndarray) -> Marginal:
        return Marginal(self._target, self._rng, drivers, self._belong)

    def _held(self, z: np.ndarray, values: np.ndarray) -> np.ndarray:
        z = z.copy()
        z[:, self.drivers] = values
        return z

    def draws_at(self, stop: Stop, count: int) -> np.ndarray:
        return self._held(stop.gaussian.sample(self._rng, count), stop.values)

    def at(self, values: np.ndarray, near: Gaussian) -> Stop:
        drivers, stand_in = self.drivers, independent(near.loc[self.drivers])

        def slopes(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """A Gaussian stands in for the drivers, which keeps the dimension as it is."""
            log_p, gradients = self._target.with_gradients(self._held(z, values))
            gradients[:, drivers] = stand_in.score(z[:, drivers])
            return log_p + stand_in.log_density(z[:, drivers]), gradients

        def objective(white: np.ndarray) -> tuple[float, np.ndarray]:
            log_p, gradients = slopes(frame.colour(white)[None])
            return log_p[0], frame.pull(gradients[0])

        frame = near
        with np.errstate(all="ignore"):
            frame = whitening(slopes, frame, self._rng, DENSE_LIMIT)
            peak = climb(
                objective, np.zeros(near.dim), max_evaluations=effort.PEAK_EVALUATIONS, flat=0.005
            )
            frame = whitening(slopes, frame.at(frame.colour(peak.point)), self._rng, DENSE_LIMIT)
            height, own = peak.value + frame.entropy - frame.dim / 2, self._slopes(values, frame)
            z = frame.colour(self._noise[:: max(len(self._noise) // _CHECKED, 1)])
            log_weights = slopes(z)[0] - frame.log_density(z)
            if np.isfinite(height + own.sum()) and self._belong(self._held(z, values)).mean() > 0.5:
                elbo = np.fmax(log_weights.mean(), -np.inf)
                return Stop(values, height, own, frame, elbo, log_weights.std())
        return Stop(values, -np.inf, 0 * values, near)

    def _slopes(self, values: np.ndarray, frame: Gaussian) -> np.ndarray:
        """Of Laplace's estimate: the drivers' mean gradient, to second order about the peak."""

        def mean_gradient(z: np.ndarray) -> np.ndarray:
            return self._target.with_gradients(self._held(z, values))[1].mean(axis=0)

        at_peak = mean_gradient(frame.loc[None])
        by_spread = mean_gradient(frame.colour(_NEARBY * self._noise)) - at_peak
        pull = by_spread * ~np.isin(np.arange(frame.dim), self.drivers)
        by_skew = mean_gradient(frame.colour(frame.pull(pull))[None]) - at_peak
        return (at_peak + (by_spread + by_skew) / _NEARBY**2)[self.drivers]

    def highest(
        self,
        values: np.ndarray,
        near: Gaussian,
        axes: np.ndarray,
        evaluations: int,
        flat: float = _FLAT,
    ) -> Stop:
        """Among those that the rows `axes`, each an sd long, lead to from `values`."""
        stops: list[Stop] = []

        def objective(steps: np.ndarray) -> tuple[float, np.ndarray]:
            start = max(stops, key=_height).gaussian if stops else near
            stops.append(self.at(values + steps @ axes, start))
            return stops[-1].log_density, axes @ stops[-1].slopes

        if not len(axes):
            return self.at(values, near)
        climb(objective, np.zeros(len(axes)), max_evaluations=evaluations, flat=flat)
        return max(stops, key=_height)

    def explored(self, near: Gaussian) -> tuple[Stop, Gaussian, list[list[Stop]]]:
        """The highest stop, the Gaussian with the curvature there, and the walks from it."""
        values, sd = (
            near.loc[self.drivers],
            np.minimum(_HIDDEN * near.sd[self.drivers], _FIRST_GUESS),
        )
        for _ in range(effort.EXPLORATIONS):
            peak = self.highest(values, near, np.diag(sd), effort.PEAK_STOPS, _FLAT / 4)
            steps = [self.at(peak.values + axis, peak.gaussian).slopes for axis in np.diag(sd) / 4]
            curvature = 4 * (peak.slopes - steps) * sd
            sizes, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
            metric = from_root(
                peak.values, sd[:, None] * vectors / np.sqrt(sizes.clip(_FIRST_GUESS**2))
            )
            walks = self.walks(peak, metric)
            values, height, _, near, *_ = max(chain([peak], *walks), key=_height)
            if height < peak.log_density + 1:  # or else the climb had stalled on a plateau
                break
            sd = np.minimum(metric.sd, _FIRST_GUESS)
        return peak, metric, walks

    def leads_to(self, known: list[Stop], metric: Gaussian, point: np.ndarray) -> bool:
        """Whether a climb from the point ends among the `known` stops, or nowhere that matters."""
        peak, axes = max(known, key=_height), np.diag(2 * metric.sd)
        end = self.highest(
            point[self.drivers], peak.gaussian.at(point), axes, effort.RETURNING_STOPS
        )
        if end.log_density < peak.log_density - 2 * _DEPTH:
            return True
        nearest = min(known, key=lambda stop: metric.apart2(stop.values, end.values))
        ours = self.at(end.values, nearest.gaussian)
        gap = ours.gaussian.apart2(
            *self._held(np.array([ours.gaussian.loc, end.gaussian.loc]), end.values)
        )
        halfway = self.at((end.values + nearest.values) / 2, nearest.gaussian)
        return gap < 1 and halfway.log_density > min(map(_height, (end, nearest))) - _VALLEY

    def draws_around(self, walks: list[list[Stop]], metric: Gaussian, count: int) -> np.ndarray:
        """Roughly from the posterior: at stops picked by their density, and a little aside."""
        stops = [stop for walk in walks for stop in walk]
        odds = special.softmax([stop.log_density / 2 for stop in stops])
        picks = [stops[i] for i in self._rng.choice(len(stops), effort.SCOUTED_STOPS, p=odds)]
        aside = metric.stretch(self._rng.normal(0, 0.5, (len(picks), metric.dim)))
        near = (
            self.at(stop.values + step, stop.gaussian)
            for stop, step in zip(picks, aside, strict=True)
        )
        found = notable([*picks, *near])
        return self._rng.permutation(
            np.concatenate([self.draws_at(s, count // len(found)) for s in found])
        )

    def walks(self, first: Stop, metric: Gaussian) -> list[list[Stop]]:
        """Up along each driver, while the others follow. `metric` is their Gaussian."""
        return [self._walk(first, metric, index) for index in range(metric.dim)]

    def _walk(self, first: Stop, metric: Gaussian, index: int) -> list[Stop]:
        order = np.roll(np.arange(metric.dim), -index)
        ahead, *aside = metric.cholesky(order).T[:, np.argsort(order)]
        stops, axes = [first], np.reshape(aside, (-1, metric.dim))
        for direction in (-1, 1):
            last, step = first, direction * _FIRST_STEP * ahead
            for _ in range(effort.WALK_STOPS):
                new = self.highest(last.values + step, last.gaussian, axes, effort.CORRECTIONS)
                stops, last, step = [*stops, new], new, _GROWTH * (new.values - last.values)
                if not new.log_density > max(map(_height, stops)) - _DEPTH:
                    break
        found = (stop for stop in stops if stop.log_density > -np.inf)
        return sorted(found, key=lambda stop: stop.values[index])


def _height(stop: Stop) -> float:
    return stop.log_density


def notable(stops: list[Stop]) -> list[Stop]:
    """Without an end that overshot by far."""
    top = max(map(_height, stops), default=0)
    return [stop for stop in stops if stop.log_density > top - 2 * _DEPTH]
