"""The ELBO of a `Strands` map, climbed at a cost that is linear in its units.

Each round measures the locals' curvature and how it follows the globals, and then moves the mean
in the coordinates that this gives.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ... import effort
from ...gaussian import Gaussian, independent
from ...gaussian.climb import climb
from ...model.job import Job
from ..stages import PulledBack, Stages
from .bands import Band, Bands
from .layout import Layout
from .stage import MAX_DRIVERS, Arrays, Factor, Strands

_PAIRS = 4  # of mirrored draws, on which a round measures everything
_NUDGE = 1e-2  # of a global, in its sds
_MOST_GROWTH = 4.0  # of the globals' sds, in one round
_NEAR, _NEAR_GLOBAL = 0.25, 5.0  # mean squared sds of all coordinates; sds of each global
_WEAK_DRIVER = 0.05  # nats that a fixed spread would lose
_SETTLED, _PATIENCE = 0.01, 2  # nats for each coordinate; and rounds that gain less than that
_FLAT = 0.3  # slope, in sds


class Fitted(NamedTuple):
    stage: Strands
    frame: Gaussian  # with the conditional sds
    elbo: float

    def is_near(self, z: np.ndarray) -> bool:
        white, shared = self.stage.whiten(z[None])[0], self.stage.layout.shared
        return bool(np.mean(white**2) < _NEAR and np.all(np.abs(white[shared]) < _NEAR_GLOBAL))


def fit_strands(job: Job, layout: Layout, seed: Gaussian, known: list[Fitted]) -> Fitted | None:
    """None if it comes to a `known` optimum. Beside one, it gets less effort."""
    fit, best, idle = _Fit(job, layout, seed), -np.inf, 0
    rounds = effort.RIVAL_ROUNDS if known else effort.STRAND_ROUNDS
    with job.progress("Fitting coordinates", "rounds") as bar, np.errstate(all="ignore"):
        for _ in range(rounds(job.density, 1 + len(layout.shared))):
            fit.round()
            bar.update()
            if any(other.is_near(fit.stage.arrays.loc) for other in known):
                return None
            idle = 0 if fit.elbo > best + _SETTLED * job.density.dim else idle + 1
            best = max(best, fit.elbo)
            if idle == _PATIENCE:
                break
    return Fitted(fit.stage, fit.frame(), fit.elbo)


def plain_strands(job: Job, layout: Layout, seed: Gaussian) -> Strands:
    """With independent coordinates, and the shapes of any fit."""
    return _Fit(job, layout, seed).stage


def _diagonals(blocks: np.ndarray) -> np.ndarray:
    return np.einsum("tii->ti", blocks)


def _finite(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array, posinf=0, neginf=0)


class _Fit:
    def __init__(self, job: Job, layout: Layout, seed: Gaussian) -> None:
        self._density, self._rng, self._shared = job.density, job.rng, layout.shared
        self._bands = [Bands(job.density, strand) for strand in layout.strands]
        self._curvatures = [bands.diagonal(seed.sd) for bands in self._bands]
        count, own = len(self._shared), seed.sd[self._shared]
        self._some = effort.CROSS_DRAWS(job.density, count or 1) // 2 * 2
        picks = np.zeros((min(count, MAX_DRIVERS), count))
        self._axes = 1.0 * (self._shared[:, None] == np.arange(seed.dim))
        arrays = Arrays(seed.loc, np.diag(own), np.diag(1 / own), self._axes, picks, (), 0.0)
        self.stage, self.elbo = Strands(job.density, layout, arrays), -np.inf
        self._set(factors=tuple(self._factor(*pair, []) for pair in self._pairs()))

    def frame(self) -> Gaussian:
        arrays = self.stage.arrays
        sd = np.empty(len(arrays.loc))
        sd[self._shared] = 1 / np.linalg.norm(arrays.inverse_root, axis=0)
        for bands, band in self._pairs():
            sd[bands.index[bands.is_real]] = _diagonals(band.own)[bands.is_real] ** -0.5
        return independent(arrays.loc, sd)

    def _pairs(self) -> list[tuple[Bands, Band]]:
        return list(zip(self._bands, self._curvatures, strict=True))

    @property
    def _target(self) -> PulledBack:
        return PulledBack(self._density, Stages((self.stage,)))

    def _set(self, **changes: Any) -> None:
        arrays = self.stage.arrays._replace(**changes)
        logs = (np.log(_diagonals(factor.root)).sum() for factor in arrays.factors)
        log_det = np.float64(np.linalg.slogdet(arrays.root)[1] + sum(logs))
        self.stage = replace(self.stage, arrays=arrays._replace(log_det=log_det))

    def _factor(self, bands: Bands, band: Band, changes: list[tuple[Band, float]]) -> Factor:
        """`changes` has the curvature after a step of some size in each driver."""
        found = bands.recursion(band)
        assert found is not None
        (inverse_root, link), is_series = found, bool(bands.strand.reach)
        log_slopes = np.zeros((len(self.stage.arrays.drivers), *bands.index.shape))
        link_slopes = np.zeros((len(log_slopes) * is_series, *link.shape))
        for driver, (other, step) in enumerate(changes):
            other_root, other_link = bands.recursion(other) or found
            log_slopes[driver] = np.log(_diagonals(inverse_root) / _diagonals(other_root)) / step
            link_slopes[driver : driver + 1] = (other_link - link) / step
        links = (link, link_slopes) if is_series else (None, None)
        inverse_root = np.ascontiguousarray(inverse_root)
        return Factor(np.linalg.inv(inverse_root), inverse_root, links[0], log_slopes, links[1])

    def _solved(self, rows: np.ndarray) -> np.ndarray:
        """The locals' inverse precision times these rows."""
        found = np.zeros(rows.shape)
        for bands, band in self._pairs():
            found[:, bands.index[bands.is_real]] = bands.solve(band, rows)[:, bands.is_real]
        return found

    def round(self) -> None:
        white = np.repeat(self._rng.standard_normal((_PAIRS, self._density.dim)), 2, axis=0)
        white[1::2] *= -1
        white[:, self._shared] = 0
        for _ in range(12):
            log_p, slopes = self._density.with_gradients(z := self.stage.image(white).z)
            if np.isfinite(log_p).all() and np.isfinite(slopes).all():
                self._follow_curvature(z, slopes)
                self._frame_globals(white)
                return self._move_mean(white)
            white /= 3

    def _follow_curvature(self, z: np.ndarray, slopes: np.ndarray) -> None:
        """Set the locals' Gaussian given the globals, and how that moves with them."""
        signs, rough = self._rng.choice([-1.0, 1.0], z.shape), self._pairs()

        def measured(z: np.ndarray, slopes: np.ndarray) -> list[Band]:
            return [bands.measured(z, slopes, signs[: len(z)], band) for bands, band in rough]

        raw, sds = measured(z, slopes), np.linalg.norm(self.stage.arrays.root, axis=1)
        pairs = zip(rough, raw, strict=True)
        self._curvatures = [bands.positive(new, old) for (bands, old), new in pairs]
        if self._some < len(z):
            raw = measured(z := z[: self._some], slopes := slopes[: self._some])
        cross, strengths = self._pulls(z, slopes, sds)
        means = self._solved(cross) + self._axes
        drivers = np.argsort(-strengths)[: len(self.stage.arrays.drivers)]
        changes: list[list[tuple[Band, float]]] = [[] for _ in raw]
        for driver in drivers[strengths[drivers] > _WEAK_DRIVER]:
            points = z + (step := _NUDGE * sds[driver]) * means[driver]
            after = measured(points, self._density.with_gradients(points)[1])
            for own, *bands in zip(changes, self._curvatures, after, raw, strict=True):
                own.append((Band(*(a + b - c for a, b, c in zip(*bands, strict=True))), step))
        factors = (self._factor(*pair, c) for pair, c in zip(self._pairs(), changes, strict=True))
        self._set(slopes=means, drivers=np.eye(len(sds))[drivers], factors=tuple(factors))

    def _pulls(self, z: np.ndarray, slopes: np.ndarray, sds: np.ndarray) -> tuple[Any, Any]:
        """Each global's pull on every coordinate, and its strength as a driver of their spread."""
        cross, strengths = np.zeros(self._axes.shape), np.zeros(len(sds))
        for index, (axis, sd) in enumerate(zip(self._axes, sds, strict=True)):
            moved = self._density.with_gradients(z + _NUDGE**2 * sd * axis)[1]
            change = _finite(moved - slopes) / _NUDGE**2
            odd = (change[:1] - change[1:2]) / 2  # between mirrored draws
            cross[index] = change.mean(axis=0) / sd
            strengths[index] = np.sum(odd * self._solved(odd)) / 4
        return cross, strengths

    def _frame_globals(self, white: np.ndarray) -> None:
        """By their curvature with the locals following, where that following helps."""
        shared, arrays = self._shared, self.stage.arrays
        if not len(shared):
            return
        noise = []
        for drivers in (0 * arrays.drivers, arrays.drivers):
            self._set(drivers=drivers)
            noise.append(self._target.with_gradients(white)[1][:, shared] @ arrays.inverse_root)
        helps = noise[1].var(axis=0) < noise[0].var(axis=0)
        self._set(drivers=arrays.drivers * helps)
        target, white = self._target, white[: self._some]
        slopes = target.with_gradients(white)[1][:, shared]
        moved = [target.with_gradients(white + _NUDGE * axis)[1][:, shared] for axis in self._axes]
        curvature = _finite(np.mean(slopes - moved, axis=1)) / _NUDGE
        values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
        root = arrays.root @ axes / np.abs(values).clip(_MOST_GROWTH**-2) ** 0.5
        self._set(root=root, inverse_root=np.linalg.inv(root))

    def _move_mean(self, white: np.ndarray) -> None:
        """By L-BFGS, which also sees the links between units that the bands leave out."""
        target, arrays = self._target, self.stage.arrays

        def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
            log_p, slopes = target.with_gradients(white + shift)
            return log_p.mean(), slopes.mean(axis=0)

        steps = effort.STRAND_CLIMB(self._density)
        summit = climb(objective, 0 * white[0], max_evaluations=steps, flat=_FLAT)
        if not np.isfinite(summit.value):
            return
        self.elbo = summit.value - independent(0 * white[0]).log_density(white).mean()
        driven, factors = arrays.drivers @ arrays.root @ summit.point[self._shared], []
        for factor in arrays.factors:
            scale = np.exp(np.tensordot(driven, factor.log_scale_slopes, 1))
            if factor.link is not None:
                link = factor.link + np.tensordot(driven, factor.link_slopes, 1)
                factor = factor._replace(link=link)
            roots = factor.root * scale[:, None], factor.inverse_root / scale[..., None]
            factors.append(Factor(*roots, *factor[2:]))
        self._set(loc=self.stage.image(summit.point[None]).z[0], factors=tuple(factors))
