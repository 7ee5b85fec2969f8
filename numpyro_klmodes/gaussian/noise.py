"""Normal draws on which averages are exact for a Gaussian."""

import numpy as np
from scipy import special
from scipy.stats import qmc

from .. import effort
from ..effort import DENSE_LIMIT

FEW_DRAWS = 8  # enough to move a mean and the scales about


def enough_draws(dim: int) -> int:
    """The fewest on which a Gaussian of this size can be fitted with its correlations."""
    return 2 * dim + 16 if dim <= DENSE_LIMIT else 16


def matched_noise(
    rng: np.random.Generator, count: int, dim: int, exact: np.ndarray | None = None
) -> np.ndarray:
    """Antithetic normal draws with exact first and second moments.

    Averages over them are exact for a Gaussian target. With fewer than `2 * dim` draws only the
    variances are matched, and the correlations among the coordinates `exact`.
    """
    pairs = count // 2
    if dim <= 16:
        sobol = qmc.Sobol(dim, rng=rng).random_base2(int(np.ceil(np.log2(pairs))))[:pairs]
        half = special.ndtri(0.5 + (sobol - 0.5) * (1 - 1e-9))
    else:
        half = rng.standard_normal((pairs, dim))
    half /= np.sqrt(np.mean(half**2, axis=0))
    exact = np.arange(dim) if exact is None else exact
    if 0 < len(exact) <= min(pairs, DENSE_LIMIT):
        left, _, right = np.linalg.svd(half[:, exact], full_matrices=False)
        half[:, exact] = np.sqrt(pairs) * left @ right
    return np.concatenate([half, -half])


def noise_batches(density: effort.Costed, rng: np.random.Generator) -> list[np.ndarray]:
    """Independent sets of matched draws; the spread of results over them is the error."""
    size = max(effort.BATCH_DRAWS(density), enough_draws(density.dim))
    return [matched_noise(rng, size, density.dim) for _ in range(effort.BATCHES(density, size))]
