"""Compiled JAX functions that take and return NumPy arrays, floats in float64."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..compat.jaxprs import Cost, cost_of, is_sharded
from ..compat.precision import WideFunction
from ..effort import COSTLY

_CACHED_ELEMENTS = 2**18  # of a batch's largest intermediate, to stay in cache
_MAX_ELEMENTS = 2**24  # and the most it may take where batching saves passes over the data
_CALL_WORK = 8_000  # that takes as long as making a call
_WORTH_A_THREAD = 300_000  # work in one batch


class Compiler:
    """Compiles the functions of one model, which share a cost and one float64 copy of its data."""

    def __init__(self, cost: Cost, resists_batching: bool, mesh: Mesh | None = None) -> None:
        """On the user's `mesh`, the data stay as they are sharded, and batches are not."""
        self.cost, self.resists_batching, self.mesh = cost, resists_batching, mesh
        self.devices = jax.local_devices()
        if cost.work < COSTLY:  # launching work on devices would cost the most
            with suppress(RuntimeError):  # the user may have turned the CPU backend off
                self.devices = jax.local_devices(backend="cpu")
        self.devices = self.devices[: 1 if mesh or cost.work < COSTLY else None]
        # Two programs that wait for each other's shards would deadlock.
        self.turn = threading.Lock() if mesh else None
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
        self, function: WideFunction, compiler: Compiler, devices: list, effort: int = 1
    ) -> None:
        mesh = compiler.mesh or Mesh(np.array(devices), ("rows",))
        whole = NamedSharding(mesh, PartitionSpec())
        consts: list = function.large_consts
        held = [const.sharding if is_sharded(const) else whole for const in consts]
        shardings: list = [held, *[whole] * len(function.arguments)]
        shardings[1] = NamedSharding(mesh, PartitionSpec("rows")) if len(devices) > 1 else whole
        with jax.enable_x64():
            jitted = jax.jit(function, in_shardings=tuple(shardings))
            lowered = jitted.lower(function.const_types, *function.arguments)
        self.output_types = lowered.out_info
        self._consts = list(map(compiler.place, consts, held, strict=True))
        self._turn = compiler.turn
        thread = ThreadPoolExecutor(1)
        options = {"xla_backend_optimization_level": effort}
        self._compiled = thread.submit(self._compile, lowered, options)
        thread.shutdown(wait=False)

    def _compile(self, lowered: Any, options: dict) -> Any:
        with jax.enable_x64():
            return lowered.compile(options)

    def on_device(self, *args: Any) -> Any:
        with jax.enable_x64():
            if self._turn is None:
                return self._compiled.result()(self._consts, *args)
            with self._turn:
                return jax.block_until_ready(self._compiled.result()(self._consts, *args))

    def __call__(self, *args: Any) -> Any:
        return jax.tree.map(np.asarray, self.on_device(*args))


class RowProgram:
    """Applies `function(row, *shared)` to any number of rows, in batches of one compiled size.

    A function with a `width`, the numbers in one row, is expected to skip the model's likelihood.
    Any other evaluates it `steps` times.
    """

    def __init__(
        self,
        function: Callable,
        row: Any,
        *shared: Any,
        compiler: Compiler,
        max_batch: int = 64,
        width: int | None = None,
        steps: int = 1,
        float_type: type = np.float64,
    ) -> None:
        cost, in_turn = compiler.cost, compiler.resists_batching
        devices = compiler.devices[: 1 if in_turn else max_batch]

        def size_for(cost: Cost) -> int:
            return _batch_size(cost, -(-max_batch // len(devices))) * len(devices)

        def batched(rows: Any, *shared: Any) -> Any:
            def one(row: Any) -> Any:
                return function(row, *shared)

            if not in_turn:
                with suppress(NotImplementedError):  # a callback in a guide or in `derived`
                    return jax.vmap(one)(rows)
            return jax.lax.map(one, rows)

        def trace(size: int) -> WideFunction:
            self._size = size
            batch = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (size, *leaf.shape)), row)
            return WideFunction(batched, batch, *shared, float_type=float_type)

        traced = trace(size_for(replace(cost, work=width, peak=width) if width else cost))
        if width:
            cost = cost_of(traced.jaxpr)
            cost = replace(cost, work=cost.work // self._size + 1, peak=cost.peak // self._size + 1)
            if cost.peak * self._size > 8 * _CACHED_ELEMENTS:
                traced = trace(min(size_for(cost), self._size))
        # Unoptimised code compiles sooner, which pays only if there is little to run.
        self._program = Program(traced, compiler, devices, int(not width or cost.peak > 100))
        self._threads = 1 if len(devices) > 1 else _thread_count(cost, self._size, steps)

    def __call__(self, rows: Any, *shared: Any) -> Any:
        leaves, structure = jax.tree.flatten(rows)
        count, size = len(leaves[0]), self._size
        outputs, layout = jax.tree.flatten(self._program.output_types)
        results = [np.empty((count, *output.shape[1:]), output.dtype) for output in outputs]
        starts = iter(range(0, count, size))

        def work() -> None:
            try:
                for start in starts:
                    stop = min(start + size, count)
                    picks: Any = slice(start, stop)
                    if stop - start < size:
                        picks = np.minimum(np.arange(start, start + size), count - 1)
                    batch = jax.tree.unflatten(structure, [leaf[picks] for leaf in leaves])
                    outputs = jax.tree.leaves(self._program.on_device(batch, *shared))
                    for result, output in zip(results, outputs, strict=True):
                        result[start:stop] = np.asarray(output)[: stop - start]
            finally:
                deque(starts, 0)  # after Ctrl-C, leave the other threads nothing to do

        helpers = min(self._threads, -(-count // size)) - 1
        if helpers > 0:
            with ThreadPoolExecutor(helpers) as pool:
                others = [pool.submit(work) for _ in range(helpers)]
                work()
            for other in others:
                other.result()
        else:
            work()
        return jax.tree.unflatten(layout, results)


def _thread_count(cost: Cost, size: int, steps: int) -> int:
    """XLA splits up only a large batch, so smaller ones go side by side."""
    elements, work = cost.peak * size, cost.work * size * steps
    if work < _WORTH_A_THREAD or elements > 4 * _CACHED_ELEMENTS:
        return 1
    return min(_MAX_ELEMENTS // elements, os.cpu_count() or 1)


def _batch_size(cost: Cost, most: int) -> int:
    """Large enough to hide the cost of a call, and no larger, since short inputs are padded."""
    size = min(_CACHED_ELEMENTS // cost.peak, max(8, most * _CALL_WORK // cost.work))
    if cost.work > 40 * cost.peak:  # mostly matrix products
        size = max(size, min(8, _MAX_ELEMENTS // cost.peak))
    return most if size >= most else 2 ** int(np.log2(max(size, 1)))
