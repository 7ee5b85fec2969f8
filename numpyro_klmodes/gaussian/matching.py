"""Gaussians from draws and their gradients, which together have far less noise than draws alone."""

import numpy as np
from scipy import linalg

from ..effort import DENSE_LIMIT
from .moments import tamed
from .storage import Dense, Diagonal, Gaussian, triangular

_RIDGE = 1e-9  # which leaves unseen directions as they are
_LEAST_CHANGE, _OF_THE_LARGEST = 0.1, 0.1  # of a log sd, for a direction to count as changed


def matched(z: np.ndarray, gradients: np.ndarray, leading: np.ndarray) -> Gaussian:
    """The `leading` coordinates get their moments; the rest, the least Fisher divergence.

    Its root is symmetric within each group, so that a white coordinate is close to its own.
    Above the dense limit it has no correlations.
    """
    loc, dim = z.mean(axis=0), z.shape[1]
    rest, centred = np.setdiff1d(np.arange(dim), leading), z - loc
    if dim > DENSE_LIMIT:
        sd = centred.std(axis=0)
        sd[rest] = np.sqrt(sd / _calm(gradients).std(axis=0).clip(1e-300))[rest]
        return Diagonal(loc, sd.clip(1e-150))
    root = np.zeros((dim, dim))
    if len(leading):
        own = tamed(centred[:, leading])
        unit = own.std(axis=0).clip(1e-150)
        correlation = np.atleast_2d(np.cov(own / unit, rowvar=False))
        root[np.ix_(leading, leading)] = block = unit[:, None] * _power(correlation, 0.5)
        slopes = np.linalg.lstsq(centred[:, leading] / unit, centred[:, rest])[0] / unit[:, None]
        root[np.ix_(rest, leading)] = slopes.T @ block
        centred[:, rest] -= centred[:, leading] @ slopes
    root[np.ix_(rest, rest)] = own = _balanced_root(centred[:, rest], gradients[:, rest])
    loc[rest] += own @ (
        gradients[:, rest].mean(axis=0) @ own
    )  # which is zero but for the draws' luck
    return Dense(loc, root)


def _calm(rows: np.ndarray) -> np.ndarray:
    """Centred, with the few wild rows that a neck gives pulled in."""
    rows = tamed(rows)
    return rows - rows.mean(axis=0)


def _power(matrix: np.ndarray, power: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(_RIDGE**2) ** power @ vectors.T


def _balanced_root(z: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Of the geometric mean of the draws' covariance and the inverse of the gradients'."""
    unit = np.sqrt(z.std(axis=0).clip(1e-150) / gradients.std(axis=0).clip(1e-150))
    z, gradients = z / unit, (gradients - gradients.mean(axis=0)) * unit
    floor = np.sqrt(_RIDGE) * np.eye(len(unit))
    ours, theirs = (triangular(np.vstack([a / np.sqrt(len(a)), floor])) for a in (z, gradients))
    # In roots, since a tight direction would not survive being squared twice.
    left, values, _ = np.linalg.svd(ours.T @ theirs)
    root = unit[:, None] * (ours @ left / np.sqrt(values))
    sd = np.linalg.norm(root, axis=1)
    axes, lengths, _ = np.linalg.svd(root / sd[:, None])
    return sd[:, None] * (axes * lengths @ axes.T)


def differing_directions(
    a: Gaussian, b: Gaussian, among: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Those in which the coordinates `among` differ in spread, given the others.

    They are independent under both. Returns rows that read them off, and rows that move along them.
    """
    first, second = (triangular(each.dense().inverse.root[:, among]) for each in (a, b))
    axes, ratios, _ = np.linalg.svd(linalg.solve_triangular(second, first, lower=True))
    changes = np.abs(np.log(ratios))
    axes = axes[:, changes > max(_LEAST_CHANGE, _OF_THE_LARGEST * changes.max())]
    read, write = np.zeros((2, axes.shape[1], a.dim))
    read[:, among] = (second @ axes).T
    write[:, among] = linalg.solve_triangular(second, axes, lower=True, trans="T").T
    return read, write
