"""Divergences between a Gaussian and the two-component mixture, by quadrature."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from ..arguments import as_finite, as_number
from ._mixture import Mixture
from ._quadrature import LOG_SQRT_2PI, normal_rule, rule


def mixture_log_density(x: ArrayLike, weight: float, separation: float) -> np.ndarray:
    """The log density of p = w·N(a, 1) + (1 − w)·N(−a, 1) at points `x`, of any shape."""
    return Mixture.checked(weight, separation).log_density(as_finite("x", x))


def reverse_kl(loc: ArrayLike, scale: ArrayLike, weight: float, separation: float) -> np.ndarray:
    """KL(q‖p) from q = N(loc, scale²) to the mixture, which is also minus the ELBO."""
    p = Mixture.checked(weight, separation)
    m, s = _loc_and_scale(loc, scale)
    z, weights = normal_rule(*p.log_odds(m, s))
    return np.maximum(np.vecdot(weights, _log_ratio(p, m, s, z)), 0.0)


def forward_kl(loc: ArrayLike, scale: ArrayLike, weight: float, separation: float) -> np.ndarray:
    """KL(p‖q) from the mixture to q = N(loc, scale²)."""
    p = Mixture.checked(weight, separation)
    m, s = _loc_and_scale(loc, scale)
    # The entropy of p exceeds a unit Gaussian's by the mean KL from a component to p.
    extra_entropy = reverse_kl([p.a, -p.a], 1.0, *p) @ [p.w, 1 - p.w]
    extra_cross_entropy = np.log(s) + ((p.variance + (m - p.mean) ** 2) / s**2 - 1) / 2
    return np.maximum(extra_cross_entropy - extra_entropy, 0.0)


def renyi_divergence(
    loc: ArrayLike, scale: ArrayLike, weight: float, separation: float, alpha: float
) -> np.ndarray:
    """The Rényi divergence D_α(q‖p) from q = N(loc, scale²) to the mixture.

    The order `alpha` is in (0, 1], as in `numpyro.infer.RenyiELBO`. At 1 this is `reverse_kl`.
    Rounding error is about 1e-15 / (1 − α).
    """
    alpha = as_number("alpha", alpha, 0, 1, "(]")
    if alpha == 1:
        return reverse_kl(loc, scale, weight, separation)
    p = Mixture.checked(weight, separation)
    m, s = _loc_and_scale(loc, scale)
    # The integrand has one bump for each component, part of the way from q to it, and these may
    # lie where neither q nor p has any mass. Work in units of their width, which is s·shrink.
    shrink = (alpha + (1 - alpha) * s**2) ** -0.5
    centers = ((1 - alpha) * s * shrink)[..., None] * ([-p.a, p.a] - m[..., None])
    nodes, weights = rule(centers, *p.log_odds(m, s * shrink))
    z = shrink[..., None] * nodes
    log_terms = (alpha - 1) * _log_ratio(p, m, s, z) - z**2 / 2 - LOG_SQRT_2PI
    log_integral = logsumexp(log_terms, b=weights * shrink[..., None], axis=-1)
    return np.maximum(log_integral / (alpha - 1), 0.0)


def _loc_and_scale(loc: ArrayLike, scale: ArrayLike) -> tuple[np.ndarray, ...]:
    m, s = as_finite("loc", loc), as_finite("scale", scale)
    if np.any(s <= 0):
        raise ValueError(f"`scale` must be positive, got {scale!r}.")
    try:
        return np.broadcast_arrays(m, s)
    except ValueError as error:
        raise ValueError(f"`loc` {m.shape} and `scale` {s.shape} must broadcast.") from error


def _log_ratio(p: Mixture, m: np.ndarray, s: np.ndarray, z: np.ndarray) -> np.ndarray:
    """log q − log p at ``m + s * z``, where z has one more axis than m and s."""
    m, s = m[..., None], s[..., None]
    return -(z**2) / 2 - np.log(s) - LOG_SQRT_2PI - p.log_density(m + s * z)
