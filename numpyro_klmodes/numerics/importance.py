"""Pareto-smoothed importance sampling (Vehtari et al., 2024), from arviz-stats."""

import numpy as np
from arviz_stats.base import array_stats

_FLAT_SPREAD = 1e-4  # nats; below it the weights differ only by rounding


def smoothed_weights(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalised weights and k̂, which is −inf for an exact proposal."""
    finite = np.isfinite(log_weights)
    weights = np.zeros(len(log_weights))
    if finite.sum() < 50:
        return weights, np.inf
    if log_weights[finite].std() < _FLAT_SPREAD:
        return finite / finite.sum(), -np.inf
    try:
        with np.errstate(all="ignore"):
            smoothed, khat = array_stats.psislw(-log_weights[finite], axis=-1)
    except ValueError:  # the largest weights are all equal, so they are bounded
        smoothed, khat = log_weights[finite] - log_weights[finite].max(), -np.inf
    weights[finite] = np.exp(smoothed)
    return weights / weights.sum(), float(khat)
