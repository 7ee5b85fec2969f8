"""Compiled JAX functions that take and return NumPy arrays, floats in float64."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..adapters.jaxprs import Cost, factorises_in_batches
from ..adapters.precision import WideFunction

_CACHED_ELEMENTS = 2**18  # of a batch's largest intermediate, to stay in cache
_MAX_ELEMENTS = 2**24  # and the most it may take where batching saves passes over the data
_CALL_WORK = 8_000
# Halves compile time; later JAX has neither the option nor the older code generator.
_QUICK_CODEGEN = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_WORTH_SPREADING = 10**6  # work per gradient; under it, launching work on devices costs the most


class Workshop:
    """Compiles the functions of one model, which share a cost and one float64 copy of its data."""

    def __init__(self, cost: Cost) -> None:
        self.cost = cost
        self.devices = jax.local_devices()
        if cost.work < _WORTH_SPREADING:
            with suppress(RuntimeError):  # the user may have turned the CPU backend off
                self.devices = jax.local_devices(backend="cpu")
            self.devices = self.devices[:1]
        self._placed: dict[tuple, tuple[Any, jax.Array]] = {}

    def place(self, const: Any, sharding: Any) -> jax.Array:
        key = id(const), sharding
        if key not in self._placed:  # the original is kept too, so that its id stays its own
            with jax.enable_x64():
                self._placed[key] = const, jax.device_put(WideFunction.widen(const), sharding)
        return self._placed[key][1]


class Program:
    """Traces now, because NumPyro's handler stack is global, and compiles in the background.

    With several `devices`, the first argument's leading axis is sharded over them.
    """

    def __init__(
        self, function: WideFunction, workshop: Workshop, devices: list, effort: int = 1
    ) -> None:
        mesh = Mesh(np.array(devices), ("rows",))
        whole, split = (
            NamedSharding(mesh, PartitionSpec()),
            NamedSharding(mesh, PartitionSpec("rows")),
        )
        shardings = [whole] * (1 + len(function.arguments))
        shardings[1] = split if len(devices) > 1 else whole
        with jax.enable_x64():
            jitted = jax.jit(function, in_shardings=tuple(shardings))
            lowered = jitted.lower(function.const_types, *function.arguments)
        self._consts = [workshop.place(const, whole) for const in function.large_consts]
        compiler = ThreadPoolExecutor(1)
        options = {"xla_backend_optimization_level": effort}
        options |= _QUICK_CODEGEN if workshop.cost.work < _WORTH_SPREADING else {}
        self._compiled = compiler.submit(self._compile, lowered, options)
        compiler.shutdown(wait=False)

    def _compile(self, lowered: Any, options: dict) -> Any:
        with jax.enable_x64():
            return lowered.compile(options)

    def on_device(self, *args: Any) -> Any:
        with jax.enable_x64():
            return self._compiled.result()(self._consts, *args)

    def __call__(self, *args: Any) -> Any:
        return jax.tree.map(np.asarray, self.on_device(*args))


class RowProgram:
    """Applies `function(row, *shared)` to any number of rows, in batches of one compiled size."""

    def __init__(
        self,
        function: Callable,
        row: Any,
        *shared: Any,
        workshop: Workshop,
        max_batch: int = 64,
        effort: int = 1,
    ) -> None:
        cost, devices = workshop.cost, workshop.devices[:max_batch]
        self._size = _batch_size(cost, -(-max_batch // len(devices))) * len(devices)
        batch = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (self._size, *leaf.shape)), row)

        def together(rows: Any, *shared: Any) -> Any:
            return jax.vmap(lambda row: function(row, *shared))(rows)

        def in_turn(rows: Any, *shared: Any) -> Any:
            return jax.lax.map(lambda row: function(row, *shared), rows)

        traced = WideFunction(together, batch, *shared)
        if self._size > 1 and factorises_in_batches(traced.jaxpr, self._size):
            traced = WideFunction(in_turn, batch, *shared)  # or JAX's CPU threads can deadlock
        # Unoptimised code compiles sooner, which pays only if there is little to run.
        effort = 1 if cost.peak > 2000 else effort
        self._program = Program(traced, workshop, devices, effort)

    def __call__(self, rows: Any, *shared: Any) -> Any:
        leaves, structure = jax.tree.flatten(rows)
        count = len(leaves[0])
        results: list[np.ndarray] = []
        for start in range(0, count, self._size):
            stop = min(start + self._size, count)
            picks: Any = slice(start, stop)
            if stop - start < self._size:
                picks = np.minimum(np.arange(start, start + self._size), count - 1)
            batch = jax.tree.unflatten(structure, [leaf[picks] for leaf in leaves])
            outputs, layout = jax.tree.flatten(self._program.on_device(batch, *shared))
            results = results or [np.empty((count, *o.shape[1:]), o.dtype) for o in outputs]
            for result, output in zip(results, outputs, strict=True):
                result[start:stop] = np.asarray(output)[: stop - start]
        return jax.tree.unflatten(layout, results)


def _batch_size(cost: Cost, most: int) -> int:
    """Large enough to hide the cost of a call, and no larger, since short inputs are padded."""
    size = min(_CACHED_ELEMENTS // cost.peak, max(8, most * _CALL_WORK // cost.work))
    if cost.work > 40 * cost.peak:  # mostly matrix products
        size = max(size, min(8, _MAX_ELEMENTS // cost.peak))
    return most if size >= most else 2 ** int(np.log2(max(size, 1)))
