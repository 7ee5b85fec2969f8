"""Divergences between Gaussians, and the best factorised fit to a correlated one."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular
from scipy.optimize import brentq

from ..arguments import as_covariance, as_finite, as_number

_MAX_NEWTON_STEPS = 200
_LAST_NEWTON_STEP = 1e-7  # the error left after a step is about its square


def gaussian_kl(mean_q: ArrayLike, cov_q: ArrayLike, mean_p: ArrayLike, cov_p: ArrayLike) -> float:
    """KL(q‖p) between two Gaussians: `gaussian_renyi` at α = 1."""
    return gaussian_renyi(mean_q, cov_q, mean_p, cov_p, 1.0)


def gaussian_renyi(
    mean_q: ArrayLike, cov_q: ArrayLike, mean_p: ArrayLike, cov_p: ArrayLike, alpha: float
) -> float:
    """The Rényi divergence D_α(q‖p) between two Gaussians, of order `alpha` in (0, 1].

    A mean is ``(dim,)``, or one number for every coordinate. A covariance is ``(dim, dim)``, or a
    variance in one dimension.
    """
    alpha = as_number("alpha", alpha, 0, 1, "(]")
    root_q, root_p = _cholesky("cov_q", cov_q), _cholesky("cov_p", cov_p)
    if root_q.shape != root_p.shape:
        raise ValueError(f"`cov_q` {root_q.shape} and `cov_p` {root_p.shape} must have one shape.")
    shift = _mean("mean_q", mean_q, len(root_p)) - _mean("mean_p", mean_p, len(root_p))

    # On these axes p is standard and q is diagonal, so the divergence is a sum over them.
    axes, sd, _ = np.linalg.svd(solve_triangular(root_p, root_q, lower=True))
    shift = axes.T @ solve_triangular(root_p, shift, lower=True)
    blend = alpha + (1 - alpha) * sd**2
    if alpha == 1:
        spread = sd**2 - 1
    else:
        # Dividing by 1 − α magnifies the rounding in a blend near 1, which log1p avoids.
        log_blend = np.log1p((1 - alpha) * (sd**2 - 1)) if alpha > 0.5 else np.log(blend)
        spread = log_blend / (1 - alpha)
    return max(float(np.sum(alpha * shift**2 / blend + spread - 2 * np.log(sd)) / 2), 0.0)


def reverse_mean_field(cov: ArrayLike) -> np.ndarray:
    """Variances of the factorised fit that minimises KL(q‖p) to a Gaussian, as SVI does.

    They are the conditional variances 1/Λᵢᵢ, where Λ is the inverse of `cov`. No product of
    non-Gaussian factors does better. This fit, like the forward and Rényi ones, has the mean of p.
    """
    return 1 / np.sum(_whitener(cov) ** 2, axis=0)


def forward_mean_field(cov: ArrayLike) -> np.ndarray:
    """Variances of the factorised fit that minimises KL(p‖q) to a Gaussian: the marginal ones."""
    return np.sum(_cholesky("cov", cov) ** 2, axis=1)


def renyi_mean_field(cov: ArrayLike, alpha: float) -> np.ndarray:
    """Variances of the factorised fit that minimises D_α(q‖p) to a Gaussian.

    They solve v = diag((α·diag(1/v) + (1 − α)·Λ)⁻¹), where Λ is the inverse of `cov`. The order
    `alpha` is in [0, 1], and gives `forward_mean_field` at 0 and `reverse_mean_field` at 1.
    """
    alpha = as_number("alpha", alpha, 0, 1, "[]")
    whitener = _whitener(cov)
    log_v = alpha * np.log(reverse_mean_field(cov)) + (1 - alpha) * np.log(forward_mean_field(cov))

    # Iterating the equation stalls as α → 1. But D_α/α is convex in log v, so Newton's method
    # converges, and written with this matrix its derivatives do not cancel at either end.
    def mismatch(log_v: np.ndarray) -> np.ndarray:
        _, sd, axes = np.linalg.svd(whitener * np.exp(log_v / 2))
        return axes.T * ((sd**2 - 1) / (alpha + (1 - alpha) * sd**2)) @ axes

    def slope(length: float, start: np.ndarray, step: np.ndarray) -> float:
        return step @ np.diag(mismatch(start + length * step))

    for _ in range(_MAX_NEWTON_STEPS):
        matrix = mismatch(log_v)
        gradient = np.diag(matrix)
        hessian = -alpha * (1 - alpha) * matrix**2
        np.fill_diagonal(hessian, (1 - (1 - alpha) * gradient) * (1 + alpha * gradient))
        step = -np.linalg.solve(hessian, gradient)
        size = np.max(np.abs(step))
        if size < _LAST_NEWTON_STEP:
            return np.exp(log_v + step)
        step /= max(size, 1)
        if slope(1, log_v, step) > 0:
            step *= brentq(slope, 0, 1, args=(log_v, step), xtol=1e-3)
        log_v += step
    raise ValueError("`cov` is too close to singular for its Rényi fit to be found in float64.")


def mean_field_kl(cov: ArrayLike) -> float:
    """The KL(q‖p) that `reverse_mean_field` leaves: ½·(Σ log Λᵢᵢ − log det Λ).

    It is how far the best factorised guide's ELBO falls short of the log evidence.
    """
    whitener = _whitener(cov)
    return float(np.sum(np.log(np.linalg.norm(whitener, axis=0) / np.diag(whitener))))


def ellipse(cov: ArrayLike, mean: ArrayLike = 0.0, radius: float = 2.0) -> np.ndarray:
    """The x and y, ``(2, 361)``, of a closed contour of a two-dimensional Gaussian, for drawing.

    `radius` is the contour's Mahalanobis distance from `mean`.
    """
    root = _cholesky("cov", cov)
    if root.shape != (2, 2):
        raise ValueError(f"`cov` must have shape (2, 2), got {root.shape}.")
    angles = np.deg2rad(np.arange(361))
    circle = as_number("radius", radius, 0) * np.array([np.cos(angles), np.sin(angles)])
    return _mean("mean", mean, 2)[:, None] + root @ circle


def _mean(name: str, value: ArrayLike, dim: int) -> np.ndarray:
    array = as_finite(name, value)
    if array.shape not in [(), (dim,)]:
        raise ValueError(f"`{name}` must be a number or have shape ({dim},), got {array.shape}.")
    return np.broadcast_to(array, (dim,))


def _cholesky(name: str, cov: ArrayLike) -> np.ndarray:
    is_variance = as_finite(name, cov).size == 1
    return np.linalg.cholesky(as_covariance(name, np.atleast_2d(cov) if is_variance else cov))


def _whitener(cov: ArrayLike) -> np.ndarray:
    """The lower-triangular W for which WᵀW is the inverse of `cov`."""
    root = _cholesky("cov", cov)
    return solve_triangular(root, np.eye(len(root)), lower=True)
