"""Drivers: the few coordinates on which the spread of others depends, as a funnel's scale."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from ..effort import MAX_CANDIDATE_DRIVERS, MAX_DRIVERS
from ..model.flat import FlatModel
from .hierarchy import smallest_sites

_LEAST_STRENGTH = 0.06
_NOISE_MARGIN = 5.0  # sds of a strength that is only noise
_CLEAR_BEND = 0.3  # share of another coordinate's variance
_SCALE_BONUS = 1.5  # since what follows a scale closely looks like a driver too


class Driver(NamedTuple):
    coordinate: int
    strength: float  # the sum of the squared slopes
    slopes: np.ndarray  # of each coordinate's log spread, per sd of the driver


def normal_scores(z: np.ndarray) -> np.ndarray:
    return special.ndtri(stats.rankdata(z, axis=0) / (len(z) + 1))


def find_drivers(
    model: FlatModel, z: np.ndarray, gradients: np.ndarray, allowed: np.ndarray
) -> list[Driver]:
    """Strongest first. A gradient is as large as its coordinate's conditional spread is small.

    Where one coordinate bends another, the second seems to set the spread of the first, though
    given the second the first may have two modes. So the one that bends is preferred.
    """
    candidates = smallest_sites(model, allowed & ~model.inert, MAX_CANDIDATE_DRIVERS)
    site_sizes = [math.prod(site.free_shape) for site in model.latents.values()]
    odds = np.repeat(site_sizes, site_sizes) ** -0.25 * np.where(model.is_real, 1, _SCALE_BONUS)
    sizes = np.abs(gradients - np.median(gradients, axis=0))
    sizes = -np.log(sizes + 0.1 * np.median(sizes, axis=0) + 1e-300)  # zero says little
    sizes, scores = sizes - sizes.mean(axis=0), normal_scores(z[:, candidates])
    found: list[Driver] = []
    counted = np.arange(model.dim) != candidates[:, None]
    # How far each candidate's square explains another coordinate.
    squares = scores**2 - np.mean(scores**2, axis=0)
    bends = (squares.T @ (z - z.mean(axis=0)) / len(z) / z.std(axis=0).clip(1e-300)) ** 2 / 2
    bends *= bends > _CLEAR_BEND
    while len(found) < min(MAX_DRIVERS, len(candidates), model.dim - 1):
        slopes = scores.T @ sizes / len(z) * counted / 0.8  # for the floor above
        noise = sizes.var(axis=0) / len(z) / 0.8**2 * counted * scores.var(axis=0)[:, None]
        spreads = np.sum(slopes**2 - noise, axis=1)
        strengths = spreads + np.max(bends * counted, axis=1)
        is_clear = strengths > _LEAST_STRENGTH + _NOISE_MARGIN * np.sqrt(
            2 * np.sum(noise**2, axis=1)
        )
        if not is_clear.any():
            break
        best = np.argmax(strengths * is_clear * odds[candidates])
        found.append(Driver(int(candidates[best]), float(spreads[best]), slopes[best]))
        bends[best] = 0
        counted[:, candidates[best]] = False
        unit = scores[:, best] / np.linalg.norm(scores[:, best])
        scores, sizes = (each - np.outer(unit, unit @ each) for each in (scores, sizes))
    return found
