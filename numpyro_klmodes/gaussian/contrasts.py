"""The directions in which two clouds of draws differ most, in any number of dimensions."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, eigsh

from ..effort import DENSE_LIMIT
from .moments import centre_of, shows_covariance, spread, tame_outliers


def normalised(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)


def principal_axes(rows: np.ndarray, count: int) -> np.ndarray:
    """The unit directions along which the rows are largest, from the smaller Gram matrix."""
    if rows.shape[1] <= len(rows):
        return np.linalg.eigh(rows.T @ rows)[1].T[::-1][:count]
    return normalised(np.linalg.eigh(rows @ rows.T)[1].T[::-1][:count] @ rows)


def extreme_directions(
    ours: np.ndarray, theirs: np.ndarray, suspects: Callable[[], np.ndarray]
) -> np.ndarray:
    """Rows of weights along which `ours` is narrowest and widest, relative to `theirs`.

    Both are standardised. Where there are too many directions to search, so is the span of the
    rows that `suspects` gives.
    """
    q, p = (tame_outliers(z - centre_of(z)) for z in (ours, theirs))
    q, p = (q - q.mean(axis=0)) / np.sqrt(len(q)), (p - p.mean(axis=0)) / np.sqrt(len(p))
    count, dim = q.shape
    if dim <= DENSE_LIMIT:
        return _extreme_ratios(q, p)
    # Without a matrix, draws show large differences in variance but not large ratios.
    operator, start = partial(LinearOperator, (dim, dim), dtype=float), np.ones(dim)
    excess = operator(lambda v: q.T @ (q @ v) - p.T @ (p @ v))
    found = [eigsh(excess, 2, which="BE", v0=start, tol=0.05)[1].T]
    if count > dim:
        lifted = operator(lambda v: q.T @ (q @ v) + v)  # the tolerance is relative
        found.append(eigsh(lifted, 1, which="SA", v0=start, tol=0.01)[1].T)
    if len(basis := linalg.orth(normalised(suspects()).T).T):
        found.append(_extreme_ratios(q @ basis.T, p @ basis.T) @ basis)
    return np.concatenate(found)


def _extreme_ratios(q: np.ndarray, p: np.ndarray) -> np.ndarray:
    ours = q.T @ q
    both = ours + p.T @ p
    return linalg.eigh(ours, both + 1e-13 * np.trace(both) * np.eye(len(both)))[1][:, [0, -1]].T


def discriminant(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Fisher's direction from cloud `a` to cloud `b`."""
    pooled = np.concatenate([a - a.mean(axis=0), b - b.mean(axis=0)])
    unit = spread(pooled)
    gap = (b.mean(axis=0) - a.mean(axis=0)) / unit
    if len(pooled) < 5 * len(gap) or len(gap) > DENSE_LIMIT:
        return gap / unit
    covariance = (pooled / unit).T @ (pooled / unit) / len(pooled)
    return np.linalg.solve(covariance + 1e-10 * np.eye(len(gap)), gap) / unit


def mean_field_theory(z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Per coordinate: conditional over marginal sd, the most correlated other one, and how much."""
    count, dim = z.shape
    if not shows_covariance(count - 10, dim) or not np.all(z.std(axis=0) > 0):
        return None
    correlation = np.atleast_2d(np.corrcoef(z, rowvar=False))
    precision = np.linalg.inv(correlation + 1e-13 * np.eye(dim))
    ratio = np.sqrt((count - 1) / (count - dim) / np.diag(precision)).clip(max=1)
    np.fill_diagonal(correlation, 0)
    partner = np.abs(correlation).argmax(axis=1)
    return ratio, partner, correlation[np.arange(dim), partner]
