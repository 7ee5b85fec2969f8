"""Divergences between Gaussians, and the best factorised fit to a correlated one."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular
from scipy.optimize import brentq

from . import _checks

_MAX_NEWTON_STEPS = 200


def gaussian_kl(mean_q: ArrayLike, cov_q: ArrayLike, mean_p: ArrayLike, cov_p: ArrayLike) -> float:
    """KL(q‖p) between two Gaussians.

    Parameters
    ----------
    mean_q, mean_p
        Means, ``(dim,)``. A number stands for every coordinate.
    cov_q, cov_p
        Covariances, ``(dim, dim)``, or variances in one dimension.

    Returns
    -------
    float
        The divergence in nats.
    """
    return gaussian_renyi(mean_q, cov_q, mean_p, cov_p, 1.0)


def gaussian_renyi(
    mean_q: ArrayLike, cov_q: ArrayLike, mean_p: ArrayLike, cov_p: ArrayLike, alpha: float
) -> float:
    """The Rényi divergence D_α(q‖p) between two Gaussians.

    Parameters
    ----------
    mean_q, mean_p
        Means, ``(dim,)``. A number stands for every coordinate.
    cov_q, cov_p
        Covariances, ``(dim, dim)``, or variances in one dimension.
    alpha
        The order, in (0, 1]. At 1 it is `gaussian_kl`.

    Returns
    -------
    float
        The divergence in nats.
    """
    alpha = _checks.number("alpha", alpha, 0, 1, "(]")
    root_q, root_p = _checks.cholesky("cov_q", cov_q), _checks.cholesky("cov_p", cov_p)
    if root_q.shape != root_p.shape:
        raise ValueError(f"`cov_q` {root_q.shape} and `cov_p` {root_p.shape} must have one shape.")
    shift = _checks.mean("mean_q", mean_q, len(root_p)) - _checks.mean(
        "mean_p", mean_p, len(root_p)
    )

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

    Parameters
    ----------
    cov
        The covariance of p, ``(dim, dim)``.

    Returns
    -------
    ndarray
        Variances, ``(dim,)``.
    """
    return 1 / np.sum(_whitener(cov) ** 2, axis=0)


def forward_mean_field(cov: ArrayLike) -> np.ndarray:
    """Variances of the factorised fit that minimises KL(p‖q) to a Gaussian: the marginal ones.

    Parameters
    ----------
    cov
        The covariance of p, ``(dim, dim)``.

    Returns
    -------
    ndarray
        Variances, ``(dim,)``.
    """
    return np.sum(_checks.cholesky("cov", cov) ** 2, axis=1)


def renyi_mean_field(cov: ArrayLike, alpha: float) -> np.ndarray:
    """Variances of the factorised fit that minimises D_α(q‖p) to a Gaussian.

    They solve v = diag((α·diag(1/v) + (1 − α)·Λ)⁻¹), where Λ is the inverse of `cov`.

    Parameters
    ----------
    cov
        The covariance of p, ``(dim, dim)``.
    alpha
        The order, in [0, 1]. It gives `forward_mean_field` at 0 and `reverse_mean_field` at 1.

    Returns
    -------
    ndarray
        Variances, ``(dim,)``.
    """
    alpha = _checks.number("alpha", alpha, 0, 1, "[]")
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
        if size < 1e-7:  # the error left after this step is about its square
            return np.exp(log_v + step)
        step /= max(size, 1)
        if slope(1, log_v, step) > 0:
            step *= brentq(slope, 0, 1, args=(log_v, step), xtol=1e-3)
        log_v += step
    raise ValueError("`cov` is too close to singular for its Rényi fit to be found in float64.")


def mean_field_kl(cov: ArrayLike) -> float:
    """The KL(q‖p) that `reverse_mean_field` leaves: ½·(Σ log Λᵢᵢ − log det Λ).

    It is how far the best factorised guide's ELBO falls short of the log evidence.

    Parameters
    ----------
    cov
        The covariance of p, ``(dim, dim)``.

    Returns
    -------
    float
        The divergence in nats.
    """
    whitener = _whitener(cov)
    return float(np.sum(np.log(np.linalg.norm(whitener, axis=0) / np.diag(whitener))))


def ellipse(cov: ArrayLike, mean: ArrayLike = 0.0, radius: float = 2.0) -> np.ndarray:
    """A closed contour of a two-dimensional Gaussian, for drawing.

    Parameters
    ----------
    cov
        The covariance, ``(2, 2)``.
    mean
        The centre, ``(2,)``.
    radius
        The Mahalanobis distance of the contour from the centre.

    Returns
    -------
    ndarray
        The x and y coordinates, ``(2, 361)``.
    """
    root = _checks.cholesky("cov", cov)
    if root.shape != (2, 2):
        raise ValueError(f"`cov` must have shape (2, 2), got {root.shape}.")
    angles = np.deg2rad(np.arange(361))
    circle = _checks.number("radius", radius, 0, np.inf) * np.array(
        [np.cos(angles), np.sin(angles)]
    )
    return _checks.mean("mean", mean, 2)[:, None] + root @ circle


def _whitener(cov: ArrayLike) -> np.ndarray:
    """The lower-triangular W for which WᵀW is the inverse of `cov`."""
    root = _checks.cholesky("cov", cov)
    return solve_triangular(root, np.eye(len(root)), lower=True)
