"""The nearest Gaussian in NumPyro's low-rank family, which can only widen a diagonal one."""

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, eigsh

from ..effort import DENSE_LIMIT
from .climb import climb
from .storage import Dense, Gaussian, LowRank, from_factors


def rank_needed(gaussian: Gaussian) -> int | None:
    """The rank that holds all that is known of its correlations; None if a full covariance does."""
    if gaussian.dim <= DENSE_LIMIT:
        return None
    return max(int(np.count_nonzero(gaussian.low_rank().factors > 1)), 1)


def _widest(target: Gaussian, scale: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest eigenvalues of the covariance in units of `scale`, and their vectors."""
    dim = target.dim
    if isinstance(target, Dense):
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
    count = min(rank, target.dim)
    if isinstance(target, LowRank) and _is_in_family(target, rank):
        factor[:, : len(target.axes)] = target.axes.T * np.sqrt(target.factors**2 - 1)
        return target.left, factor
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


def _is_in_family(root: LowRank, rank: int) -> bool:
    return bool(len(root.axes) <= rank and np.all(root.factors >= 1) and np.all(root.right == 1))


def nearest_low_rank(target: Gaussian, rank: int, *, forward: bool = False) -> Gaussian:
    return from_factors(target.loc, *low_rank_factors(target, rank, forward=forward))
