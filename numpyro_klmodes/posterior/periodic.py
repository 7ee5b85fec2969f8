"""Finds the angles among a model's flat-prior sites, and centres a window on each."""

import numpy as np

from ..adapters.angles import TURN, Windows
from ..adapters.jaxprs import primitives_in
from ..adapters.model import FlatModel
from ..numerics.climb import climb
from .target import Target

_STARTS = 8


def target_of(model: FlatModel) -> Target:
    """The model's target, in which an endlessly repeating angle keeps one turn."""
    target = Target(model)
    flat = [s.span for s in model.latents.values() if s.is_real and not s.has_proper_prior]
    if not flat or primitives_in(model.jaxpr).isdisjoint({"rem", "sin", "cos"}):
        return target
    rng = np.random.default_rng(0)  # the same model must always get the same windows
    z = rng.uniform(-2, 2, (_STARTS, model.dim))
    angles = [i for span in flat if _repeats(target, z, span, rng) for i in range(model.dim)[span]]
    if not angles:
        return target
    summits = [climb(target.at, start, max_evaluations=200) for start in z]
    peak = max(summits, key=lambda summit: summit.value).point[angles]
    centres = (peak + np.pi) % TURN - np.pi
    return Target(model.with_windows(Windows(tuple(angles), tuple(centres))))


def _repeats(target: Target, z: np.ndarray, span: slice, rng: np.random.Generator) -> bool:
    whole, part = np.zeros((2, *z.shape))
    whole[:, span], part[:, span] = TURN * rng.integers(1, 4, z[:, span].shape), 1
    log_p = target.log_density(np.concatenate([z, z + whole, z + part])).reshape(3, -1)
    log_p = log_p[:, np.isfinite(log_p[0])]
    by_turns, by_less = np.abs(log_p[1:] - log_p[0]).sum(axis=1)
    return bool(by_turns < 1e-4 * by_less)
