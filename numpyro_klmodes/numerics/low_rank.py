"""Gaussians with covariance diag(scale) (I + factor factor') diag(scale), as NumPyro has them."""

import numpy as np

from .climb import climb
from .gaussian import Gaussian


def low_rank(loc: np.ndarray, scale: np.ndarray, factor: np.ndarray) -> Gaussian:
    vectors, values, _ = np.linalg.svd(factor, full_matrices=False)
    inner = np.eye(loc.size) + (vectors * (np.sqrt(1 + values**2) - 1)) @ vectors.T
    return Gaussian(loc, scale[:, None] * inner)


def low_rank_factors(
    target: Gaussian, rank: int, *, forward: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The scale and factor closest to a dense `target`, in reverse or forward KL.

    The two problems are one, on the precision or on the covariance: given the scale, the factor
    takes the extreme eigenvalues, and the scale brings the others as near to one as it can.
    """
    root, power = (target.root, 1) if forward else (target.inverse_root.T, -1)
    unit = np.linalg.norm(root, axis=1)
    matrix = (root / unit[:, None]) @ (root / unit[:, None]).T

    def spectrum(log_gain: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scaled = matrix * np.exp(np.add.outer(log_gain, log_gain).clip(-200, 200))
        values, vectors = np.linalg.eigh(scaled)
        values, vectors = values[::-power].clip(1e-14), vectors[:, ::-power]
        return values, vectors, (np.arange(len(values)) < rank) & (values**power > 1)

    def negative_kl(log_gain: np.ndarray) -> tuple[float, np.ndarray]:
        values, vectors, taken = spectrum(log_gain)
        cost = np.where(taken, 1 + np.log(values), values).sum() / 2
        return log_gain.sum() - cost, vectors**2 @ np.where(taken, 0, 1 - values)

    log_gain = climb(negative_kl, np.zeros(target.dim), max_evaluations=100, flat=1e-4).point
    values, vectors, taken = spectrum(log_gain)
    factor = np.zeros((target.dim, rank))
    factor[:, : taken.sum()] = vectors[:, taken] * np.sqrt(values[taken] ** power - 1)
    return (unit / np.exp(log_gain)) ** power, factor
