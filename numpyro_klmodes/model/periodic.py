"""Finds the angles among a model's flat-prior sites, and centres a window on each."""

import numpy as np
from scipy import special

from ..compat.jaxprs import is_periodic
from ..gaussian.climb import climb
from .angles import TURN, Windows
from .density import Density
from .flat import FlatModel

_STARTS, _GRID = 8, 64  # points to test a period at; and around the circle
_MAX_MIXED = 64  # entries of a site that are tried one by one
_REACH = 0.3  # radians over which mass keeps the edge away


def density_of(model: FlatModel) -> Density:
    """The model's density, in which an endlessly repeating angle keeps one turn."""
    density, candidates = Density(model), may_repeat(model)
    if not candidates.any():
        return density
    rng = np.random.default_rng(0)  # the same model must always get the same windows
    z, angles = rng.uniform(-2, 2, (_STARTS, model.dim)), []
    for site in model.latents.values():
        own = np.flatnonzero(candidates[site.span]) + site.span.start
        if len(own) and _repeats(density, z, own, rng):
            angles += own.tolist()
        elif len(own) <= _MAX_MIXED:
            angles += [
                index for index in own.tolist() if _repeats(density, z, np.array([index]), rng)
            ]
    if not angles:
        return density
    summits = [climb(density.at, start, max_evaluations=200) for start in z]
    peak = max(summits, key=lambda summit: summit.value).point
    centres = (_centre(density, peak, index) for index in angles)
    return Density(model.with_windows(Windows(tuple(angles), tuple(centres))))


def may_repeat(model: FlatModel) -> np.ndarray:
    """The real coordinates with a flat prior, if the model has a periodic function at all."""
    flat = model.is_real & ~model.by_coordinate("has_proper_prior")
    return flat & (flat.any() and is_periodic(model.jaxpr))


def _centre(density: Density, peak: np.ndarray, index: int) -> float:
    """Opposite the emptiest stretch of the circle, so that the window's edge cuts no mode."""
    offsets = np.linspace(0, TURN, _GRID, endpoint=False)
    log_p = density.log_density(peak + np.outer(offsets, np.arange(density.dim) == index))
    apart = np.pi - np.abs(np.abs(offsets[:, None] - offsets) - np.pi)
    edge = offsets[special.logsumexp(log_p - apart / _REACH, axis=1).argmin()]
    return float((peak[index] + np.pi) % TURN - np.pi + edge - np.pi)


def _repeats(density: Density, z: np.ndarray, span: np.ndarray, rng: np.random.Generator) -> bool:
    whole, part = np.zeros((2, *z.shape))
    whole[:, span], part[:, span] = TURN * rng.integers(1, 4, z[:, span].shape), 1
    log_p = density.log_density(np.concatenate([z, z + whole, z + part])).reshape(3, -1)
    log_p = log_p[:, np.isfinite(log_p[0])]
    by_turns, by_less = np.abs(log_p[1:] - log_p[0]).sum(axis=1)
    return bool(by_turns < 1e-4 * by_less)
