"""The curvature of a density, from products with its Hessian."""

from collections.abc import Callable

import numpy as np

from ..effort import DENSE_LIMIT, MAX_RANK
from .contrasts import principal_axes
from .fit import Slopes
from .noise import matched_noise
from .storage import Dense, Gaussian, LowRank

Product = Callable[[np.ndarray], np.ndarray]  # rows -> rows times a symmetric matrix

_STEP = 1e-4  # of finite differences, in sds
_DRAWS = 4  # over which the Hessian is averaged
_BLOCK = 2  # Krylov sequences
_NOTABLE = np.log(1.2)  # an eigenvalue's ratio to the bulk
_STIFF = 20.0  # and the ratio from which it drowns an estimate of the diagonal
_MAX_STRETCH = 1e3  # of one axis, where the curvature vanishes
_NOISE_FLOOR = 0.15  # of a log curvature, which so few draws fix no better
_FAR_OFF = 1.5  # and the log curvature that is worth correcting in a single coordinate
_RESCALINGS = 5  # rounds of taking stiff axes out
_FLATTEST = 1e-10  # eigenvalue of the equilibrated curvature that differences can resolve


def finite_differences(slopes: Product, dim: int, step: float = _STEP) -> Product:
    """Minus the derivative at zero of `slopes`, a map of rows, along rows of about unit size."""
    at_origin = slopes(np.zeros((1, dim)))
    return lambda rows: np.nan_to_num((at_origin - slopes(step * rows)) / step, posinf=0, neginf=0)


def in_any_length(product: Product, norm: float = 2) -> Product:
    """From a product that holds only for rows of unit `norm`, as finite differences do."""

    def scaled(rows: np.ndarray) -> np.ndarray:
        lengths = np.linalg.norm(rows, norm, axis=1, keepdims=True).clip(1e-300)
        return product(rows / lengths) * lengths

    return scaled


def hessian_product(density: Slopes, gaussian: Gaussian, rng: np.random.Generator) -> Product:
    """Of minus the log density, averaged over draws from `gaussian`, for rows of about one sd."""
    points = gaussian.colour(matched_noise(rng, _DRAWS, gaussian.dim))
    return finite_differences(
        lambda steps: np.array([density(points + step)[1].mean(axis=0) for step in steps]),
        gaussian.dim,
    )


def whitened_product(density: Slopes, gaussian: Gaussian, rng: np.random.Generator) -> Product:
    """`hessian_product` in the coordinates that `gaussian` whitens."""
    product = hessian_product(density, gaussian, rng)
    return lambda white: gaussian.pull(product(gaussian.stretch(white)))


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


def low_rank_curvature(
    density: Slopes, gaussian: Gaussian, rng: np.random.Generator, products: int
) -> LowRank:
    """The Gaussian with the density's curvature under `gaussian`, along its most unusual axes."""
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
    return LowRank(gaussian.loc, scale, axes, values**-0.5, np.ones(scale.size))


def whitening(density: Slopes, near: Gaussian, rng: np.random.Generator, products: int) -> Gaussian:
    """A frame for the curvature at the centre of `near`: all of it, if so many products suffice."""
    if near.dim > min(products, DENSE_LIMIT):
        return low_rank_curvature(density, near, rng, int(np.clip(products / 25, 8, 64)))
    scale = near.sd
    product = finite_differences(lambda steps: density(near.loc + steps)[1], near.dim)
    curvature = product(np.diag(scale)) * scale
    unit = np.abs(np.diag(curvature)).clip(_FLATTEST) ** -0.5
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2 * np.outer(unit, unit))
    stretch = np.where(np.abs(values) > _FLATTEST, np.abs(values) ** -0.5, 1)
    return Dense(near.loc, (scale * unit)[:, None] * vectors * stretch)


def without_cross_terms(density: Slopes, model: Gaussian) -> Slopes:
    """The density less `model`'s off-diagonal curvature about each batch's mean.

    Those terms average to zero under a diagonal Gaussian. On fewer draws than there are pairs of
    coordinates they do not, and an optimiser would bend the scales to exploit that.
    """
    precisions = model.conditional_sd**-2

    def controlled(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_p, gradients = density(z)
        offsets = z - z.mean(axis=0)
        cross = -model.score(model.loc + offsets) - offsets * precisions
        return log_p + np.sum(offsets * cross, axis=1) / 2, gradients + cross

    return controlled


def unexplained_axes(density: Slopes, model: Gaussian, z: np.ndarray, count: int) -> np.ndarray:
    """Rows of weights on the coordinates, along which the gradient most departs from `model`'s.

    Unlike a Hessian at a few points, this sees kinks and narrow cores.
    """
    residuals = model.pull(density(z)[1]) + model.whiten(z) if len(z) else z
    return model.weights(principal_axes(residuals[np.isfinite(residuals).all(axis=1)], count))


def gain_left(density: Slopes, gaussian: Gaussian, rng: np.random.Generator) -> float:
    """About the ELBO that a full covariance would add, if that is little."""
    probes = rng.choice([-1.0, 1.0], (8, gaussian.dim))
    # Two independent averages, so that their noise does not count.
    first, second = (whitened_product(density, gaussian, rng)(probes) - probes for _ in range(2))
    # Less the diagonal, which is the scales' share.
    count, diagonals = len(probes), [np.mean(each * probes, axis=0) for each in (first, second)]
    return float(np.sum(first * second) - count * np.dot(*diagonals)) / (count - 1) / 4
