"""Takes any guide from where Adam stopped to its optimum, however the model is scaled.

Adam stalls in a narrow valley and looks converged. So each round climbs the loss on fixed keys,
in coordinates that whiten its curvature, and keeps the step only if fresh keys confirm a gain.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from .. import effort
from ..compat.keys import random_keys
from ..gaussian import Gaussian, independent
from ..gaussian.climb import climb
from ..gaussian.curvature import whitening
from ..model.density import Density
from ..model.programs import RowProgram

_MAX_ROUNDS, _MAX_DOUBTS = 20, 2  # rounds in all, and those that end neither better nor flat
_CURVATURE_KEYS = 16  # a whitening need only be rough
_FIRST_SCALE = 0.01  # of a param
_FLAT = 0.01  # slope, per whitened unit
_NOTABLE_GAIN = 0.01  # nats
_SHARES = (1.0, 0.5, 0.2)  # of a step; part of it may only have fitted the fixed keys


@dataclass(frozen=True)
class Objective:
    """`program(keys, params, step)` gives each key's loss, its gradient, and the moved params."""

    program: RowProgram
    size: int
    density: Density

    def height(self, keys: np.ndarray, params: Mapping, step: np.ndarray) -> tuple:
        losses, gradients, _ = self.program(keys, params, step)
        return -losses.mean(), -gradients.mean(axis=0)

    def heights(self, keys: np.ndarray, params: Mapping, steps: np.ndarray) -> tuple:
        pairs = (self.height(keys, params, step) for step in steps)
        return tuple(map(np.array, zip(*pairs, strict=True)))


def settle(
    objective: Objective, rng: np.random.Generator, params: Mapping, stood_still: bool
) -> tuple[dict[str, Any], bool]:
    """The params at the nearest optimum, and whether they are there."""
    density, origin = objective.density, np.zeros(objective.size)
    count = max(min(effort.SETTLING_KEYS(density), 2**20 // objective.size), _CURVATURE_KEYS)
    evaluations = effort.SETTLING_EVALUATIONS(density, count)
    scale, doubts = origin + _FIRST_SCALE, 0
    for _ in range(_MAX_ROUNDS):
        keys = random_keys(rng, count)
        losses, gradients, _ = objective.program(keys, params, origin)
        finite = np.isfinite(losses) & np.isfinite(gradients).all(axis=1)
        if not len(keys := keys[finite]) or doubts == _MAX_DOUBTS:
            break
        slopes = partial(objective.heights, few := keys[:_CURVATURE_KEYS], params)
        products = effort.SETTLING_PRODUCTS(density, len(few))
        with np.errstate(all="ignore"):
            frame = whitening(slopes, independent(origin, scale), rng, products)
        height = partial(_whitened, partial(objective.height, keys, params), frame)
        summit = climb(height, origin, max_evaluations=evaluations, flat=_FLAT)
        better = _confirmed(objective, random_keys(rng, count), params, frame.stretch(summit.point))
        # Merely fitting the keys gains about params / keys nats.
        is_little = summit.value + losses[finite].mean() < 1 + 2 * objective.size / len(keys)
        if better is None and (summit.slope < _FLAT or (stood_still and is_little)):
            return dict(params), True
        doubts += better is None
        params, scale = better or params, frame.conditional_sd.clip(max=1)
    return dict(params), False


def _whitened(height: Callable, frame: Gaussian, white: np.ndarray) -> tuple[float, np.ndarray]:
    value, gradient = height(frame.stretch(white))
    return value, frame.pull(gradient)


def _confirmed(
    objective: Objective, keys: np.ndarray, params: Mapping, step: np.ndarray
) -> dict[str, Any] | None:
    """The params after the best share of the step, if they are clearly better on these keys."""
    before = objective.program(keys, params, 0 * step)[0]
    keys, before = keys[np.isfinite(before)], before[np.isfinite(before)]
    best, best_gain = None, _NOTABLE_GAIN
    for share in _SHARES if len(keys) > 1 else ():
        after, _, moved = objective.program(keys, params, share * step)
        gains = before - after
        if np.isfinite(gains).all() and gains.mean() > max(
            best_gain, 3 * gains.std() / len(keys) ** 0.5
        ):
            best, best_gain = jax.tree.map(lambda leaf: leaf[0], moved), gains.mean()
    return best
