"""Where the log density is not finite: a bound of the model, or a failure of its arithmetic?

A bound stays where it is in any precision. An overflow or a cancellation comes sooner in float32.
"""

import numpy as np

from ..numerics.gaussian import Gaussian
from .target import Target

_BISECTIONS = 12
_PROBES = 512
_NOTABLE = 0.01  # of probes one sd from a draw; a Gaussian cut at 3.3 sds gives this share
_VANISHED = 50.0  # nats

BREAKDOWN = (
    "the log density is NaN or overflows right next to the draws, which cuts off an unknown part "
    "of the posterior; run in float64, with numpyro.enable_x64() at the start, add jitter to a "
    "covariance or steps to a solver, or, if that is a bound, give it to the prior as its support"
)


def _last_finite(target: Target, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """The step from each row `inside` towards its row `outside`, up to the wall."""
    low, high = np.zeros((len(outside), 1)), np.ones((len(outside), 1))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        finite = np.isfinite(target.log_density(inside + middle * (outside - inside)))[:, None]
        low, high = np.where(finite, middle, low), np.where(finite, high, middle)
    return low * (outside - inside)


def _moves_with_precision(target: Target, inside: np.ndarray, steps: np.ndarray) -> np.ndarray:
    inside = np.broadcast_to(inside, steps.shape)
    start, end = np.split(target.single_program(np.vstack([inside, inside + 0.98 * steps])), 2)
    return (end == -np.inf) | (np.isfinite(start) & ~np.isfinite(end))


def overflow_share(target: Target, anchor: np.ndarray, z: np.ndarray) -> float:
    """Of rows `z` that have no finite density, the share where the arithmetic is to blame."""
    z = z[: target.affordable(1e8, 8, 64)]
    failed = _moves_with_precision(target, anchor, _last_finite(target, anchor, z))
    if target.model.resists_batching:  # a callback or a solver has given up
        failed |= np.isnan(target.raw_log_density(z))
    return float(failed.mean())


def breaks_down(target: Target, z: np.ndarray, frame: Gaussian, rng: np.random.Generator) -> bool:
    """Whether the arithmetic fails beside a mode's draws, where the density has not vanished."""
    z = z[:: max(len(z) // target.affordable(3e8, 32, min(_PROBES, 2**21 // target.dim)), 1)]
    nearby = z + frame.stretch(rng.standard_normal(z.shape))
    log_p = target.raw_log_density(nearby)
    walled, least = ~np.isfinite(log_p), _NOTABLE * len(z)
    if walled.sum() <= least:
        return False
    z, is_nan = z[walled], np.isnan(log_p[walled])
    steps = _last_finite(target, z, nearby[walled])
    # Short of the wall, since a matrix that is about to fail already distorts the density.
    dense = target.log_density(z + 0.8 * steps) > target.log_density(z) - _VANISHED - target.dim
    if dense.sum() <= least or (dense & is_nan).sum() > least:
        return bool(dense.sum() > least)
    return bool(np.sum(dense & (is_nan | _moves_with_precision(target, z, steps))) > least)
