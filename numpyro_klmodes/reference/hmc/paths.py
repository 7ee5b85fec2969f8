"""Hamiltonian paths of one length, on all chains at once.

NUTS would need the density at every step, and its chains would wait for each other's trees.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...effort import HMC_CHAINS
from ...model.density import Density
from ...model.flat import FlatModel
from ...transport.stages import Stages

_OUTER = 0.1932  # McLachlan's share of a drift, which has the least error of two-stage steps
_JITTER = 0.2  # sd of a chain's log step size
_DIVERGENT = 1000.0  # nats, as in NUTS


class Points(NamedTuple):
    """One row for each chain."""

    white: np.ndarray
    z: np.ndarray
    log_p: np.ndarray  # over the white coordinates


class Move(NamedTuple):
    points: Points
    acceptance: np.ndarray
    divergences: int


def _path(model: FlatModel, row: tuple, stages: Stages, steps: jax.Array) -> tuple:
    white, momentum, size = row

    def half_step(index: jax.Array, state: tuple) -> tuple:
        z, _, pull_back = stages.image(state[0])
        momentum = state[1] + size / 2 * pull_back(model.value_and_grad(z)[1])
        share = jnp.where(index % 2, 2 * _OUTER, 1 - 2 * _OUTER) - _OUTER * (index == 2 * steps - 1)
        return state[0] + share * size * momentum, momentum

    start = white + _OUTER * size * momentum, momentum
    white, momentum = jax.lax.fori_loop(0, 2 * steps, half_step, start)
    return white, momentum @ momentum / 2


def paths_for(density: Density, stages: Stages) -> Callable:
    """The one program for coordinates of this kind."""
    example, z = stages.as_argument(), density.model.example
    kind = "paths", jax.tree.structure(example), *map(np.shape, jax.tree.leaves(example))
    arguments = partial(_path, density.model), (z, z, z[0]), example, np.int32(0)
    build = partial(density.rows, *arguments, max_batch=HMC_CHAINS // 2, steps=16)
    return density.kept(kind, kind, build)


def points_at(density: Density, stages: Stages, white: np.ndarray) -> Points:
    with np.errstate(all="ignore"):
        z, log_jacobian, _ = stages.image(white)
        return Points(white, z, density.log_density(z) + log_jacobian)


def moved(
    density: Density,
    rng: np.random.Generator,
    stages: Stages,
    old: Points,
    size: float,
    steps: int,
    slack: Any = 0.0,
) -> Move:
    """One Metropolis step. Warm-up forgives a `slack` in energy, so that no chain sticks."""
    count, momentum = len(old.white), rng.standard_normal(old.white.shape)
    rows = old.white, momentum, size * rng.lognormal(0, _JITTER, count).clip(max=1.2)
    white, kinetic = paths_for(density, stages)(rows, stages.as_argument(), np.int32(steps))
    new = points_at(density, stages, white)
    with np.errstate(invalid="ignore"):
        error = old.log_p - new.log_p + kinetic - np.einsum("ij,ij->i", momentum, momentum) / 2
    error = np.where(np.isfinite(new.log_p + kinetic), error, np.inf)
    is_kept = ~(error < slack + rng.exponential(size=count))
    for ours, theirs in zip(new, old, strict=True):
        ours[is_kept] = theirs[is_kept]
    return Move(new, np.exp(-error.clip(0)), int(np.sum(error > _DIVERGENT)))
