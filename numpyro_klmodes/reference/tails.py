"""Variance that lies far out, where neither an approximation nor chains that start from it go."""

from collections.abc import Callable

import numpy as np
from scipy import special

from .problems import Problem

FAR_TAIL = Problem("far_tail", "a far tail of {site} may hold much of its variance")
NOTABLE_VARIANCE = 0.15  # relative to the rest, which would move an sd by 7%

_STEP = 1.7
_RADII = 6.0 * _STEP ** np.arange(11)  # sds
_FIRST, _WORTH_FOLLOWING = [0, 3], 1e-5  # radii that every axis is tried at; and their variance
_RAYS, _MAX_STOPS = 2, 64

LogDensity = Callable[[np.ndarray], np.ndarray]


def variance_along(log_density: LogDensity, centres: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """For each row of `axes`, one sd long, that beyond about five sds, by quadrature on its line.

    A line's centre should be a draw in all other directions, since a peak is not typical.
    """
    levels = log_density(centres)

    def beyond(lines: np.ndarray, radii: np.ndarray) -> np.ndarray:
        found = np.zeros(len(lines))
        for radius in (*radii, *-radii) if len(lines) else ():
            log_ratio = log_density(centres[lines] + radius * axes[lines]) - levels[lines]
            found += np.exp(log_ratio.clip(max=50)) * abs(radius) ** 3
        return found * np.log(_STEP) / np.sqrt(2 * np.pi)

    variance, lines = np.zeros(len(axes)), np.flatnonzero(np.isfinite(levels))
    lines = lines[beyond(lines, _RADII[_FIRST]) > _WORTH_FOLLOWING]
    variance[lines] = beyond(lines, _RADII)
    return variance


def variance_around(log_density: LogDensity, rng: np.random.Generator, dim: int) -> float:
    """That of a far wider part of a whitened density, whose mass no single axis would show."""
    scales = np.geomspace(1, 300, int(min(12 * dim**0.5, _MAX_STOPS)))
    rays = rng.standard_normal((_RAYS, dim))
    rays *= dim**0.5 / np.linalg.norm(rays, axis=1, keepdims=True)
    terms = np.array([log_density(scales[:, None] * ray) for ray in rays]) + dim * np.log(scales)
    is_far = scales > max(2, 4 / dim**0.5)
    far = special.logsumexp((terms + 2 * np.log(scales))[:, is_far])
    return float(np.exp(min(far - special.logsumexp(terms[:, ~is_far]), 50))) if dim > 1 else 0.0
