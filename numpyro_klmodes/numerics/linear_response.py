"""Linear response (Giordano, Ingram and Broderick, 2024).

Tilting a posterior by t·f moves the mean of g by t·Cov(f, g). A mean-field fit gets means about
right, so the way its optimum moves, which the ELBO's Hessian gives, yields the covariance.
"""

from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from .gaussian import Gaussian
from .gaussian_fit import Density, elbo_gradient, moved

_STEP = 1e-3  # of finite differences, in sds
_MAX_ITERATIONS = 150


def _hessian_product(
    density: Density, optimum: Gaussian, frame: Gaussian, noise: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Of minus the ELBO, in the mean (whitened by `frame`) and the log scales, with each row."""

    def gradients(changes: np.ndarray) -> np.ndarray:
        gaussians = [moved(optimum, frame, change) for change in changes]
        slopes = density(np.concatenate([gaussian.colour(noise) for gaussian in gaussians]))[1]
        pairs = zip(gaussians, np.split(slopes, len(changes)), strict=True)
        return np.array([elbo_gradient(gaussian, frame, noise, each) for gaussian, each in pairs])

    at_optimum = gradients(np.zeros((1, 2 * optimum.dim)))

    def product(vectors: np.ndarray) -> np.ndarray:
        steps = _STEP / np.abs(vectors).max(axis=1, keepdims=True).clip(1e-300)
        return (at_optimum - gradients(steps * vectors)) / steps

    return product


def full_response(
    density: Density, optimum: Gaussian, frame: Gaussian, noise: np.ndarray
) -> Gaussian | None:
    """The whole covariance; None if `optimum` is not a proper one."""
    product, dim = _hessian_product(density, optimum, frame, noise), optimum.dim
    hessian = np.vstack([product(pair) for pair in np.split(np.eye(2 * dim), dim)])
    if not np.isfinite(hessian).all() or np.linalg.eigvalsh(hessian + hessian.T)[0] <= 0:
        return None
    covariance = np.linalg.inv((hessian + hessian.T) / 2)[:dim, :dim]
    return Gaussian(optimum.loc, frame.dense().root @ np.linalg.cholesky(covariance))


def response_columns(
    density: Density, optimum: Gaussian, frame: Gaussian, noise: np.ndarray, coordinates: np.ndarray
) -> np.ndarray | None:
    """For a tilt along each coordinate, how all means and then all log scales move.

    The means' part is a row of the covariance. Each takes one solve by conjugate gradients.
    """
    dim = optimum.dim
    product = _hessian_product(density, optimum, frame, noise)
    hessian = LinearOperator((2 * dim, 2 * dim), lambda v: product(v[None])[0], dtype=float)
    responses = np.empty((len(coordinates), 2 * dim))
    for response, coordinate in zip(responses, coordinates, strict=True):
        tilt = np.append(frame.pull(1.0 * (np.arange(dim) == coordinate)), np.zeros(dim))
        response[:], failed = cg(hessian, tilt, rtol=2e-3, maxiter=_MAX_ITERATIONS)
        response[:dim] = frame.stretch(response[:dim])
        if failed or not response[coordinate] > 0:
            return None
    return responses
