"""Gaussians from draws, kept safe from heavy tails and from too few draws."""

from dataclasses import replace

import numpy as np

from ..effort import DENSE_LIMIT
from .storage import Dense, Diagonal, Gaussian, LowRank, triangular

_DRAWS_PER_DIMENSION = 10  # from which draws give a covariance that is good enough to whiten by
_FAR = 1.5  # times the radius that holds 95% of the draws


def tame_outliers(white: np.ndarray) -> np.ndarray:
    """Pull far draws in along their rays, so that a heavy tail cannot set a covariance."""
    radius = np.linalg.norm(white, axis=1, keepdims=True)
    limit = _FAR * np.quantile(radius, 0.95)
    return white * np.minimum(1, limit / np.maximum(radius, 1e-300))


def spread(z: np.ndarray) -> np.ndarray:
    """An sd from the central 90%."""
    low, high = np.quantile(z[:: max(len(z) // 1000, 1)], [0.05, 0.95], axis=0)
    return np.where(high > low, (high - low) / 3.29, 1.0)


def centre_of(z: np.ndarray) -> np.ndarray:
    return np.median(z[:: max(len(z) // 500, 1)], axis=0)


def tamed(z: np.ndarray) -> np.ndarray:
    """With far draws pulled in, so that heavy tails cannot set a mean or a covariance."""
    centre, unit = centre_of(z), spread(z)
    return centre + unit * tame_outliers((z - centre) / unit)


def shows_covariance(count: float, dim: int) -> bool:
    """Whether so many draws give the whole covariance unaided."""
    return dim <= min(count / _DRAWS_PER_DIMENSION, DENSE_LIMIT)


def moments_of(z: np.ndarray, *, correlated: bool = True) -> Gaussian:
    """Above the dense limit, draws alone give no correlations."""
    centred = z - z.mean(axis=0)
    if not correlated or z.shape[1] > DENSE_LIMIT:
        return Diagonal(z.mean(axis=0), centred.std(axis=0))
    return Dense(z.mean(axis=0), triangular(centred / np.sqrt(len(z))))


def correlated_moments(z: np.ndarray, frame: Gaussian | None) -> Gaussian | None:
    """With all correlations, or those along the axes of `frame`; None if that takes a frame."""
    return moments_of(z) if z.shape[1] <= DENSE_LIMIT else frame and refit(frame, z)


def refit(frame: Gaussian, z: np.ndarray, ess: float | None = None) -> Gaussian:
    """The Gaussian of draws `z`, shrunk towards `frame` by as much as they are noisy."""
    ess = ess or len(z) / 3  # as tuned chains give
    white = frame.whiten(z)
    centre = np.median(white, axis=0)
    white = tame_outliers(white - centre)
    centre, white = centre + white.mean(axis=0), white - white.mean(axis=0)
    frame = frame.at(frame.colour(_shrunk(centre, np.mean(white**2) / ess)))
    if isinstance(frame, LowRank) and len(frame.axes):
        along = white @ frame.axes.T
        growth = np.exp(_shrunk(np.log(np.maximum(along.std(axis=0), 1e-3)), 0.5 / ess))
        white += along * (1 / growth - 1) @ frame.axes
        frame = replace(frame, factors=frame.factors * growth)
    sd = np.maximum(white.std(axis=0), 1e-3)
    frame = frame.scaled(np.exp(_shrunk(np.log(sd), 0.5 / ess)))
    if not isinstance(frame, Dense):
        return frame
    correlation = (white / sd).T @ (white / sd) / len(z)
    np.fill_diagonal(correlation, 0)
    values, vectors = np.linalg.eigh(np.eye(frame.dim) + _shrunk(correlation, 1 / ess))
    return Dense(frame.loc, frame.root @ (vectors * np.sqrt(values.clip(1e-6))) @ vectors.T)


def _shrunk(estimates: np.ndarray, noise_variance: float) -> np.ndarray:
    """James-Stein shrinkage towards zero."""
    return estimates * max(0.0, 1 - noise_variance / max(np.mean(estimates**2), 1e-300))


def whitener(z: np.ndarray) -> np.ndarray:
    """The symmetric matrix that whitens the draws, and so turns nothing."""
    _, sds, axes = np.linalg.svd((z - z.mean(axis=0)) / np.sqrt(len(z)), full_matrices=False)
    return axes.T / sds.clip(1e-14 * sds[0] + 1e-300) @ axes


def match_moments(
    z: np.ndarray, ours: np.ndarray, theirs: np.ndarray, frame: Gaussian
) -> np.ndarray:
    """`z` under the map that gives the draws `ours` the moments of `theirs`, if those suffice."""
    count, is_dense = min(len(ours), len(theirs)), isinstance(frame, Dense)
    if not (shows_covariance(count - 11, frame.dim) if is_dense else count > 50):
        return z
    if not is_dense:
        source, goal = (moments_of(frame.whiten(each)) for each in (ours, theirs))
        return frame.colour(goal.colour(source.whiten(frame.whiten(z))))
    frame = moments_of(theirs)
    white = frame.whiten(ours)
    return frame.colour((frame.whiten(z) - white.mean(axis=0)) @ whitener(white))
