"""Gaussians with covariance diag(scale) (I + factor factor') diag(scale), as NumPyro has them."""

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, eigsh

from .climb import climb
from .gaussian import DENSE_LIMIT, Gaussian
from .low_rank_root import LowRankRoot


def low_rank(loc: np.ndarray, scale: np.ndarray, factor: np.ndarray) -> Gaussian:
    vectors, values, _ = np.linalg.svd(factor, full_matrices=False)
    root = LowRankRoot(scale, vectors.T, np.sqrt(1 + values**2), np.ones(loc.size))
    return Gaussian(loc, root).dense() if loc.size <= DENSE_LIMIT else Gaussian(loc, root)


def _widest(target: Gaussian, scale: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest eigenvalues of the covariance in units of `scale`, and their vectors."""
    dim = target.dim
    if target.is_dense:
        root = target.root / scale[:, None]
        return linalg.eigh(root @ root.T, subset_by_index=(dim - count, dim - 1))
    covariance = LinearOperator(
        (dim, dim), lambda v: target.stretch(target.pull(v / scale)) / scale, dtype=float
    )
    return eigsh(covariance, count, which="LA", v0=np.cos(np.arange(dim)), tol=1e-3)


def low_rank_factors(
    target: Gaussian, rank: int, *, forward: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The scale and factor closest to `target`, in reverse or forward KL.

    The two problems are one, on the precision or on the covariance: given the scale, the factor
    takes the extreme eigenvalues, and the scale brings the others as near to one as it can.
    """
    target, factor = target.correlated(), np.zeros((target.dim, rank))
    root, count = target.root, min(rank, target.dim)
    if isinstance(root, LowRankRoot) and _is_in_family(root, rank):
        factor[:, : len(root.axes)] = root.axes.T * np.sqrt(root.factors**2 - 1)
        return root.left, factor
    unit, power = (target.sd, 1) if forward else (target.conditional_sd, -1)

    def scale_at(log_gain: np.ndarray) -> np.ndarray:
        return unit * np.exp(-power * log_gain.clip(-12, 12))

    def negative_kl(log_gain: np.ndarray) -> tuple[float, np.ndarray]:
        values, vectors = _widest(target, scale_at(log_gain), count)
        taken, diagonal = values.clip(1) ** power, np.exp(2 * log_gain)
        cost = (diagonal.sum() + np.sum(1 + np.log(taken) - taken)) / 2
        return log_gain.sum() - cost, 1 - diagonal - vectors**2 @ (1 - taken)

    scale = scale_at(climb(negative_kl, np.zeros(target.dim), max_evaluations=100, flat=1e-4).point)
    values, vectors = _widest(target, scale, count)
    factor[:, :count] = (vectors * np.sqrt(values.clip(1) - 1))[:, ::-1]
    return scale, factor


def _is_in_family(root: LowRankRoot, rank: int) -> bool:
    return bool(len(root.axes) <= rank and np.all(root.factors >= 1) and np.all(root.right == 1))


def nearest_low_rank(target: Gaussian, rank: int, *, forward: bool = False) -> Gaussian:
    return low_rank(target.loc, *low_rank_factors(target, rank, forward=forward))
