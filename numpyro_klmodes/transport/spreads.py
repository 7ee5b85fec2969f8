"""A layer in which a few coordinates set the location and the spread of the others.

It needs no knowledge of the model, so it serves priors that are written with `factor`, and whatever
the centring leaves. It acts on the coordinates themselves, or on directions found in the curvature.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ..gaussian.coordinates import Image
from .centring import solve_each, weighted_solutions
from .hinges import hinges, namespace

_KNOTS = 4  # of each driver's curve
_PASSES = 4
_WILD = 50.0  # a squared white draw and gradient, beyond which a draw counts no more
_RIDGE = 1e-5


class Basis(NamedTuple):
    """Directions, as rows that read them off a point and rows that move it along them."""

    read: Any
    write: Any


class Curves(NamedTuple):
    """Smooth functions of each driver, linear beyond the draws, and zero at their median."""

    select: Any  # rows that read off the standardised drivers
    centre: Any
    knots: Any  # (driver, knot)
    widths: Any

    @classmethod
    def spanning(cls, typical: np.ndarray, z: np.ndarray, drivers: np.ndarray) -> Self:
        centre, unit = np.median(typical[:, drivers], axis=0), typical[:, drivers].std(axis=0)
        low, high = np.quantile((z[:, drivers] - centre) / unit, [0.002, 0.998], axis=0)
        # Closer together where most draws are.
        knots = np.sinh(np.linspace(np.arcsinh(low), np.arcsinh(high), _KNOTS + 2).T)
        widths = (knots[:, 2:] - knots[:, :-2]) / 5
        select = (np.arange(z.shape[1]) == drivers[:, None]) / unit[:, None]
        return cls(select, centre / unit, knots[:, 1:-1], widths)

    def at(self, z: Any) -> tuple[Any, Any, Any]:
        """The drivers; the functions, of which the drivers are the first; the others' slopes."""
        xp, drivers = namespace(z), z @ self.select.T - self.centre
        values, slopes = hinges(drivers, self.knots, self.widths)
        values = values - hinges(0 * self.centre, self.knots, self.widths)[0]
        return (
            drivers,
            xp.concat([drivers, xp.reshape(values, (*z.shape[:-1], -1))], axis=-1),
            slopes,
        )


class Spreads(NamedTuple):
    """y ↦ offset + drivers @ trends + exp(curves @ log_sds) · (y + curves @ shifts)."""

    curves: Curves
    basis: Basis | None
    offset: Any
    trends: Any
    shifts: Any
    log_sds: Any

    def _read(self, z: Any) -> Any:
        return z if self.basis is None else z @ self.basis.read.T

    def _moved(self, z: Any, old: Any, new: Any) -> Any:
        return new if self.basis is None else z + (new - old) @ self.basis.write

    def image(self, white: Any) -> Image:
        xp, y = namespace(white), self._read(white)
        drivers, curves, slopes = self.curves.at(white)
        sd = xp.exp(log_sd := curves @ self.log_sds)
        spread = sd * (y + curves @ self.shifts)

        def pull_back(gradient: Any) -> Any:
            along = gradient if self.basis is None else gradient @ self.basis.write.T
            by_curve = (along * spread + 1) @ self.log_sds.T + (along * sd) @ self.shifts.T
            count = drivers.shape[-1]
            by_hinge = xp.reshape(by_curve[..., count:], slopes.shape)
            by_driver = by_curve[..., :count] + xp.sum(by_hinge * slopes, axis=-1)
            extra = along * (sd - 1) if self.basis is None else along * (sd - 1) @ self.basis.read
            return gradient + extra + (by_driver + along @ self.trends.T) @ self.curves.select

        z = self._moved(white, y, self.offset + drivers @ self.trends + spread)
        return Image(z, xp.sum(log_sd, axis=-1), pull_back)

    def whiten(self, z: Any) -> Any:
        y, (drivers, curves, _) = self._read(z), self.curves.at(z)
        spread = y - self.offset - drivers @ self.trends
        return self._moved(
            z, y, spread * namespace(z).exp(-curves @ self.log_sds) - curves @ self.shifts
        )

    def as_argument(self) -> Self:
        return self

    @classmethod
    def fitted(
        cls, curves: Curves, basis: Basis | None, z: np.ndarray, gradients: np.ndarray
    ) -> Self:
        """To the least Fisher divergence given the drivers, which has no noise for a Gaussian."""
        y, slopes = (
            (z, gradients) if basis is None else (z @ basis.read.T, gradients @ basis.write.T)
        )
        drivers, values, _ = curves.at(z)
        lines, terms = (np.column_stack([np.ones(len(z)), each]) for each in (drivers, values))
        centre = np.median(y, axis=0)
        y = y - centre
        # The gradient shows the spread before the location is known.
        sizes = np.log(np.abs(slopes).clip(1e-150))
        log_sds = solve_each(terms.T @ terms, terms.T @ (-0.635 - sizes), _RIDGE)
        for _ in range(_PASSES):
            sd = np.exp(terms @ log_sds)
            trends, shifts = _locations(lines, values, sd, y / sd + sd * slopes)
            ours, theirs = ((y - lines @ trends) / sd - values @ shifts) ** 2, (sd * slopes) ** 2
            weights = (ours + theirs).clip(1e-300, _WILD)
            moments = (weights * (ours - theirs) / (ours + theirs + 1e-300) / 2).T @ terms
            log_sds += weighted_solutions(weights, terms, moments)[..., 0].T
        sd = np.exp(terms @ log_sds)
        trends, shifts = _locations(lines, values, sd, y / sd + sd * slopes)
        parts = centre + trends[0], trends[1:], shifts * np.exp(log_sds[0]), log_sds[1:]
        moves = ~curves.select.any(axis=0) if basis is None else True
        return cls(curves, basis, *(np.where(moves, np.nan_to_num(part), 0) for part in parts))


def _locations(lines: np.ndarray, curves: np.ndarray, sd: np.ndarray, goal: np.ndarray) -> tuple:
    """For each column, least squares of `goal` on `lines / sd` and on `curves`."""

    def gram(weights: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        pairs = (left[:, :, None] * right[:, None]).reshape(len(left), -1)
        return (weights.T @ pairs).reshape(-1, left.shape[1], right.shape[1])

    cross, count = gram(1 / sd, lines, curves), lines.shape[1]
    plain = np.broadcast_to(curves.T @ curves, (len(cross), *(curves.shape[1],) * 2))
    grams = np.block([[gram(sd**-2, lines, lines), cross], [cross.transpose(0, 2, 1), plain]])
    moments = np.hstack([(goal / sd).T @ lines, goal.T @ curves])[..., None]
    ridge = np.where(np.arange(grams.shape[1]) < count, 1e-14, _RIDGE)
    found = solve_each(grams, moments, ridge)[..., 0].T
    return found[:count], found[count:]
