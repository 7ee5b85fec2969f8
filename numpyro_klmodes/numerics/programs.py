"""Compiled JAX functions that take and return NumPy arrays, floats in float64."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from ..adapters.jaxprs import Cost
from ..adapters.precision import lowered_in_float64

_BATCH_ELEMENTS = 2**18  # keeps a batch's intermediates in cache
_CALL_WORK = 8_000


class Program:
    """Traces now, because NumPyro's handler stack is global, and compiles in the background."""

    def __init__(self, function: Callable, *examples: Any, effort: int = 1) -> None:
        lowered = lowered_in_float64(function, *examples)
        compiler = ThreadPoolExecutor(1)
        self._compiled = compiler.submit(self._compile, lowered, effort)
        compiler.shutdown(wait=False)

    def _compile(self, lowered: Any, effort: int) -> Any:
        with jax.enable_x64():
            return lowered.compile({"xla_backend_optimization_level": effort})

    def on_device(self, *args: Any) -> Any:
        with jax.enable_x64():
            return self._compiled.result()(*args)

    def __call__(self, *args: Any) -> Any:
        return jax.tree.map(np.asarray, self.on_device(*args))


def over_rows(function: Callable, cost: Cost) -> Callable:
    """Map over the leading axis of one argument."""
    if cost.uses_lapack:  # several vmapped factorisations can deadlock JAX's CPU thread pool
        return lambda rows: jax.lax.map(function, rows)
    return jax.vmap(function)


class RowProgram:
    """Applies `function(row, *shared)` to any number of rows, in batches of one compiled size."""

    def __init__(
        self,
        function: Callable,
        row: Any,
        *shared: Any,
        cost: Cost,
        max_batch: int = 64,
        effort: int = 1,
    ) -> None:
        # Large enough to hide the cost of a call, and no larger, since short inputs are padded.
        size = min(_BATCH_ELEMENTS // cost.peak, max(8, max_batch * _CALL_WORK // cost.work))
        self._size = size = max_batch if size >= max_batch else 2 ** int(np.log2(max(size, 1)))
        batch = jax.tree.map(lambda leaf: np.zeros((size, *leaf.shape), leaf.dtype), row)

        def batched(rows: Any, *shared: Any) -> Any:
            return over_rows(lambda row: function(row, *shared), cost)(rows)

        self._program = Program(batched, batch, *shared, effort=effort)

    def __call__(self, rows: Any, *shared: Any) -> Any:
        leaves, structure = jax.tree.flatten(rows)
        count = len(leaves[0])
        results: list[np.ndarray] = []
        for start in range(0, count, self._size):
            stop = min(start + self._size, count)
            picks = np.minimum(np.arange(start, start + self._size), count - 1)
            batch = jax.tree.unflatten(structure, [leaf[picks] for leaf in leaves])
            outputs, layout = jax.tree.flatten(self._program.on_device(batch, *shared))
            results = results or [np.empty((count, *o.shape[1:]), o.dtype) for o in outputs]
            for result, output in zip(results, outputs, strict=True):
                result[start:stop] = np.asarray(output)[: stop - start]
        return jax.tree.unflatten(layout, results)


def random_keys(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Raw key data, which costs no compilation to make. Open it with `as_key`."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def as_key(data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


EXAMPLE_KEY = np.zeros(2, np.uint32)
