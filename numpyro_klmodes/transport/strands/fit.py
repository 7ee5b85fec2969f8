"""Newton's method on the ELBO of a `Strands` map, at a cost that is linear in its units."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ... import effort
from ...gaussian import Gaussian, independent
from ...model.job import Job
from ..stages import PulledBack, Stages
from .bands import Band, Bands
from .layout import Layout
from .stage import MAX_DRIVERS, Arrays, Factor, Strands

_PAIRS = 4  # of mirrored draws, on which a round measures everything
_NUDGE = 1e-2  # of a global, in its sds
_REACH = 0.7  # of a global's step, on a log scale or in hundreds of its sds
_SHARES = 1.0, 0.5, 0.2, 0.05, 0.01  # of a step
_MOST_GROWTH = 4.0  # of the globals' sds, in one round
_NEAR, _NEAR_GLOBAL = 0.25, 5.0  # mean squared sds of all coordinates; sds of each global
_WEAK_DRIVER = 0.02  # nats that a fixed spread would lose


class Fitted(NamedTuple):
    stage: Strands
    frame: Gaussian  # with the conditional sds
    elbo: float

    def is_near(self, z: np.ndarray) -> bool:
        white, shared = self.stage.whiten(z[None])[0], self.stage.layout.shared
        return bool(np.mean(white**2) < _NEAR and np.all(np.abs(white[shared]) < _NEAR_GLOBAL))


def fit_strands(job: Job, layout: Layout, seed: Gaussian, known: list[Fitted]) -> Fitted | None:
    """None if it comes to a `known` optimum."""
    fit, calm = _Fit(job, layout, seed.loc, seed.sd), 0
    with job.progress("Fitting coordinates", "rounds") as bar, np.errstate(all="ignore"):
        for _ in range(effort.STRAND_ROUNDS(job.density, 1 + len(layout.shared))):
            calm = calm + 1 if fit.round() else 0
            bar.update()
            if any(other.is_near(fit.stage.arrays.loc) for other in known):
                return None
            if calm == 2:
                break
    return Fitted(fit.stage, fit.frame(), fit.elbo)


def plain_strands(job: Job, layout: Layout, seed: Gaussian) -> Strands:
    """With independent coordinates, and the shapes of any fit."""
    return _Fit(job, layout, seed.loc, seed.sd).stage


class _Fit:
    def __init__(self, job: Job, layout: Layout, z: np.ndarray, scales: np.ndarray) -> None:
        self._density, self._rng, self._shared = job.density, job.rng, layout.shared
        self._bands = [Bands(job.density, strand) for strand in layout.strands]
        self._curvatures = [bands.diagonal(scales) for bands in self._bands]
        count, own = len(self._shared), scales[self._shared]
        picks = np.zeros((min(count, MAX_DRIVERS), count))
        slopes = 1.0 * (self._shared[:, None] == np.arange(len(z)))
        arrays = Arrays(z, np.diag(own), np.diag(1 / own), slopes, picks, (), 0.0)
        self.stage, self.elbo = Strands(job.density, layout, arrays), -np.inf
        self._set(factors=tuple(self._factor(*pair, []) for pair in self._pairs()))

    def frame(self) -> Gaussian:
        arrays = self.stage.arrays
        sd = np.empty(len(arrays.loc))
        sd[self._shared] = 1 / np.linalg.norm(arrays.inverse_root, axis=0)
        for bands, band in self._pairs():
            sd[bands.index[bands.is_real]] = np.einsum("tii->ti", band.own)[bands.is_real] ** -0.5
        return independent(arrays.loc, sd)

    def _pairs(self) -> list[tuple[Bands, Band]]:
        return list(zip(self._bands, self._curvatures, strict=True))

    def _set(self, **changes: object) -> None:
        arrays = self.stage.arrays._replace(**changes)
        logs = (np.log(np.einsum("tii->ti", factor.root)).sum() for factor in arrays.factors)
        log_det = np.float64(np.linalg.slogdet(arrays.root)[1] + sum(logs))
        self.stage = replace(self.stage, arrays=arrays._replace(log_det=log_det))

    def _factor(self, bands: Bands, band: Band, changes: list[tuple[Band, float]]) -> Factor:
        """`changes` has the curvature after a step of some size in each driver."""
        inverse_root, link = found = bands.recursion(band) or ()
        log_slopes = np.zeros((len(self.stage.arrays.drivers), *bands.index.shape))
        link_slopes = np.zeros((len(log_slopes) * bool(bands.strand.reach), *link.shape))
        for driver, (other, step) in enumerate(changes):
            other_root, other_link = bands.recursion(other) or found
            ratio = np.einsum("tii->ti", inverse_root) / np.einsum("tii->ti", other_root)
            log_slopes[driver] = np.log(ratio) / step
            link_slopes[driver : driver + 1] = (other_link - link) / step
        links = (link, link_slopes) if bands.strand.reach else (None, None)
        inverse_root = np.ascontiguousarray(inverse_root)
        return Factor(np.linalg.inv(inverse_root), inverse_root, links[0], log_slopes, links[1])

    def _solved(self, rows: np.ndarray) -> np.ndarray:
        """The locals' inverse precision times these rows."""
        found = np.zeros(rows.shape)
        for bands, band in self._pairs():
            found[:, bands.index[bands.is_real]] = bands.solve(band, rows)[:, bands.is_real]
        return found

    def round(self) -> bool:
        """Whether it found little to gain."""
        density, shared = self._density, self._shared
        white = np.repeat(self._rng.standard_normal((_PAIRS, density.dim)), 2, axis=0)
        white[1::2] *= -1
        white[:, shared] = 0
        for _ in range(12):
            log_p, slopes = density.with_gradients(z := self.stage.image(white).z)
            if np.isfinite(log_p).all() and np.isfinite(slopes).all():
                break
            white /= 3
        else:
            return False
        old = self.stage.arrays
        self._follow_curvature(z, slopes)
        step = self._solved(slopes.mean(axis=0, keepdims=True))[0]
        share = _best_share(lambda s: density.log_density(z + s * step).mean(), log_p.mean())
        self._set(loc=old.loc + share * step)
        moved = self._move_globals(white)
        change = np.abs(self.stage.arrays.log_det - old.log_det) / density.dim
        gain = step @ slopes.mean(axis=0) / density.dim
        return bool(moved < 1 + 0.5 * len(shared) and gain < 0.05 and change < 0.03)

    def _follow_curvature(self, z: np.ndarray, slopes: np.ndarray) -> None:
        """Set the locals' Gaussian given the globals, and how that moves with them."""
        density, arrays, shared = self._density, self.stage.arrays, self._shared
        signs = self._rng.choice([-1.0, 1.0], z.shape)
        rough = self._curvatures
        raw = [bands.measured(z, slopes, signs, band) for bands, band in self._pairs()]
        self._curvatures = [
            b.positive(new, old) for (b, old), new in zip(self._pairs(), raw, strict=True)
        ]
        self._set(factors=tuple(self._factor(*pair, []) for pair in self._pairs()))
        sds = np.linalg.norm(arrays.root, axis=1)
        some = effort.CROSS_DRAWS(density, len(shared) or 1) // 2 * 2
        cross, strengths = np.zeros((len(shared), density.dim)), np.zeros(len(shared))
        for i, index in enumerate(shared):
            step = _NUDGE**2 * sds[i] * (np.arange(density.dim) == index)
            change = (density.with_gradients(z[:some] + step)[1] - slopes[:some]) / step[index]
            cross[i] = (change := np.nan_to_num(change, posinf=0, neginf=0)).mean(axis=0)
            # What differs between mirrored draws is a change of spread.
            odd = (change[:1] - change[1:2]) * sds[i] / 2
            strengths[i] = np.sum(odd * self._solved(odd)) / 4
        means = self._solved(cross) + (shared[:, None] == np.arange(density.dim))
        drivers = np.argsort(-strengths)[: len(arrays.drivers)]
        picks, changes = np.eye(len(shared))[drivers], [list[tuple[Band, float]]() for _ in raw]
        for i in drivers[strengths[drivers] > _WEAK_DRIVER]:
            points = z + (size := _NUDGE * sds[i]) * means[i]
            there = density.with_gradients(points)[1]
            for own, (bands, band), before, old in zip(
                changes, self._pairs(), raw, rough, strict=True
            ):
                after = bands.measured(points, there, signs, old)
                own.append(
                    (Band(*(a + b - c for a, b, c in zip(band, after, before, strict=True))), size)
                )
        factors = (
            self._factor(*pair, own) for pair, own in zip(self._pairs(), changes, strict=True)
        )
        self._set(slopes=means, drivers=picks, factors=tuple(factors))

    def _move_globals(self, white: np.ndarray) -> float:
        """One step with the locals following. Returns its squared length in sds."""
        density, shared, arrays = self._density, self._shared, self.stage.arrays
        target = PulledBack(density, Stages((self.stage,)))
        log_p, slopes = target.with_gradients(white)
        self.elbo = float(
            log_p.mean() + density.dim * np.log(2 * np.pi * np.e) / 2 - len(shared) / 2
        )
        if not (len(shared) and np.isfinite(self.elbo + slopes.sum())):
            return 0.0 if np.isfinite(self.elbo) else np.inf
        some = effort.CROSS_DRAWS(density, len(shared)) // 2 * 2
        nudges = _NUDGE * (shared[:, None] == np.arange(density.dim))
        rows = [
            (slopes[:some] - target.with_gradients(white[:some] + each)[1])[:, shared]
            for each in nudges
        ]
        curvature = np.nan_to_num(np.mean(rows, axis=1), posinf=0, neginf=0) / _NUDGE
        values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
        root = axes / np.abs(values).clip(_MOST_GROWTH**-2) ** 0.5
        step = root @ (slope := slopes[:, shared].mean(axis=0) @ root)
        is_real, sds = density.model.is_real[shared], np.linalg.norm(arrays.root @ root, axis=1)
        reach = _REACH * np.where(is_real, np.maximum(100 * sds, 1), 1)
        step /= max(np.max(np.abs(arrays.root @ step) / reach), 1)
        full = step @ nudges / _NUDGE
        share = _best_share(lambda s: target.log_density(white + s * full).mean(), log_p.mean())
        root = arrays.root @ root
        loc = arrays.loc + share * (arrays.root @ step) @ arrays.slopes
        self._set(loc=loc, root=root, inverse_root=np.linalg.inv(root))
        self._carry(share * arrays.drivers @ arrays.root @ step)
        return float(slope @ slope)

    def _carry(self, driven: np.ndarray) -> None:
        """Put the locals' Gaussian where the drivers have gone."""
        factors = []
        for factor in self.stage.arrays.factors:
            scale = np.exp(np.tensordot(driven, factor.log_scale_slopes, 1))
            factor = factor._replace(
                root=factor.root * scale[:, None],
                inverse_root=factor.inverse_root / scale[..., None],
            )
            if factor.link is not None:
                factor = factor._replace(
                    link=factor.link + np.tensordot(driven, factor.link_slopes, 1)
                )
            factors.append(factor)
        self._set(factors=tuple(factors))


def _best_share(height: Callable[[float], float], level: float) -> float:
    return next((share for share in _SHARES if height(share) > level), 0.0)
