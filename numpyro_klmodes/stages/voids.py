"""Guide mass where the posterior is empty, which inside a ring or shell no marginal shows."""

import numpy as np

from ..numerics.gaussian import Gaussian
from ..numerics.mixture import moments_of
from ..posterior.pooled import Posterior

_DRAWS = 2000
_DEPTH = 2.0  # nats below the density that 99.5% of the posterior exceeds


def mass_in_voids(z: np.ndarray, labels: np.ndarray, posterior: Posterior) -> tuple[float, float]:
    """The share of draws `z` in voids, with its error.

    The other checks allow small errors in mean and covariance, which in many dimensions lower the
    density a lot. So if the share is notable, it is measured again with those errors taken out.
    """
    target = posterior.target
    count = target.affordable(5e8, 200, _DRAWS)
    reference = posterior.z[:: max(len(posterior.z) // count, 1)]
    floor = np.quantile(target.log_density(reference), 0.005) - _DEPTH
    share = np.mean(target.log_density(z[:count]) < floor)
    if share > 0.02:
        matched = z[:count].copy()
        for mode in np.unique(labels[:count]):
            ours, theirs = z[labels == mode], posterior.z[posterior.labels == mode]
            frame = posterior.frame(mode)
            if min(len(ours), len(theirs)) > (10 * target.dim + 10 if frame.is_dense else 50):
                members = labels[:count] == mode
                matched[members] = _moment_matched(matched[members], ours, theirs, frame)
        share = min(share, np.mean(target.log_density(matched) < floor))
    return float(share), float(np.sqrt(share * (1 - share) / min(count, len(z))))


def _moment_matched(
    z: np.ndarray, ours: np.ndarray, theirs: np.ndarray, frame: Gaussian
) -> np.ndarray:
    if not frame.is_dense:
        source, goal = (moments_of(frame.whiten(each)) for each in (ours, theirs))
        return frame.colour(goal.colour(source.whiten(frame.whiten(z))))
    frame = moments_of(theirs)
    white = frame.whiten(ours)
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(white, rowvar=False)))
    unstretch = vectors / np.sqrt(values.clip(1e-12)) @ vectors.T
    return frame.colour((frame.whiten(z) - white.mean(axis=0)) @ unstretch)


def can_measure_voids(posterior: Posterior) -> bool:
    return posterior.solved is None and not posterior.target.model.inert.any()
