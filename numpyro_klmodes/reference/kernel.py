"""NumPyro's NUTS, compiled once, with the coordinates and the step size as arguments."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from .. import effort
from ..compat.keys import EXAMPLE_KEY, as_key, random_keys
from ..compat.precision import WideFunction
from ..compat.step_size import StepSize
from ..gaussian import Gaussian
from ..gaussian.coordinates import SmoothCoordinates
from ..model.density import Density
from ..model.flat import FlatModel
from ..model.programs import Program

MAX_DEPTH = 10  # NumPyro's default


class Segment(NamedTuple):
    """Consecutive draws of one chain."""

    z: np.ndarray
    log_p: np.ndarray
    divergences: int
    gradients: int
    step_size: StepSize


def first_step_size(dim: int) -> StepSize:
    return StepSize.of(dim**-0.25)


def feasible_draw(density: Density, rng: np.random.Generator, frame: Gaussian) -> np.ndarray:
    for shrink in 0.5 ** np.arange(12):
        z = frame.colour(shrink * rng.standard_normal(frame.dim))
        log_p, gradient = density.at(z)
        if np.isfinite(log_p) and np.isfinite(gradient).all():
            return z
    return frame.loc


def quarter_turn_depth(dim: int) -> int:
    """The tree depth at which a draw from a whitened Gaussian has forgotten the last.

    Going on to the U-turn takes twice the gradients, and lands near the mirror image, which
    tells nothing new about a variance.
    """
    typical_step = 1.15 * dim**-0.25
    return int(np.clip(np.ceil(-np.log2(typical_step)) + 1, 2, MAX_DEPTH))


def _transitions(
    model: FlatModel,
    capacity: int,
    max_gradients: int,
    start: tuple,
    coordinates: SmoothCoordinates,
    step_size: StepSize,
    target_accept: jax.Array,
    depth: jax.Array,
    count: jax.Array,
    key: jax.Array,
) -> tuple:
    """Up to `count` draws, adapting the step size unless `target_accept` is zero."""

    def energy_and_gradient(white: jax.Array) -> tuple[jax.Array, jax.Array]:
        z, log_jacobian, pull_back = coordinates.image(white)
        log_p, gradient = model.value_and_grad(z)
        return -log_p - log_jacobian, -pull_back(gradient)

    # NUTS reuses the gradient already traced, in whichever mode the model needs.
    potential = jax.custom_vjp(lambda white: energy_and_gradient(white)[0])
    potential.defvjp(energy_and_gradient, lambda gradient, weight: (weight * gradient,))
    begin, leapfrog = velocity_verlet(potential, euclidean_kinetic_energy)

    def step(carry: tuple) -> tuple:
        index, (white, energy, gradient), key, step_size, draws, divergences, gradients = carry
        key, momentum_key, tree_key = jax.random.split(key, 3)
        tree = build_tree(
            leapfrog,
            euclidean_kinetic_energy,
            begin(white, jax.random.normal(momentum_key, white.shape), energy, gradient),
            jnp.ones(model.dim),
            jnp.exp(step_size.log_size),
            tree_key,
            max_tree_depth=(depth, MAX_DEPTH),
        )
        adapted = step_size.adapted(target_accept - tree.sum_accept_probs / tree.num_proposals)
        step_size = jax.tree.map(
            lambda new, old: jnp.where(target_accept > 0, new, old).astype(old.dtype),
            adapted,
            step_size,
        )
        state = tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad
        draws = draws.at[index].set(jnp.append(*state[:2]))
        counts = divergences + tree.diverging, gradients + tree.num_proposals
        return index + 1, state, key, step_size, draws, *counts

    done, _, _, step_size, draws, divergences, gradients = jax.lax.while_loop(
        lambda carry: (carry[0] < count) & (carry[-1] < max_gradients),
        step,
        (0, start, as_key(key), step_size, jnp.zeros((capacity, model.dim + 1)), 0, 0),
    )
    return draws, jnp.stack([done, divergences, gradients]), jnp.array(step_size)


def kernel_for(density: Density, coordinates: SmoothCoordinates) -> Kernel:
    """The one kernel for coordinates of this kind. Call it on the main thread, as it may trace."""
    example = coordinates.as_argument()
    kind = jax.tree.structure(example), *map(np.shape, jax.tree.leaves(example))
    return density.kept(kind, kind, partial(Kernel, density, example))


class Kernel:
    """Runs chains in calls short enough for Ctrl-C to get through."""

    def __init__(self, density: Density, example: Any) -> None:
        self._at, self._capacity = density.at, int(np.clip(2**16 // density.dim, 16, 512))
        self._interrupted = threading.Event()
        z, zero, compiler = density.model.example, np.int32(0), density.compiler
        function = WideFunction(
            partial(
                _transitions, density.model, self._capacity, effort.GRADIENTS_PER_CALL(density)
            ),
            *((z, z[0], z), example, StepSize.of(1.0), z[0], zero, zero, EXAMPLE_KEY),
        )
        devices = compiler.devices[: effort.NUM_CHAINS]
        self._programs = [Program(function, compiler, [device]) for device in devices]
        density.start_compiling("point")  # now, since chains run on other threads

    def run(
        self,
        rng: np.random.Generator,
        coordinates: SmoothCoordinates,
        z: np.ndarray,
        step_size: StepSize,
        count: int,
        *,
        chain: int = 0,
        target_accept: float = 0.0,
        depth: int = MAX_DEPTH,
        on_draws: Callable[[int], Any] = lambda count: None,
    ) -> Segment:
        """`count` draws from `z` on. A `target_accept` makes them warm-up; `depth` cuts paths."""
        draws, log_p, divergences, gradients = [], [], 0, 0
        program, argument = self._programs[chain % len(self._programs)], coordinates.as_argument()
        white = coordinates.whiten(z)
        while count > 0 and not self._interrupted.is_set():
            z, log_jacobian, pull_back = coordinates.image(white)
            value, gradient = self._at(z)
            start = white, np.float64(-value - log_jacobian), -pull_back(gradient)
            options = (
                np.float64(target_accept),
                np.int32(depth),
                np.int32(min(count, self._capacity)),
            )
            packed, (done, diverged, spent), state = program(
                start, argument, step_size, *options, random_keys(rng)
            )
            step_size = StepSize(*state.astype(float))._replace(count=np.int32(state[3]))
            image = coordinates.image(packed[:done, :-1])
            draws.append(image.z)
            log_p.append(-packed[:done, -1] - image.log_jacobian)
            white, count = packed[done - 1, :-1], count - int(done)
            divergences, gradients = divergences + int(diverged), gradients + int(spent)
            on_draws(int(done))
        return Segment(np.vstack(draws), np.hstack(log_p), divergences, gradients, step_size)

    def side_by_side(self, function: Callable, *columns: Iterable) -> list:
        """`map` on threads; compiled code releases the GIL."""
        self._interrupted.clear()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            try:
                return list(pool.map(function, *columns))
            except BaseException:
                self._interrupted.set()
                raise
