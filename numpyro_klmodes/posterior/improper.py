"""Signs that a density has no finite integral."""

import numpy as np

from ..numerics.gaussian import Gaussian
from ..numerics.gaussian_fit import GaussianFit
from .target import Target

_MAX_LOG = 300.0  # a logarithm this large is running off to infinity
_MAX_AXES = 100
_ORIGINS = 4


def runaway_sites(target: Target, rng: np.random.Generator, fit: GaussianFit) -> list[str]:
    """The sites along which the fit ran off, or along which the density never falls."""
    model = target.model
    axes = fit.runaway_axes | (~model.is_real & (np.abs(fit.gaussian.loc) > _MAX_LOG))
    if not axes.any() and not model.cost.may_not_halt:
        axes = _endless_ray(target, rng, fit.gaussian) != 0
    return [name for name, site in model.latents.items() if axes[site.span].any()]


def _endless_ray(target: Target, rng: np.random.Generator, gaussian: Gaussian) -> np.ndarray:
    """A direction in which the density falls no faster than 1 / distance, or zeros.

    Rays start at random draws, because a funnel's density rises along its very axis.
    """
    is_real = target.model.is_real
    widest = np.argsort(-gaussian.sd)[:_MAX_AXES]
    axes = (np.arange(target.dim) == widest[:, None]) * np.where(is_real, gaussian.sd, 1)
    outward = gaussian.loc * is_real * (np.abs(gaussian.loc) > gaussian.sd)  # separable data
    rays = np.vstack([axes, -axes, outward])
    rays = rays[rays.any(axis=1)]
    for origin in gaussian.sample(rng, _ORIGINS):
        reach = np.where((rays[:, ~is_real] != 0).any(axis=1), _MAX_LOG, 1e9)
        log_p = target.log_density(np.vstack([origin, origin + reach[:, None] * rays]))
        rays = rays[log_p[1:] + np.log(reach) > log_p[0] - 3]
        if not len(rays):
            return np.zeros(target.dim)
    return rays[0]
