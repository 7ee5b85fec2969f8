"""One interface to a Gaussian, over a diagonal, a dense or a low-rank root of its covariance."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ..effort import DENSE_LIMIT, MAX_RANK
from .coordinates import Image


@dataclass(frozen=True, eq=False)
class Gaussian(ABC):
    """`loc` plus a root times standard normal noise, which makes it `SmoothCoordinates` too."""

    loc: np.ndarray

    @abstractmethod
    def stretch(self, white: np.ndarray) -> np.ndarray:
        """The root times each row."""

    @abstractmethod
    def scaled(self, factors: Any) -> Self:
        """With each whitened coordinate longer by its factor."""

    @cached_property
    @abstractmethod
    def transposed(self) -> Self:
        """With the root transposed."""

    @cached_property
    @abstractmethod
    def inverse(self) -> Self:
        """With the root inverted."""

    @cached_property
    @abstractmethod
    def sd(self) -> np.ndarray: ...

    @cached_property
    @abstractmethod
    def log_det(self) -> float:
        """Of the root."""

    @property
    def dim(self) -> int:
        return self.loc.size

    @property
    def entropy(self) -> float:
        return self.log_det + 0.5 * self.dim * np.log(2 * np.pi * np.e)

    @property
    def conditional_sd(self) -> np.ndarray:
        return 1 / self.inverse.transposed.sd

    @property
    def bulk_sd(self) -> np.ndarray:
        """The sds without the `notable_axes`."""
        return self.sd

    @property
    def notable_axes(self) -> np.ndarray:
        """Rows of weights along which it is known to be unusually tight or loose."""
        return np.empty((0, self.dim))

    def at(self, loc: np.ndarray) -> Self:
        return replace(self, loc=loc)

    def colour(self, white: np.ndarray) -> np.ndarray:
        return self.loc + self.stretch(white)

    def whiten(self, z: np.ndarray) -> np.ndarray:
        return self.inverse.stretch(z - self.loc)

    def log_jacobian(self, white: np.ndarray) -> float:
        return self.log_det

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in whitened coordinates."""
        return self.transposed.stretch(gradient)

    def image(self, white: np.ndarray) -> Image:
        return Image(self.colour(white), self.log_det, self.pull)

    def weights(self, axes: np.ndarray) -> np.ndarray:
        """Rows of weights on the coordinates that read off these whitened directions."""
        return self.inverse.pull(axes)

    def distance2(self, z: np.ndarray) -> np.ndarray:
        white = self.whiten(z)
        return np.einsum("...i,...i->...", white, white)

    def apart2(self, first: np.ndarray, second: np.ndarray) -> float:
        """The squared distance between two points, in its sds."""
        return float(self.distance2(self.loc + first - second))

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return 0.5 * (self.dim - self.distance2(z)) - self.entropy

    def score(self, z: np.ndarray) -> np.ndarray:
        """The gradient of the log density."""
        return -self.weights(self.whiten(z))

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.colour(rng.standard_normal((count, self.dim)))

    def marginal(self, coordinates: np.ndarray) -> Gaussian:
        """Of some coordinates; a large Gaussian's lose their correlations."""
        return self if len(coordinates) == self.dim else self._marginal(coordinates)

    def _marginal(self, coordinates: np.ndarray) -> Gaussian:
        return Diagonal(self.loc[coordinates], self.sd[coordinates])

    def mean_field(self) -> Gaussian:
        """The factorised Gaussian that is nearest in reverse KL."""
        return Diagonal(self.loc, self.conditional_sd)

    def dense(self) -> Dense:
        return Dense(self.loc, self.pull(np.eye(self.dim)))

    def low_rank(self) -> LowRank:
        return LowRank(self.loc, self.sd, np.empty((0, self.dim)), np.empty(0), np.ones(self.dim))

    def correlated(self) -> Gaussian:
        """The same Gaussian, in the richest family that its size allows."""
        return self.dense() if self.dim <= DENSE_LIMIT else self.low_rank()

    def cholesky(self, order: Any = slice(None)) -> np.ndarray:
        """Of the covariance, with its coordinates in this order."""
        lower = triangular(self.dense().root[order].T)
        return lower * np.sign(np.diag(lower))

    def as_argument(self) -> _Compiled:
        return _Compiled(self.correlated().of_fixed_shape(), np.float64(self.log_det))

    def of_fixed_shape(self) -> Gaussian:
        return self

    def toward(self, other: Gaussian, shares: np.ndarray) -> list[Gaussian]:
        """Gaussians along the way to `other`, with scales that change geometrically."""
        start, ratios = self._turned_to(other)
        return [start.scaled(ratios**t).at(self.loc + t * (other.loc - self.loc)) for t in shares]

    def _turned_to(self, other: Gaussian) -> tuple[Gaussian, np.ndarray]:
        return self, other.bulk_sd / self.bulk_sd

    def log_stretches(self, other: Any) -> np.ndarray:
        """Logs of the factors that turn this Gaussian into `other`, a rescaling of it."""
        return np.log(other.sd / self.sd)


@dataclass(frozen=True, eq=False)
class Diagonal(Gaussian):
    root: np.ndarray

    def stretch(self, white: np.ndarray) -> np.ndarray:
        return white * self.root

    def scaled(self, factors: Any) -> Self:
        return replace(self, root=self.root * factors)

    @property
    def transposed(self) -> Self:
        return self

    @cached_property
    def inverse(self) -> Self:
        return replace(self, root=1 / self.root)

    @property
    def sd(self) -> np.ndarray:
        return self.root

    conditional_sd = sd

    @cached_property
    def log_det(self) -> float:
        return float(np.log(self.root).sum())


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dense(Gaussian):
    root: np.ndarray

    def stretch(self, white: np.ndarray) -> np.ndarray:
        return white @ self.root.T

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        return gradient @ self.root

    def scaled(self, factors: Any) -> Self:
        return replace(self, root=self.root * factors)

    @cached_property
    def transposed(self) -> Self:
        return replace(self, root=self.root.T)

    @cached_property
    def inverse(self) -> Self:
        return replace(self, root=np.linalg.inv(self.root / self.sd[:, None]) / self.sd)

    @cached_property
    def sd(self) -> np.ndarray:
        return np.linalg.norm(self.root, axis=1)

    @cached_property
    def log_det(self) -> float:
        return float(np.linalg.slogdet(self.root)[1])

    def dense(self) -> Self:
        return self

    def correlated(self) -> Self:
        return self

    def _marginal(self, coordinates: np.ndarray) -> Gaussian:
        return Dense(self.loc[coordinates], triangular(self.root[coordinates].T))

    def _turned_to(self, other: Gaussian) -> tuple[Gaussian, np.ndarray]:
        axes, ratios, _ = np.linalg.svd(self.inverse.root @ other.dense().root)
        return Dense(self.loc, self.root @ axes), ratios

    def log_stretches(self, other: Self) -> np.ndarray:
        return np.log(np.linalg.svd(self.inverse.root @ other.root, compute_uv=False))


@dataclass(frozen=True, eq=False)
class LowRank(Gaussian):
    """The root is diag(left) S diag(right), never built: S stretches each axis by its factor."""

    left: np.ndarray
    axes: np.ndarray  # orthonormal rows
    factors: np.ndarray
    right: np.ndarray

    def stretch(self, white: np.ndarray) -> np.ndarray:
        rows = self._along_axes(white * self.right)
        rows *= self.left
        return rows

    def _along_axes(self, rows: Any) -> Any:
        if len(self.axes):
            rows += rows @ self.axes.T * (self.factors - 1) @ self.axes
        return rows

    def scaled(self, factors: Any) -> Self:
        return replace(self, right=self.right * factors)

    @cached_property
    def transposed(self) -> Self:
        return replace(self, left=self.right, right=self.left)

    @cached_property
    def inverse(self) -> Self:
        return replace(self, left=1 / self.right, factors=1 / self.factors, right=1 / self.left)

    @cached_property
    def sd(self) -> np.ndarray:
        gains, weighted = self.axes.T * (self.factors - 1), self.axes * self.right**2
        excess = np.sum(gains * (2 * weighted.T + gains @ (weighted @ self.axes.T)), axis=1)
        return self.left * np.sqrt(np.maximum(self.right**2 + excess, 1e-16 * self.right**2))

    @cached_property
    def log_det(self) -> float:
        return sum(float(np.log(part).sum()) for part in (self.left, self.factors, self.right))

    @property
    def bulk_sd(self) -> np.ndarray:
        return self.left * self.right

    @property
    def notable_axes(self) -> np.ndarray:
        return self.axes / self.left

    @property
    def stretches(self) -> np.ndarray:
        """Along the axes."""
        return self.factors

    def low_rank(self) -> Self:
        return self

    def of_fixed_shape(self) -> Gaussian:
        spare = (0, MAX_RANK - len(self.axes))
        axes, factors = np.pad(self.axes, (spare, (0, 0))), np.pad(self.factors, spare)
        return _Padded(self.loc, self.left, axes, factors, self.right, np.int32(len(self.axes)))

    def log_stretches(self, other: Self) -> np.ndarray:
        return np.log(np.append(other.right / self.right, other.factors / self.factors))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Padded(LowRank):
    """In arrays of one size, so that one kernel serves every rank and pays only for its own."""

    rank: Any

    def _along_axes(self, rows: Any) -> Any:
        def along(index: jax.Array, row: jax.Array) -> jax.Array:
            axis = self.axes[index]
            return row + (self.factors[index] - 1) * (axis @ row) * axis

        return jax.lax.fori_loop(0, self.rank, along, rows)


class _Compiled(NamedTuple):
    gaussian: Gaussian
    log_det: Any

    def image(self, white: Any) -> Image:
        return Image(self.gaussian.colour(white), self.log_det, self.gaussian.pull)


def triangular(rows: np.ndarray) -> np.ndarray:
    """A lower root of `rows.T @ rows`, by QR, which does not square the conditioning."""
    return np.transpose(np.linalg.qr(rows, mode="r"))


def independent(loc: np.ndarray, sd: Any = 1.0) -> Gaussian:
    return Diagonal(loc, sd * np.ones(loc.size))


def from_root(loc: np.ndarray, root: np.ndarray) -> Gaussian:
    """With the covariance `root @ root.T`."""
    return Dense(loc, root)


def from_factors(loc: np.ndarray, scale: np.ndarray, factor: np.ndarray) -> Gaussian:
    """With the covariance diag(scale) (I + factor factor') diag(scale), as NumPyro has it."""
    vectors, values, _ = np.linalg.svd(factor, full_matrices=False)
    return LowRank(loc, scale, vectors.T, np.sqrt(1 + values**2), np.ones(loc.size)).correlated()
