"""Thousands of climbs at once, by BFGS in a trust region, on one batched gradient."""

from collections.abc import Callable

import numpy as np

PADDING = -1  # fills up the row of a small block
_FLAT, _LEAST_REACH = 1e-3, 1e-4  # in scales: a slope and a step at which a climb ends


def climb_blocks(
    slopes: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    z: np.ndarray,
    blocks: np.ndarray,
    scales: np.ndarray,
    reach: np.ndarray | float,
    steps: int,
) -> np.ndarray:
    """From each row of `z`, in each (block, coordinate) row of `blocks`; the rest stays.

    The blocks must not interact. `reach` bounds the first step, in `scales`, and a scale of zero
    holds its coordinate.
    """
    z, is_real, size = z.copy(), blocks != PADDING, blocks.shape[1]
    unit, live = np.broadcast_to(scales, z.shape)[:, blocks] * is_real, np.arange(len(z))
    with np.errstate(all="ignore"):
        heights, gradients = slopes(z)
        slope = gradients[:, blocks] * unit
        reach = np.where(np.isfinite(slope).all(axis=2), reach, 0.0)
        inverse = np.tile(np.eye(size), (*reach.shape, 1, 1))
        slope = np.where(reach[..., None] > 0, slope, 0)
        for _ in range(steps):
            goes_on = (np.abs(slope).max(axis=2) > _FLAT) & (reach > _LEAST_REACH)
            if not (kept := goes_on.any(axis=1)).all():
                state = live, heights, slope, reach, inverse, unit, goes_on
                live, heights, slope, reach, inverse, unit, goes_on = (s[kept] for s in state)
            if not len(live):
                break
            step = np.nan_to_num(np.einsum("...ij,...j->...i", inverse, slope))
            length = np.linalg.norm(step, axis=2)
            step *= (np.fmin(reach / length, 1) * goes_on)[..., None]
            length, trial = np.fmin(length, reach), z[live]
            trial[:, blocks[is_real]] += (step * unit)[:, is_real]
            new_heights, gradients = slopes(trial)
            new_slope = np.where(is_real, gradients[:, blocks] * unit, 0)
            # A sum over blocks does not tell which of them rose, so there the slopes must.
            gain = np.sum((slope + new_slope) * step, axis=2)
            gain = (new_heights - heights)[:, None] + 0 * gain if len(blocks) == 1 else gain
            rose = (gain > 0) & np.isfinite(gain)
            inverse = _updated(inverse, step, slope - new_slope, rose)
            reach = np.where(rose, np.fmax(reach, 2 * length), length / 4)
            slope = np.where(rose[..., None], new_slope, slope)
            heights = np.where(rose[:, 0], new_heights, heights)
            z[np.ix_(live, blocks[is_real])] += (step * unit * rose[..., None])[:, is_real]
    return z


def _updated(
    inverse: np.ndarray, step: np.ndarray, change: np.ndarray, rose: np.ndarray
) -> np.ndarray:
    """Where the density curves upwards, the next step is only made longer."""
    curvature = np.sum(step * change, axis=2)
    is_concave = (curvature > 0) & (curvature < 1e100)
    weight = np.where(is_concave, 1 / curvature, 0)[..., None]
    change = np.where(is_concave[..., None], change, 0)
    image = np.einsum("...ij,...j->...i", inverse, change)
    half = weight * ((1 + weight * np.sum(change * image, 2, keepdims=True)) * step / 2 - image)
    outer = half[..., None] * step[..., None, :]
    inverse = inverse * np.where(rose & ~is_concave, 4, 1)[..., None, None]
    return inverse + outer + outer.swapaxes(2, 3)
