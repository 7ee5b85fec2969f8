"""NumPyro's NUTS, compiled once, with the whitening and the step size as arguments."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import ParamInfo

from ..adapters.model import FlatModel
from ..adapters.precision import WideFunction
from ..numerics.chains import NUM_CHAINS
from ..numerics.gaussian import Gaussian
from ..numerics.keys import EXAMPLE_KEY, as_key, random_keys
from ..numerics.low_rank_root import MAX_RANK, LowRankRoot
from ..numerics.programs import Program, Workshop

_MAX_DEPTH = 10


class Stride(NamedTuple):
    """The state of step-size adaptation, laid out as NumPyro's `dual_averaging` has it."""

    log_size: Any
    log_average: Any
    mean_error: Any
    count: Any
    anchor: Any

    @classmethod
    def of(cls, size: float) -> "Stride":
        log_size = np.log(size)
        return cls(log_size, log_size, np.float64(0), np.int32(0), log_size)


@dataclass(frozen=True)
class Segment:
    """Consecutive draws of one chain."""

    z: np.ndarray
    log_p: np.ndarray
    divergences: int
    gradients: int
    stride: Stride


class _PaddedRoot(NamedTuple):
    """A `LowRankRoot` in arrays of one size, so that one kernel serves every rank."""

    left: Any
    axes: Any
    factors: Any
    right: Any
    rank: Any

    def stretch(self, vector: jax.Array) -> jax.Array:
        def along(index: jax.Array, vector: jax.Array) -> jax.Array:
            axis = self.axes[index]
            return vector + (self.factors[index] - 1) * (axis @ vector) * axis

        return jax.lax.fori_loop(0, self.rank, along, vector)


def _as_argument(frame: Gaussian) -> Any:
    root = frame.correlated().root
    if not isinstance(root, LowRankRoot):
        return root
    rank = len(root.axes)
    axes, factors = np.zeros((MAX_RANK, frame.dim)), np.ones(MAX_RANK)
    axes[:rank], factors[:rank] = root.axes, root.factors
    return _PaddedRoot(root.left, axes, factors, root.right, np.int32(rank))


def _quarter_turn_depth(dim: int) -> int:
    """The tree depth at which a draw from a whitened Gaussian has forgotten the last.

    Going on to the U-turn takes twice the gradients, and lands near the mirror image, which
    tells nothing new about a variance.
    """
    typical_step = 1.15 * dim**-0.25
    return max(int(np.ceil(-np.log2(typical_step))) + 1, 2)


def _transitions(
    model: FlatModel,
    capacity: int,
    max_gradients: int,
    start: ParamInfo,
    loc: jax.Array,
    root: jax.Array | _PaddedRoot,
    stride: Stride,
    target_accept: jax.Array,
    short: jax.Array,
    count: jax.Array,
    key: jax.Array,
) -> tuple:
    """Up to `count` draws, adapting the step size unless `target_accept` is zero."""

    def energy_and_gradient(white: jax.Array) -> tuple[jax.Array, jax.Array]:
        if isinstance(root, _PaddedRoot):
            shift = root.left * root.stretch(root.right * white)
            log_p, gradient = model.value_and_grad(loc + shift)
            return -log_p, -root.right * root.stretch(root.left * gradient)
        log_p, gradient = model.value_and_grad(loc + root @ white)
        return -log_p, -gradient @ root

    # NUTS reuses the gradient already traced, in whichever mode the model needs.
    potential = jax.custom_vjp(lambda white: energy_and_gradient(white)[0])
    potential.defvjp(energy_and_gradient, lambda gradient, weight: (weight * gradient,))
    initialise, transition = hmc(potential)
    _, adapt = dual_averaging()
    state = initialise(
        start,
        0,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=(_quarter_turn_depth(model.dim), _MAX_DEPTH),
        rng_key=as_key(key),
    )

    def step(carry: tuple) -> tuple:
        index, state, stride, draws, divergences, gradients = carry
        tuned = state.adapt_state._replace(step_size=jnp.exp(stride.log_size))
        # NumPyro applies the first depth limit to steps before the end of its own warm-up, at 0.
        state = transition(state._replace(i=-short, adapt_state=tuned))
        adapted = Stride(*adapt(target_accept - state.accept_prob, stride))
        stride = jax.tree.map(
            lambda new, old: jnp.where(target_accept > 0, new, old).astype(old.dtype),
            adapted,
            stride,
        )
        draws = draws.at[index].set(jnp.append(state.z, state.potential_energy))
        counts = divergences + state.diverging, gradients + state.num_steps
        return index + 1, state._replace(i=carry[1].i), stride, draws, *counts

    done, _, stride, draws, divergences, gradients = jax.lax.while_loop(
        lambda carry: (carry[0] < count) & (carry[-1] < max_gradients),
        step,
        (0, state, stride, jnp.zeros((capacity, model.dim + 1)), 0, 0),
    )
    return draws, jnp.stack([done, divergences, gradients]), jnp.array(stride)


class Nuts:
    """Runs chains in calls short enough for Ctrl-C to get through."""

    def __init__(
        self, model: FlatModel, workshop: Workshop, density: Callable, gradients_per_call: int
    ) -> None:
        self._density = density
        self._capacity = int(np.clip(2**16 // model.dim, 16, 512))
        self._interrupted = threading.Event()
        z, zero = model.example, np.int32(0)
        root = _as_argument(Gaussian(z, z + 1))
        function = WideFunction(
            partial(_transitions, model, self._capacity, gradients_per_call),
            *(ParamInfo(z, z[0], z), z, root, Stride.of(1.0), z[0], zero, zero, EXAMPLE_KEY),
        )
        self._programs = [Program(function, workshop, [d]) for d in workshop.devices[:NUM_CHAINS]]

    def run(
        self,
        rng: np.random.Generator,
        frame: Gaussian,
        z: np.ndarray,
        stride: Stride,
        count: int,
        *,
        chain: int = 0,
        target_accept: float = 0.0,
        short: bool = False,
        on_draws: Callable[[int], Any] = lambda count: None,
    ) -> Segment:
        """`count` draws from `z` on. A `target_accept` makes them warm-up; `short` cuts paths."""
        draws, log_p, divergences, gradients = [], [], 0, 0
        root = _as_argument(frame)
        while count > 0 and not self._interrupted.is_set():
            value, gradient = self._density(z)
            start = ParamInfo(frame.whiten(z), -value, -frame.pull(gradient))
            options = (
                np.float64(target_accept),
                np.int32(short),
                np.int32(min(count, self._capacity)),
            )
            packed, (done, diverged, spent), state = self._programs[chain % len(self._programs)](
                start, frame.loc, root, stride, *options, random_keys(rng)
            )
            stride = Stride(*state.astype(float))._replace(count=np.int32(state[3]))
            draws.append(frame.colour(packed[:done, :-1]))
            log_p.append(-packed[:done, -1].astype(float))
            z, count = draws[-1][-1], count - int(done)
            divergences, gradients = divergences + int(diverged), gradients + int(spent)
            on_draws(int(done))
        return Segment(np.concatenate(draws), np.concatenate(log_p), divergences, gradients, stride)

    def side_by_side(self, function: Callable, *columns: Iterable) -> list:
        """`map` on threads; compiled code releases the GIL."""
        self._interrupted.clear()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            try:
                return list(pool.map(function, *columns))
            except BaseException:
                self._interrupted.set()
                raise
