"""Signs that a density has no finite integral."""

import numpy as np

from ... import effort
from ...gaussian import Gaussian
from ...gaussian.fit import GaussianFit
from ...model.density import Density
from ...model.periodic import may_repeat

_MAX_LOG = 300.0  # how far to follow a logarithm, short of overflow
_MAX_SDS = 1e9  # and any other coordinate
_MAX_AXES = 100  # the widest ones
_ORIGINS = 4  # from all of which a ray must fail to fall


def runaway_sites(density: Density, rng: np.random.Generator, fit: GaussianFit) -> list[str]:
    """The sites along which the density never falls, or along which a flat prior's fit ran off."""
    model = density.model
    axes = fit.runaway_axes & ~model.by_coordinate("has_proper_prior")
    if not axes.any() and not model.cost.may_not_halt:
        axes = _endless_ray(density, rng, fit.gaussian) != 0
    if not axes.any() and not fit.ran_away:
        axes = _recurring(density, rng, fit.gaussian)
    return [name for name, site in model.latents.items() if axes[site.span].any()]


def _recurring(density: Density, rng: np.random.Generator, gaussian: Gaussian) -> np.ndarray:
    """The coordinates along which the mode comes back, however far out."""
    found, count = np.zeros(density.dim, bool), effort.RECURRENCES(density)
    for index in np.flatnonzero(may_repeat(density.model))[:_MAX_AXES]:
        z = np.tile(gaussian.loc, (count + 1, 1))
        z[1:, index] += gaussian.sd[index] * rng.uniform(1, 2, count) * _MAX_SDS / 1000
        log_p = density.log_density(z)
        found[index] = log_p[1:].max() > log_p[0] - 3
    return found


def _endless_ray(density: Density, rng: np.random.Generator, gaussian: Gaussian) -> np.ndarray:
    """A direction in which the density's tail has no finite integral, or zeros.

    Rays start at random draws, because a funnel's density rises along its very axis.
    """
    is_real = density.model.is_real
    widest = np.argsort(-gaussian.sd)[:_MAX_AXES]
    axes = (np.arange(density.dim) == widest[:, None]) * np.where(is_real, gaussian.sd, 1)
    outward = gaussian.loc * is_real * (np.abs(gaussian.loc) > gaussian.sd)  # separable data
    rays = np.vstack([axes, -axes, outward])
    rays = rays[rays.any(axis=1)]
    for origin in gaussian.sample(rng, _ORIGINS):
        origin = np.where(is_real, origin, origin.clip(-_MAX_LOG / 10, _MAX_LOG / 10))
        reach = np.where((rays[:, ~is_real] != 0).any(axis=1), _MAX_LOG, _MAX_SDS)
        log_p = density.log_density(np.vstack([origin, origin + reach[:, None] * rays]))
        high = log_p[1:] + np.log(reach) > log_p[0] - 3
        steps = (reach[:, None] * rays)[high]
        rays = rays[high][~_falls_off(density, origin, steps)] if high.any() else steps
        if not len(rays):
            return np.zeros(density.dim)
    return rays[0]


def _falls_off(density: Density, origin: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Whether the tail is a power steeper than 1 / distance, or an exponential however gentle."""
    log_p = np.array([density.log_density(origin + steps / 2**halvings) for halvings in range(4)])
    with np.errstate(invalid="ignore"):
        drops = np.diff(log_p, axis=0)  # over each doubling of the distance, farthest first
        steep = np.all(drops > 1.001 * np.log(2), axis=0)
        rounding = 1e-10 * (1 + np.abs(log_p[0]))
        return steep | ((drops[0] > 1.9 * drops[1]) & (drops[1] > rounding))
