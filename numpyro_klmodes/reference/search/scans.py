"""One coordinate across its prior, on a grid that is refined until it shows every ripple."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ... import effort
from ...effort import SCAN_PILOT
from ...gaussian.swarm import climb_blocks
from ...model.density import Density

_SPLIT = 4  # parts of an interval that is too wide
_WINDOW = 7  # intervals; if all rise or all fall, there are no ripples
_RUGGED = 8  # peaks
_PARTNERS = 16  # other coordinates that adjust to a peak
_HELD_STEPS, _STEPS = 15, 10  # of a climb: with the coordinate held, and then free
_CHUNK = 2**20  # elements


class Scan(NamedTuple):
    summits: np.ndarray  # of its peaks
    scales: np.ndarray  # that suit each
    points: int
    is_rugged: bool
    unresolved: float  # the share of the prior where the grid is still too coarse


def scan(
    density: Density,
    z: np.ndarray,
    scales: np.ndarray,
    index: int,
    prior: np.ndarray,
    partners: np.ndarray,
) -> Scan:
    """`prior` holds sorted draws of the coordinate; `partners` are those that it interacts with."""
    block = np.r_[index, partners[:_PARTNERS]]

    def at(x: np.ndarray) -> np.ndarray:
        """Rows of the place, the log density and the block's gradient."""
        parts = np.array_split(x, -(-len(x) * len(z) // _CHUNK))
        found = (density.with_gradients(_with(z, index, part)) for part in parts)
        return np.c_[x, np.vstack([np.c_[log_p, slopes[:, block]] for log_p, slopes in found])]

    levels = np.linspace(0, 1, len(prior))
    near = z[index] + scales[index] * np.array([-16, -4, 0, 4, 16])
    grid = at(np.unique([*np.interp(np.linspace(0, 1, SCAN_PILOT), levels, prior), *near]))
    for _ in range(effort.SCAN_REFINEMENTS + 1):
        coarse = np.flatnonzero(_is_coarse(*grid.T[:3]))
        shares = np.diff(np.interp(grid[:, 0], prior, levels))[coarse]
        room = max(effort.SCAN_POINTS(density) - len(grid), 0) // (_SPLIT - 1)
        # The prior's tails come last, as they may hold ripples without end.
        chosen = coarse[np.argsort(-shares)[:room]][: np.sum(shares > shares.max(initial=0) / 64)]
        if not len(chosen) or (len(grid) > 4 * SCAN_PILOT and shares.sum() < 1e-3):
            break
        inner = np.linspace(grid[chosen, 0], grid[chosen + 1, 0], _SPLIT + 1)[1:-1]
        grid = np.vstack([grid, at(inner.ravel())])
        grid = grid[np.argsort(grid[:, 0])]
    size, grid = len(grid), grid[np.isfinite(grid).all(axis=1)]
    if len(grid) < 3:
        return Scan(none := np.empty((0, len(z))), none, size, False, 0.0)
    peaks = _peaks(grid[:, 1])
    is_rugged, count = len(peaks) > _RUGGED, effort.SCAN_CLIMBS(density)
    picks = peaks[:count]
    if is_rugged and len(partners):
        picks = np.union1d(picks, _peaks(_oddness(np.delete(grid, [0, 2], axis=1)))[:count])
    picks = picks[is_rugged | (np.abs(grid[picks, 0] - z[index]) > 5 * scales[index])]
    summits = _with(z, index, grid[picks, 0])
    # A peak shows in full only once the others suit it, as a period's does given its phase.
    up = partial(climb_blocks, density.with_gradients, blocks=block[None])
    if is_rugged:
        held = scales * (np.arange(len(z)) != index)
        summits = up(summits, scales=held, reach=np.inf, steps=_HELD_STEPS)
    free = _with(scales, index, np.gradient(grid[:, 0])[picks].clip(1e-150))
    summits = up(summits, scales=free, reach=1.0, steps=_STEPS * (1 + 2 * is_rugged))
    return Scan(summits, free, size, is_rugged, float(shares.sum()) * is_rugged)


def _with(z: np.ndarray, index: int, values: np.ndarray) -> np.ndarray:
    rows = np.tile(z, (len(values), 1))
    rows[:, index] = values
    return rows


def _is_coarse(x: np.ndarray, log_p: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """The intervals among ripples whose ends' slopes do not foretell their rise."""
    with np.errstate(all="ignore"):
        rise, foretold = np.diff(log_p), np.diff(x) * np.array([slope[:-1], slope[1:]])
        error = np.abs(foretold - rise).max(axis=0)
    usual = ndimage.maximum_filter1d(np.nan_to_num(np.abs(rise), posinf=0), 3)
    signs = np.vstack([rise, foretold])
    rises, falls = (
        ndimage.maximum_filter1d(s.any(axis=0), _WINDOW) for s in (signs > 0, signs < 0)
    )
    return rises & falls & np.isfinite(error) & (error > np.maximum(usual, 1))


def _peaks(values: np.ndarray) -> np.ndarray:
    """Highest first."""
    rise = np.diff(values, prepend=-np.inf, append=-np.inf)
    found = np.flatnonzero((rise[:-1] > 0) & (rise[1:] <= 0))
    return found[np.argsort(-values[found])]


def _oddness(rows: np.ndarray) -> np.ndarray:
    """How hard the data pull on the other coordinates; for a sinusoid, its periodogram."""
    rows = rows - np.median(rows, axis=0)
    rows = (rows / np.quantile(np.abs(rows), 0.7, axis=0).clip(1e-150)).clip(-1e3, 1e3)
    usual = rows.clip(-5, 5)
    spread = usual.T @ usual / len(rows) + 0.01 * np.eye(rows.shape[1])
    return np.sum(rows @ np.linalg.inv(spread) * rows, axis=1)
