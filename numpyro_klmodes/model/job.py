"""What every step of one public call shares."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import jax
import numpy as np
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from .density import Density
from .quantities import Quantities

_TURN = threading.RLock()


@dataclass(frozen=True)
class Job:
    density: Density
    rng: np.random.Generator
    fold_relabellings: bool = True
    progress_bar: bool = False
    question: Quantities | None = None  # or else every site

    @property
    def asked(self) -> Quantities:
        return self.question or self.density.kept(
            "every site", True, lambda: Quantities(self.density)
        )

    def progress(self, description: str, unit: str, total: int | None = None) -> tqdm:
        """A bar that appears only if its stage takes a while, and clears itself afterwards."""
        options = {"disable": not self.progress_bar, "delay": 1.0, "leave": False}
        return tqdm(desc=description, unit=f" {unit}", total=total, **options)


def generator_from(rng_key: Any) -> np.random.Generator:
    """The source of all randomness in one call. An integer n stands for `jax.random.key(n)`."""
    kind = getattr(getattr(rng_key, "dtype", None), "kind", "")
    try:
        if type(rng_key) is int or (kind in ("i", "u") and not rng_key.shape):
            rng_key = jax.random.key(rng_key)
        is_raw = kind == "u" and rng_key.dtype == np.uint32  # of any generator
        words = np.asarray(rng_key if is_raw else jax.random.key_data(rng_key))
    except OverflowError:
        raise ValueError(f"rng_key is {rng_key}, but a seed must fit into 64 bits.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise TypeError(
            f"rng_key, the first argument, must be a JAX key such as jax.random.key(0), "
            f"not a {type(rng_key).__name__}."
        ) from error
    if words.ndim != 1:
        raise ValueError(f"rng_key must be one key, not a batch of shape {words.shape[:-1]}.")
    return np.random.default_rng(words)


def one_at_a_time[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Calls take turns, since NumPyro's handler stack and BLAS's thread count are process-wide.

    BLAS gets one thread, as its idle ones spin on the cores that XLA compiles and runs on.
    """

    @wraps(function)
    def in_turn(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _TURN, threadpool_limits(1, "blas"):
            return function(*args, **kwargs)

    return in_turn
