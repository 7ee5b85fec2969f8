"""Random keys for compiled programs, from SplitMix64 (Steele, Lea and Flood, 2014).

On a CPU, each use of JAX's default generator compiles to a loop of its own. Together those loops
are a third of NUTS's compile time.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

EXAMPLE_KEY = np.zeros(2, np.uint32)
_GAMMA = 0x9E3779B97F4A7C15  # this and the next are the algorithm's
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
_CHILDREN, _FOLDED = 2**62, 2**63  # where in a key's sequence these begin, clear of its bits


def _outputs(key: jax.Array, positions: jax.Array, offset: int = 0) -> jax.Array:
    """JAX calls this while it lowers a `Program`, so with 64-bit integers enabled."""
    x = positions * np.uint64(_GAMMA) + np.uint64((offset + 1) * _GAMMA % 2**64)
    x += lax.bitcast_convert_type(key, np.uint64)
    for shift, multiplier in _ROUNDS:
        x = (x ^ (x >> shift)) * np.uint64(multiplier)
    return x ^ (x >> 31)


def _positions(shape: Any) -> jax.Array:
    return lax.iota(np.uint64, math.prod(shape)).reshape(shape)


def _as_key_data(state: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(state, np.uint32)


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _as_key_data(seed.astype(np.uint64)),
    split=lambda key, shape: _as_key_data(_outputs(key, _positions(shape), _CHILDREN)),
    random_bits=lambda key, width, shape: _outputs(key, _positions(shape)).astype(f"uint{width}"),
    fold_in=lambda key, data: _as_key_data(_outputs(key, jnp.uint64(data), _FOLDED)),
    name="splitmix64",
    tag="smx",
)


def random_keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Raw key data, which costs no compilation to make. Open it with `as_key`."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def as_key(data: jax.Array, *, for_any_sampler: bool = False) -> jax.Array:
    """Only for use inside a `Program`. JAX's Poisson sampler accepts no key but the default."""
    return jax.random.wrap_key_data(data, impl="threefry2x32" if for_any_sampler else _SPLITMIX)
