"""Pareto-smoothed importance sampling (Vehtari et al., 2024), from arviz-stats."""

import numpy as np
from arviz_stats.base import array_stats

_FLAT_SPREAD = 1e-4  # nats; below it the weights differ only by rounding
_MAX_RANGE = 300.0  # nats within the tail; over twice that, its weights underflow


def khat_limit(count: int) -> float:
    """The largest k̂ at which this many draws give a usable estimate."""
    return min(0.7, 1 - 1 / np.log10(max(count, 11)))


def smoothed_weights(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalised weights and k̂, which is −inf for an exact proposal."""
    finite = np.isfinite(log_weights)
    weights = np.zeros(len(log_weights))
    if finite.sum() < 50:
        return weights, np.inf
    kept = log_weights[finite] - log_weights[finite].max()
    if kept.clip(-_MAX_RANGE).std() < _FLAT_SPREAD:
        return finite / finite.sum(), -np.inf
    # Raising weights to a power multiplies the k̂ of a heavy tail by that power.
    tail_start = np.sort(kept)[-int(min(len(kept) / 5, 3 * len(kept) ** 0.5)) - 2]
    power = min(1.0, _MAX_RANGE / max(-tail_start, 1.0))
    try:
        with np.errstate(all="ignore"):
            smoothed, khat = array_stats.psislw(-power * kept, axis=-1)
    except ValueError:  # the largest weights are all equal, so they are bounded
        smoothed, khat = kept, -np.inf
    weights[finite] = np.exp(smoothed if power == 1 else kept)
    return weights / weights.sum(), float(khat) / power
