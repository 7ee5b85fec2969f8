"""Closed-form algebra on a weighted sum of Gaussian densities."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ._base import Pieces

_MAX_CLIMB_STEPS = 5000
_STEP_TOLERANCE = 1e-9  # in sds, as is the next
_SAME_PEAK = 0.05  # generous, because the climb is slow where two peaks are about to merge


class Components(NamedTuple):
    """Weighted Gaussians, with shapes ``(k,)``, ``(k, dim)`` and ``(k, dim, dim)``."""

    log_weights: np.ndarray
    means: np.ndarray
    covs: np.ndarray

    def times_prior(self, scale: float) -> Components:
        """Multiply by the density of N(0, scale²·I), leaving the result unnormalised."""
        dim = self.means.shape[-1]
        marginal = self.covs + scale**2 * np.eye(dim)
        shrink = scale**2 * np.linalg.inv(marginal)
        means = np.einsum("kij,kj->ki", shrink, self.means)
        squared = np.sum(means * self.means, axis=-1) / scale**2
        log_overlap = -(squared + np.linalg.slogdet(2 * np.pi * marginal).logabsdet) / 2
        return Components(self.log_weights + log_overlap, means, shrink @ self.covs)

    def modes(self) -> Pieces:
        """Pool the components whose means climb to the same peak, as the site ``x``."""
        precisions = np.linalg.inv(self.covs)
        peaks = np.array([self._climb(start, precisions) for start in self.means])
        gaps = peaks[:, None] - peaks
        squared = np.einsum("lki,kij,lkj->lk", gaps, precisions, gaps)
        labels = np.argmax(squared < _SAME_PEAK**2, axis=1)
        variances = np.diagonal(self.covs, axis1=1, axis2=2)
        pieces = Pieces(self.log_weights, {"x": self.means}, {"x": variances})
        return Pieces.concatenate([pieces.take(labels == k).pooled() for k in np.unique(labels)])

    def _climb(self, point: np.ndarray, precisions: np.ndarray) -> np.ndarray:
        """Go uphill by EM on the position, which never lowers the density."""
        log_heights = self.log_weights + np.linalg.slogdet(precisions).logabsdet / 2
        for _ in range(_MAX_CLIMB_STEPS):
            gaps = self.means - point
            pulls = np.einsum("kij,kj->ki", precisions, gaps)
            shares = softmax(log_heights - np.sum(gaps * pulls, axis=-1) / 2)
            gradient = shares @ pulls
            step = np.linalg.solve(np.tensordot(shares, precisions, 1), gradient)
            point = point + step
            if step @ gradient < _STEP_TOLERANCE**2:
                break
        return point
