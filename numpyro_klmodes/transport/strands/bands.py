"""One strand's curvature, from a few probes of all its units at once, and its banded factor."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from ...model.density import Density
from .layout import Strand

_NUDGE = 1e-4  # conditional sds
_MOST_LOSS = 0.25  # of the precision that is left after one step, at least
_BLENDS = 1.0, 0.97, 0.75, 0.4, 0.0


class Band(NamedTuple):
    """A precision matrix, as (unit, entry, entry) blocks."""

    own: np.ndarray
    before: np.ndarray  # with the unit before

    def toward(self, other: Band, share: float) -> Band:
        return Band(*(a + share * (b - a) for a, b in zip(self, other, strict=True)))


class Bands:
    """For one strand. `index` has each entry's coordinate, and `is_real` is false for padding."""

    def __init__(self, density: Density, strand: Strand) -> None:
        self._density, self.strand = density, strand
        index = strand.units(1 + np.arange(density.dim))
        self.index, self.is_real, (self._count, self._size) = index - 1, index > 0, strand.shape

    def diagonal(self, scales: np.ndarray) -> Band:
        own = np.where(self.is_real, scales[self.index], 1)[..., None] ** -2 * np.eye(self._size)
        return Band(own, 0 * own)

    def measured(self, z: np.ndarray, slopes: np.ndarray, signs: np.ndarray, rough: Band) -> Band:
        """The mean over points `z` with these gradients. `signs` let other links average out."""
        colours, units = 3 if self.strand.reach else 1, np.arange(self._count)
        steps = _NUDGE * signs[:, self.index] / np.einsum("tii->ti", rough.own) ** 0.5
        found = np.zeros((2, self._count, self._size, self._size))
        for colour, entry in np.ndindex(colours, self._size):
            moved = units[(units % colours == colour) & self.is_real[:, entry]]
            points, own = z.copy(), steps[:, moved, entry, None]
            points[:, self.index[moved, entry]] += own[..., 0]
            change = np.nan_to_num(
                slopes - self._density.with_gradients(points)[1], posinf=0, neginf=0
            )
            for offset in range(1 + bool(self.strand.reach)):
                seen = (moved + offset)[: np.sum(moved + offset < self._count)]
                found[offset, seen, :, entry] = np.mean(
                    change[:, self.index[seen]] / own[:, : len(seen)], axis=0
                )
        found *= self.is_real[..., None]
        padding = ~self.is_real[..., None] * np.eye(self._size)
        return Band((found[0] + found[0].swapaxes(1, 2)) / 2 + padding, found[1])

    def positive(self, new: Band, old: Band) -> Band:
        """As near to `new` as a positive definite step from `old` gets."""
        if self.strand.reach:
            return next(b for s in _BLENDS if self._factor(b := old.toward(new, s)) is not None)
        root = np.linalg.cholesky(old.own)
        inverse = np.linalg.inv(root)
        values, axes = np.linalg.eigh(inverse @ new.own @ inverse.swapaxes(1, 2))
        root = root @ (axes * np.abs(values).clip(_MOST_LOSS)[:, None] ** 0.5)
        return Band(root @ root.swapaxes(1, 2), new.before)

    def _factor(self, band: Band) -> np.ndarray | None:
        """Of the matrix in reverse order, so that each unit is conditioned on the one before."""
        size, (i, j) = self._size, np.indices((self._size, self._size))
        packed = np.zeros((2 * size, self._count, size))
        packed[(i - j)[i >= j], :, j[i >= j]] = band.own[::-1, ::-1, ::-1][:, i >= j].T
        packed[size + i - j, :, j] = band.before[::-1, ::-1, ::-1].transpose(2, 1, 0)
        try:
            return linalg.cholesky_banded(packed.reshape(2 * size, -1), lower=True)
        except ValueError:  # of which LinAlgError is one
            return None

    def solve(self, band: Band, rows: np.ndarray) -> np.ndarray:
        """The inverse precision times flat rows, as (row, unit, entry)."""
        given = (rows[:, self.index] * self.is_real).reshape(len(rows), self.index.size)
        found = linalg.cho_solve_banded((self._factor(band), True), given[:, ::-1].T)
        return found.T[:, ::-1].reshape(len(rows), *self.index.shape)

    def recursion(self, band: Band) -> tuple[np.ndarray, np.ndarray] | None:
        """Each unit's inverse root given the one before, and its link to that one."""
        if (packed := self._factor(band)) is None:
            return None
        i, j = np.indices((self._size, self._size))
        lower = (
            packed.reshape(-1, self._count, self._size)[(i - j).clip(0), :, j] * (i >= j)[..., None]
        )
        inverse_root = lower.transpose(2, 1, 0)[::-1, ::-1, ::-1]
        if not self.strand.reach:
            return inverse_root, band.before
        precision = inverse_root.swapaxes(1, 2) @ inverse_root
        return inverse_root, -np.linalg.solve(precision, band.before)
