"""Correlations in too many dimensions for a matrix, from Hessian-vector products."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .gaussian import Gaussian, matched_noise
from .gaussian_fit import Density, GaussianFit, fit_gaussian
from .low_rank_root import MAX_RANK, LowRankRoot

Product = Callable[[np.ndarray], np.ndarray]  # rows -> rows times a symmetric matrix

_STEP = 1e-4  # of finite differences, in sds
_DRAWS = 4  # over which the Hessian is averaged
_BLOCK = 2  # Krylov sequences
_NOTABLE = np.log(1.2)  # an eigenvalue's ratio to the bulk
_STIFF = 20.0  # and the ratio from which it drowns an estimate of the diagonal
_MAX_STRETCH = 1e3
_NOISE_FLOOR = 0.15  # of a log curvature, which so few draws fix no better
_FAR_OFF = 1.5  # and the log curvature that is worth correcting in a single coordinate
_RESCALINGS = 5
_FAR_MOVE, _MAX_MOVES = 25.0, 5  # the squared distance, in sds, that outdates the curvature


def hessian_product(density: Density, gaussian: Gaussian, rng: np.random.Generator) -> Product:
    """Of minus the log density, averaged over draws from `gaussian`, for rows of about one sd."""
    points = gaussian.colour(matched_noise(rng, _DRAWS, gaussian.dim))
    at_points = density(points)[1].mean(axis=0)

    def product(vectors: np.ndarray) -> np.ndarray:
        slopes = [density(points + _STEP * vector)[1].mean(axis=0) for vector in vectors]
        return np.nan_to_num((at_points - slopes) / _STEP, posinf=0, neginf=0)

    return product


def _outliers(
    product: Product, scale: np.ndarray, rng: np.random.Generator, count: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Axes along which the scaled curvature stands out, its size there, and its usual size.

    Any Ritz pair improves a Gaussian fit, converged or not, which is why this is not `eigsh`.
    """
    basis, images = np.zeros((2, count // _BLOCK * _BLOCK, scale.size))
    block = rng.standard_normal((_BLOCK, scale.size))
    for start in range(0, len(basis), _BLOCK):
        block = block + 1e-12 * rng.standard_normal(block.shape)  # for when a sequence runs out
        for _ in range(2):
            block = np.linalg.qr((block - block @ basis[:start].T @ basis[:start]).T)[0].T
        basis[start : start + _BLOCK] = block
        images[start : start + _BLOCK] = block = scale * product(scale * block)
    projected = basis @ images.T
    values, vectors = np.linalg.eigh((projected + projected.T) / 2)
    values = np.abs(values).clip(_MAX_STRETCH**-2)
    bulk = float(np.median(values))
    contrast = np.abs(np.log(values / bulk))
    chosen = np.argsort(-contrast)[: min(MAX_RANK, np.count_nonzero(contrast > _NOTABLE))]
    return vectors[:, chosen].T @ basis, values[chosen], bulk


def _log_diagonal(
    product: Product, scale: np.ndarray, axes: np.ndarray, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Of the scaled curvature off the `axes`: by Hutchinson's probes, and exactly where far off."""

    def projected(probes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probes = probes - probes @ axes.T @ axes
        images = scale * product(scale * probes)
        return probes, images - images @ axes.T @ axes

    probes, images = projected(rng.choice([-1.0, 1.0], (count, scale.size)))
    weight = np.sum(probes**2, axis=0)
    diagonal = np.abs(np.sum(probes * images, axis=0) / weight).clip(_MAX_STRETCH**-4)
    noise = np.mean((images / diagonal - probes) ** 2, axis=0) / weight + _NOISE_FLOOR**2
    centre = np.median(np.log(diagonal))
    gap = np.log(diagonal) - centre
    shrunk = centre + gap * (1 - 2 * noise / (gap**2).clip(1e-300)).clip(0)
    # A global parameter is tied to so many others that probes say little about it.
    doubt = gap**2 + noise
    worst = np.argsort(-doubt)[: min(count, np.count_nonzero(doubt > _FAR_OFF**2 / 4))]
    if len(worst):
        probes, images = projected(1.0 * (np.arange(scale.size) == worst[:, None]))
        exact = np.sum(probes * images, axis=1) / np.sum(probes**2, axis=1)
        shrunk[worst] = np.log(np.abs(exact).clip(_MAX_STRETCH**-4))
    return np.nan_to_num(shrunk)


def curvature_root(
    density: Density, gaussian: Gaussian, rng: np.random.Generator, products: int
) -> LowRankRoot:
    # A stiff axis hides the true scales, which show only once it is taken out.
    product = hessian_product(density, gaussian, rng)
    scale = np.maximum(gaussian.bulk_sd, 1e-8 * np.abs(gaussian.loc))  # or steps are rounded away
    axes, values, bulk = _outliers(product, scale, rng, products)
    for _ in range(_RESCALINGS):
        stiff = axes[(values > _STIFF * bulk) & (np.max(axes**2, axis=1) < 0.4)]
        change = _log_diagonal(product, scale, stiff, rng, products // 4)
        if np.mean(change**2) < _NOISE_FLOOR**2 and np.abs(change).max() < _FAR_OFF:
            break
        scale = scale * np.exp(-change / 2)
        axes, values, bulk = _outliers(product, scale, rng, products)
    return LowRankRoot(scale, axes, values**-0.5, np.ones(scale.size))


def fit_low_rank(
    density: Density,
    start: Gaussian,
    noise: np.ndarray,
    rng: np.random.Generator,
    *,
    products: int,
    tolerance: float,
    evaluations: int,
) -> GaussianFit:
    """Take the axes from the curvature, then maximise the ELBO over the mean and the scales."""
    trial = matched_noise(rng, 16, start.dim)

    def elbo(gaussian: Gaussian) -> float:
        value = density(gaussian.colour(trial))[0].mean() + gaussian.entropy
        return value if np.isfinite(value) else -np.inf

    for _ in range(_MAX_MOVES):
        with np.errstate(all="ignore"):
            root = curvature_root(density, start, rng, products)
            # Far from a Gaussian, as in a funnel, the curvature overstates an axis's reach.
            factors = (np.minimum(root.factors, root.factors**power) for power in (1, 0.5))
            guesses = [Gaussian(start.loc, replace(root, factors=each)) for each in factors]
            best = max([*guesses, start.correlated()], key=elbo)
        fit = fit_gaussian(
            density,
            best,
            noise,
            tolerance=tolerance,
            max_rounds=4,
            evaluations_per_round=evaluations,
        )
        if fit.elbo == -np.inf or fit.ran_away or fit.gaussian.distance2(start.loc) < _FAR_MOVE:
            break
        start = fit.gaussian
    return fit


def without_cross_terms(density: Density, model: Gaussian) -> Density:
    """The density less `model`'s off-diagonal curvature about each batch's mean.

    Those terms average to zero under a diagonal Gaussian. On fewer draws than there are pairs of
    coordinates they do not, and an optimiser would bend the scales to exploit that.
    """
    precisions = model.conditional_sd**-2

    def controlled(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_p, gradients = density(z)
        offsets = z - z.mean(axis=0)
        cross = model.whiten(model.loc + offsets) @ model.inverse_root - offsets * precisions
        return log_p + np.sum(offsets * cross, axis=1) / 2, gradients + cross

    return controlled


def unexplained_axes(density: Density, model: Gaussian, z: np.ndarray, count: int) -> np.ndarray:
    """Rows of weights on the coordinates, along which the gradient most departs from `model`'s.

    Unlike a Hessian at a few points, this sees kinks and narrow cores.
    """
    residuals = model.pull(density(z)[1]) + model.whiten(z) if len(z) else z
    residuals = residuals[np.isfinite(residuals).all(axis=1)]
    axes = np.linalg.eigh(residuals @ residuals.T)[1].T[::-1][: min(count, model.dim)] @ residuals
    axes /= np.linalg.norm(axes, axis=1, keepdims=True).clip(1e-300)
    return Gaussian(model.loc, model.inverse_root).pull(axes)


def gain_left(density: Density, gaussian: Gaussian, rng: np.random.Generator) -> float:
    """About the ELBO that a full covariance would add, if that is little."""
    probes = rng.choice([-1.0, 1.0], (8, gaussian.dim))
    # Two independent averages, so that their noise does not count.
    first, second = (
        gaussian.pull(hessian_product(density, gaussian, rng)(gaussian.stretch(probes))) - probes
        for _ in range(2)
    )
    # Less the diagonal, which is the scales' share.
    count, diagonals = len(probes), [np.mean(each * probes, axis=0) for each in (first, second)]
    return float(np.sum(first * second) - count * np.dot(*diagonals)) / (count - 1) / 4
