"""Effective sample sizes, from arviz-stats, for rows of concatenated chains."""

import numpy as np
from arviz_stats.base import array_stats

NUM_CHAINS = 4
BLOCK_ROWS = 128  # rows handled at once, which bounds the temporaries


def effective_size(rows: np.ndarray) -> np.ndarray:
    """ESS for the mean of each row of a (row, draw) array, and never more than the draws."""
    count = rows.shape[1] // NUM_CHAINS * NUM_CHAINS
    sizes = np.full(len(rows), float(rows.shape[1]))
    spread = rows[:, :count].std(axis=1) if count >= 16 * NUM_CHAINS else np.zeros(len(rows))
    varying = np.isfinite(spread) & (spread > 0)
    if varying.any():
        # Standardised, because ArviZ takes a small range for a constant.
        chains = (rows[varying, :count] / spread[varying, None]).reshape(
            varying.sum(), NUM_CHAINS, -1
        )
        sizes[varying] = array_stats.ess(chains, chain_axis=1, draw_axis=2, method="mean")
    return np.fmin(sizes, rows.shape[1])


def spread_effective_size(rows: np.ndarray) -> np.ndarray:
    """The lesser of each row's ESS for its mean and for its squared deviations."""
    sizes = []
    for start in range(0, len(rows), BLOCK_ROWS):
        block = np.array(rows[start : start + BLOCK_ROWS], float, order="C")
        block -= block.mean(axis=1, keepdims=True)
        # One far draw makes an ESS meaningless, so heavy tails are clipped.
        squares = block**2
        heavy = np.mean(squares**2, axis=1) > 30 * np.mean(squares, axis=1) ** 2
        if heavy.any():
            low, middle, high = np.quantile(block[heavy], [0.005, 0.5, 0.995], axis=1)[..., None]
            block[heavy] = block[heavy].clip(low, high) - middle
        sizes.append(np.minimum(effective_size(block), effective_size(block**2)))
    return np.concatenate(sizes)
