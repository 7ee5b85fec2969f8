"""A density that changes from one SVI step to the next has no one posterior."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

_POINTS, _STEPS = 3, 12  # a change at any of them is enough

# (z, seed, mutable state) -> log density, next state
Step = Callable[[jax.Array, jax.Array, Mapping], tuple[jax.Array, Mapping]]


def _changes(step: Step, dim: int, state: Mapping, *, reseed: bool) -> bool:
    def at(z: jax.Array) -> jax.Array:
        def advance(state: Mapping, seed: Any) -> tuple[Mapping, jax.Array]:
            log_p, updated = step(z, seed, state)
            return (state if reseed else updated), log_p

        return jax.lax.scan(advance, state, np.arange(_STEPS, dtype=np.int32) * reseed)[1]

    points = np.random.default_rng(0).normal(0, 0.5, (_POINTS, dim))
    log_p = np.asarray(jax.jit(lambda: jax.lax.map(at, points))())
    return not np.allclose(log_p, log_p[:, :1], rtol=1e-6, equal_nan=True)


def check_steady(step: Step, dim: int, state: Mapping, reads_key: bool, read: list[str]) -> None:
    """`read` names the mutable sites that reach the density."""
    if reads_key and _changes(step, dim, state, reseed=True):
        raise ValueError(
            "model has a random log density, so it has no one posterior: a key from "
            "numpyro.prng_key() or a hidden sample site reaches it, as with dropout. Turn that "
            "noise off in model_kwargs, or make it a latent site. For minibatches, use "
            "numpyro.plate with subsample_size."
        )
    if read and _changes(step, dim, state, reseed=False):
        raise ValueError(
            f"model has a log density that is random or changes at each step, through the mutable "
            f"site {read[0]!r}, so it has no one posterior. Turn dropout off in model_kwargs. If "
            "the state settles in training, pass the SVIRunResult as params, which holds it."
        )
