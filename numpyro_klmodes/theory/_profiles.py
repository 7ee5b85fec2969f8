"""Each divergence to the mixture as a function of location, minimised over scale."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from ..arguments import as_finite
from ._divergences import forward_kl, reverse_kl
from ._mixture import Mixture, scale_bracket, scale_residual


class Profile(NamedTuple):
    """The best `scale` at each `loc`, and the divergence `kl` there, as arrays of one shape."""

    loc: np.ndarray
    scale: np.ndarray
    kl: np.ndarray


def reverse_profile(loc: ArrayLike, weight: float, separation: float) -> Profile:
    """KL(q‖p) minimised over the scale of q, at each location.

    A narrow and a broad scale can both be local minima at one location. This takes the lower, so
    the scale can jump and the curve can have corners.
    """
    p = Mixture.checked(weight, separation)
    m = as_finite("loc", loc)
    s = np.reshape([_best_scale(p, one) for one in m.flat], m.shape)
    return Profile(m, s, reverse_kl(m, s, *p))


def forward_profile(loc: ArrayLike, weight: float, separation: float) -> Profile:
    """KL(p‖q) minimised over the scale of q, at each location: s² = E_p[(x − loc)²]."""
    p = Mixture.checked(weight, separation)
    m = as_finite("loc", loc)
    s = np.sqrt(p.variance + (m - p.mean) ** 2)
    return Profile(m, s, forward_kl(m, s, *p))


def _best_scale(p: Mixture, m: float) -> float:
    offset, _ = p.log_odds(m, 1.0)
    # A dip too brief for this grid is too shallow to be the lowest.
    grid = np.geomspace(*scale_bracket(p.a), 16 + int(12 * np.log1p(p.a)))
    rising = scale_residual(p.a, offset, grid) > 0
    minima = [
        brentq(lambda s: scale_residual(p.a, offset, s), grid[i], grid[i + 1])
        for i in np.flatnonzero(~rising[:-1] & rising[1:])
    ]
    return minima[np.argmin(reverse_kl(m, minima, *p))]
