"""Where the log density is not finite: a bound of the model, or a failure of its arithmetic?

A bound stays where it is in any precision. An overflow or a cancellation comes sooner in float32.
"""

import numpy as np

from .. import effort
from ..gaussian import Gaussian
from .density import Density

_BISECTIONS = 12  # which place a wall far more finely than the margins below
_NOTABLE = 0.01  # of probes one sd from a draw; a Gaussian cut at 3.3 sds gives this share
_VANISHED, _OVERFLOWING = 50.0, 1e6  # nats below a draw
_FAR = 4.0, 64.0  # sds


def _last_finite(density: Density, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """The step from each row `inside` towards its row `outside`, up to the wall."""
    low, high = np.zeros((len(outside), 1)), np.ones((len(outside), 1))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        finite = np.isfinite(density.log_density(inside + middle * (outside - inside)))[:, None]
        low, high = np.where(finite, middle, low), np.where(finite, high, middle)
    return low * (outside - inside)


def _moves_with_precision(density: Density, inside: np.ndarray, steps: np.ndarray) -> np.ndarray:
    inside = np.broadcast_to(inside, steps.shape)
    start, end = np.split(density.single_program(np.vstack([inside, inside + 0.98 * steps])), 2)
    return (end == -np.inf) | (np.isfinite(start) & ~np.isfinite(end))


def overflow_share(density: Density, anchor: np.ndarray, z: np.ndarray) -> float:
    """Of rows `z` that have no finite density, the share where the arithmetic is to blame."""
    z = z[: effort.WALL_ORIGINS(density)]
    failed = _moves_with_precision(density, anchor, _last_finite(density, anchor, z))
    if density.model.resists_batching:  # a callback or a solver has given up
        failed |= np.isnan(density.raw_log_density(z))
    return float(failed.mean())


def breaks_down(density: Density, z: np.ndarray, frame: Gaussian) -> bool:
    """Whether a failure of the arithmetic shapes the mode that has the draws `z`."""
    z = z[:: max(len(z) // effort.WALL_PROBES(density), 1)]
    steps = frame.stretch(np.random.default_rng(0).standard_normal(z.shape))
    return _fails_beside(density, z, steps) or _is_lost_to_rounding(density, z[::4], steps[::4])


def _walls_met(
    density: Density, z: np.ndarray, steps: np.ndarray, depth: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The steps that meet a wall before the density has fallen by `depth`.

    Returns their origins, their part up to the wall, and whether NaN lies beyond it.
    """
    log_p = density.raw_log_density(z + steps)
    walled = ~np.isfinite(log_p)
    z, steps, is_nan = z[walled], steps[walled], np.isnan(log_p[walled])
    if not len(z):
        return z, steps, is_nan
    steps = _last_finite(density, z, z + steps)
    # Short of the wall, since a matrix that is about to fail already distorts the density.
    dense = density.log_density(z + 0.8 * steps) > density.log_density(z) - depth
    return z[dense], steps[dense], is_nan[dense]


def _fails_beside(density: Density, z: np.ndarray, steps: np.ndarray) -> bool:
    least = _NOTABLE * len(z)
    z, steps, failed = _walls_met(density, z, steps, _VANISHED + density.dim)
    if failed.sum() <= least < len(z):
        failed |= _moves_with_precision(density, z, steps)
    return bool(failed.sum() > least)


def _is_lost_to_rounding(density: Density, z: np.ndarray, steps: np.ndarray) -> bool:
    """Data rounded to float32 can make a matrix indefinite, which repels draws from many sds off.

    The signs are NaN somewhere around, and NaN at the draws themselves in float32.
    """
    model = density.model
    if model.cost.may_not_halt or not model.has_rounded_data:
        return False
    far = np.geomspace(*_FAR, len(z))[:, None] * steps
    if not _walls_met(density, z, far, _OVERFLOWING)[2].any():
        return False
    return bool(np.isnan(density.single_program(z)).mean() > 5 * _NOTABLE)
