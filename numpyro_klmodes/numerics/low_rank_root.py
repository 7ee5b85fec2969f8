"""A square root of a covariance that is diagonal except along a few axes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

MAX_RANK = 32


@dataclass(frozen=True, eq=False)
class LowRankRoot:
    """The matrix diag(left) S diag(right), never built: S stretches each axis by its factor."""

    left: np.ndarray
    axes: np.ndarray  # orthonormal rows
    factors: np.ndarray
    right: np.ndarray

    ndim = 2
    __array_ufunc__ = None  # so that `rows @ root` comes here

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "LowRankRoot":
        return cls(scale, np.empty((0, scale.size)), np.empty(0), np.ones(scale.size))

    @property
    def T(self) -> "LowRankRoot":
        return replace(self, left=self.right, right=self.left)

    def __rmatmul__(self, rows: np.ndarray) -> np.ndarray:
        rows = rows * self.left
        if len(self.axes):
            rows += rows @ self.axes.T * (self.factors - 1) @ self.axes
        rows *= self.right
        return rows

    def __mul__(self, columns: Any) -> "LowRankRoot":
        return replace(self, right=self.right * columns)

    def __truediv__(self, columns: Any) -> "LowRankRoot":
        return self * (1 / columns)

    def inverse(self) -> "LowRankRoot":
        return LowRankRoot(1 / self.right, self.axes, 1 / self.factors, 1 / self.left)

    def row_norms(self) -> np.ndarray:
        gains, weighted = self.axes.T * (self.factors - 1), self.axes * self.right**2
        excess = np.sum(gains * (2 * weighted.T + gains @ (weighted @ self.axes.T)), axis=1)
        return self.left * np.sqrt(np.maximum(self.right**2 + excess, 1e-16 * self.right**2))

    def log_det(self) -> float:
        return sum(float(np.log(part).sum()) for part in (self.left, self.factors, self.right))
