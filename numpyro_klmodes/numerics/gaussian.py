"""A Gaussian as a change of coordinates, and estimates of one from draws."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special
from scipy.stats import qmc

from .low_rank_root import LowRankRoot

DENSE_LIMIT = 500  # above this dimension nothing builds a square matrix


@dataclass(frozen=True, eq=False)
class Gaussian:
    """`root` is a vector of sds, or a matrix or `LowRankRoot` with `root @ root.T` the covariance.

    In each case `root * factors` scales the whitened coordinates.
    """

    loc: np.ndarray
    root: Any

    @property
    def dim(self) -> int:
        return self.loc.size

    @property
    def is_diagonal(self) -> bool:
        return self.root.ndim == 1

    @property
    def is_low_rank(self) -> bool:
        return isinstance(self.root, LowRankRoot)

    @property
    def is_dense(self) -> bool:
        return not (self.is_diagonal or self.is_low_rank)

    @cached_property
    def sd(self) -> np.ndarray:
        if self.is_dense:
            return np.linalg.norm(self.root, axis=1)
        return self.root if self.is_diagonal else self.root.row_norms()

    @property
    def bulk_sd(self) -> np.ndarray:
        """The sds without the low-rank part."""
        return self.root.left * self.root.right if self.is_low_rank else self.sd

    @cached_property
    def inverse_root(self) -> Any:
        if self.is_dense:
            return np.linalg.inv(self.root / self.sd[:, None]) / self.sd
        return 1 / self.root if self.is_diagonal else self.root.inverse()

    @property
    def conditional_sd(self) -> np.ndarray:
        if self.is_diagonal:
            return self.root
        return 1 / Gaussian(self.loc, self.inverse_root.T).sd

    @cached_property
    def log_det(self) -> float:
        """Log determinant of `root`."""
        if self.is_dense:
            return float(np.linalg.slogdet(self.root)[1])
        return float(np.log(self.root).sum()) if self.is_diagonal else self.root.log_det()

    @property
    def entropy(self) -> float:
        return self.log_det + 0.5 * self.dim * np.log(2 * np.pi * np.e)

    def dense(self) -> "Gaussian":
        return self if self.is_dense else Gaussian(self.loc, self.pull(np.eye(self.dim)))

    def correlated(self) -> "Gaussian":
        """The same Gaussian, in the richest form that its size allows."""
        if self.dim <= DENSE_LIMIT:
            return self.dense()
        return Gaussian(self.loc, LowRankRoot.diagonal(self.root)) if self.is_diagonal else self

    def stretch(self, white: np.ndarray) -> np.ndarray:
        return white * self.root if self.is_diagonal else white @ self.root.T

    def colour(self, white: np.ndarray) -> np.ndarray:
        return self.loc + self.stretch(white)

    def whiten(self, z: np.ndarray) -> np.ndarray:
        centred = z - self.loc
        return centred * self.inverse_root if self.is_diagonal else centred @ self.inverse_root.T

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in whitened coordinates."""
        return gradient * self.root if self.is_diagonal else gradient @ self.root

    def log_stretches(self, other: "Gaussian") -> np.ndarray:
        """Logs of the factors that turn this Gaussian into `other`, a rescaling of it."""
        ours, theirs = self.root, other.root
        if self.is_dense:
            return np.log(np.linalg.svd(self.inverse_root @ theirs, compute_uv=False))
        if self.is_low_rank:
            ours, theirs = (np.append(root.right, root.factors) for root in (ours, theirs))
        return np.log(theirs / ours)

    def distance2(self, z: np.ndarray) -> np.ndarray:
        white = self.whiten(z)
        return np.einsum("...i,...i->...", white, white)

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return 0.5 * (self.dim - self.distance2(z)) - self.entropy

    def score(self, z: np.ndarray) -> np.ndarray:
        """The gradient of the log density."""
        return -Gaussian(self.loc, self.inverse_root).pull(self.whiten(z))

    def marginal(self, coordinates: np.ndarray) -> "Gaussian":
        """Of some coordinates; without their correlations, unless it is dense."""
        if len(coordinates) == self.dim:
            return self
        if not self.is_dense:
            return Gaussian(self.loc[coordinates], self.sd[coordinates])
        return Gaussian(
            self.loc[coordinates], np.transpose(np.linalg.qr(self.root[coordinates].T, mode="r"))
        )

    def toward(self, other: "Gaussian", shares: np.ndarray) -> list["Gaussian"]:
        """Gaussians along the way to `other`, with scales that change geometrically."""
        if self.is_dense:
            axes, ratios, _ = np.linalg.svd(self.inverse_root @ other.root)
            root = self.root @ axes
        else:
            root, ratios = self.root, other.bulk_sd / self.bulk_sd
        return [Gaussian(self.loc + t * (other.loc - self.loc), root * ratios**t) for t in shares]

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.colour(rng.standard_normal((count, self.dim)))


def matched_noise(
    rng: np.random.Generator, count: int, dim: int, exact: np.ndarray | None = None
) -> np.ndarray:
    """Antithetic normal draws with exact first and second moments.

    Averages over them are exact for a Gaussian target. With fewer than `2 * dim` draws only the
    variances are matched, and the correlations among the coordinates `exact`.
    """
    pairs = count // 2
    if dim <= 16:
        sobol = qmc.Sobol(dim, rng=rng).random_base2(int(np.ceil(np.log2(pairs))))[:pairs]
        half = special.ndtri(0.5 + (sobol - 0.5) * (1 - 1e-9))
    else:
        half = rng.standard_normal((pairs, dim))
    half /= np.sqrt(np.mean(half**2, axis=0))
    exact = np.arange(dim) if exact is None else exact
    if 0 < len(exact) <= min(pairs, DENSE_LIMIT):
        left, _, right = np.linalg.svd(half[:, exact], full_matrices=False)
        half[:, exact] = np.sqrt(pairs) * left @ right
    return np.concatenate([half, -half])


def tame_outliers(white: np.ndarray) -> np.ndarray:
    """Pull far draws in along their rays, so that a heavy tail cannot set a covariance."""
    radius = np.linalg.norm(white, axis=1, keepdims=True)
    limit = 1.5 * np.quantile(radius, 0.95)
    return white * np.minimum(1, limit / np.maximum(radius, 1e-300))


def refit(frame: Gaussian, z: np.ndarray, ess: float) -> Gaussian:
    """The Gaussian of draws `z`, shrunk towards `frame` by as much as they are noisy."""
    white = frame.whiten(z)
    centre = np.median(white, axis=0)
    white = tame_outliers(white - centre)
    centre, white = centre + white.mean(axis=0), white - white.mean(axis=0)
    loc, root = frame.colour(_shrunk(centre, np.mean(white**2) / ess)), frame.root
    if frame.is_low_rank and len(root.axes):
        along = white @ root.axes.T
        growth = np.exp(_shrunk(np.log(np.maximum(along.std(axis=0), 1e-3)), 0.5 / ess))
        white += along * (1 / growth - 1) @ root.axes
        root = replace(root, factors=root.factors * growth)
    sd = np.maximum(white.std(axis=0), 1e-3)
    scale = np.exp(_shrunk(np.log(sd), 0.5 / ess))
    if not frame.is_dense:
        return Gaussian(loc, root * scale)
    correlation = (white / sd).T @ (white / sd) / len(z)
    np.fill_diagonal(correlation, 0)
    values, vectors = np.linalg.eigh(np.eye(frame.dim) + _shrunk(correlation, 1 / ess))
    return Gaussian(loc, root * scale @ (vectors * np.sqrt(values.clip(1e-6))) @ vectors.T)


def _shrunk(estimates: np.ndarray, noise_variance: float) -> np.ndarray:
    """James-Stein shrinkage towards zero."""
    return estimates * max(0.0, 1 - noise_variance / max(np.mean(estimates**2), 1e-300))
