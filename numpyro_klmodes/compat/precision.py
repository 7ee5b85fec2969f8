"""Runs a function that was traced in the user's precision in float64.

Narrow posteriors and large sums need float64. Tracing the model itself under `jax.enable_x64` is
not safe: float32 constants break loop carries, and JAX remembers the precision at which it saw a
closed-over NumPy array, which would break the user's own later calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from .jaxprs import is_needed, is_ref, is_sharded, live_variables
from .lapack import FACTORISATIONS, bind_in_turn

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_LARGE = 10**6  # elements
_OPAQUE = ("bitcast", "callback", "ffi")  # these mean the very bits, or leave JAX


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return value if value.dtype == dtype else value.astype(dtype)
    return np.asarray(value, dtype)


@dataclass(frozen=True)
class _Interpreter:
    """Evaluates jaxprs with one float type in place of both. Derivatives are already taken."""

    float_type: type

    def dtype(self, dtype: Any) -> Any:
        return np.dtype(self.float_type) if dtype in (np.float32, np.float64) else dtype

    def types(self, avals: Sequence) -> list:
        def converted(aval: Any) -> Any:
            if is_ref(aval):
                return aval.update(inner_aval=aval.inner_aval.update(dtype=self.dtype(aval.dtype)))
            return jax.ShapeDtypeStruct(aval.shape, self.dtype(aval.dtype))

        return list(map(converted, avals))

    def _input(self, var: Any, value: Any) -> Any:
        dtype = self.dtype(var.aval.dtype)
        if not is_ref(var.aval):
            return _cast(value, dtype)
        return jax.new_ref(_cast(value, dtype)) if isinstance(value, np.ndarray) else value

    def evaluate(self, jaxpr: Any, consts: Sequence, args: Sequence) -> list:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        live = live_variables(jaxpr)
        given = zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True)
        values = {var: self._input(var, value) for var, value in given if var in live}

        def read(var: Any, opaque: bool = False) -> Any:
            dtype = var.aval.dtype if opaque else self.dtype(var.aval.dtype)
            value = var.val if isinstance(var, Literal) else values[var]
            return value if is_ref(var.aval) else _cast(value, dtype)

        for equation in jaxpr.eqns:
            if not is_needed(equation, live):
                continue
            primitive, params = equation.primitive, equation.params
            opaque = any(word in primitive.name for word in _OPAQUE)
            inputs = [read(var, opaque) for var in equation.invars]
            if primitive.name in _CALLS:
                inner = params.get("call_jaxpr", params.get("jaxpr"))
                outputs = self.evaluate(inner, getattr(inner, "consts", ()), inputs)
            else:
                params = params if opaque else {k: self._param(v) for k, v in params.items()}
                if primitive.name == "pure_callback":
                    params = {**params, "callback": _or_nan(params)}
                if primitive.name in FACTORISATIONS:
                    outputs = bind_in_turn(primitive, inputs, params)
                else:
                    outputs = primitive.bind(*inputs, **params)
                outputs = outputs if primitive.multiple_results else [outputs]
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _param(self, param: Any) -> Any:
        if isinstance(param, np.dtype):
            return self.dtype(param)
        if hasattr(param, "eqns"):  # the body of a loop, a branch or a scatter
            consts = getattr(param, "consts", ())
            body = jax.make_jaxpr(lambda *args: self.evaluate(param, consts, args))
            traced = body(*self.types([v.aval for v in getattr(param, "jaxpr", param).invars]))
            return traced if hasattr(param, "consts") else traced.jaxpr
        if isinstance(param, tuple) and any(hasattr(item, "eqns") for item in param):
            return jax.tree.map(self._param, param)
        return param


def _or_nan(params: dict) -> Callable:
    """A callback that gives NaN where it would raise, as a solver does at absurd values."""

    def guarded(*args: Any) -> Any:
        try:
            return params["callback"](*args)
        except Exception:
            return [
                np.full(aval.shape, np.nan if aval.dtype.kind in "fc" else 0, aval.dtype)
                for aval in params["result_avals"]
            ]

    return guarded


_DOUBLE = _Interpreter(np.float64)


def evaluate(jaxpr: Any, consts: Sequence, args: Sequence) -> list:
    """In the user's precision, and only as far as the outputs need."""
    return _Interpreter(jax.dtypes.canonicalize_dtype(float).type).evaluate(jaxpr, consts, args)


class WideFunction:
    """A function traced now, to be called with (large constants, *arguments) in float64.

    Large data becomes an argument, so that it is not copied into every compiled program.
    `float_type` is that of the arithmetic inside.
    """

    def __init__(self, function: Callable, *examples: Any, float_type: type = np.float64) -> None:
        self.jaxpr, self._outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
        self._interpreter = _Interpreter(float_type)
        inner = self.jaxpr.jaxpr
        # The user's own mutable arrays are read once, and never written to.
        self._consts = consts = [
            np.array(const[...]) if is_ref(var.aval) else const
            for var, const in zip(inner.constvars, self.jaxpr.consts, strict=True)
        ]
        live = live_variables(inner)
        self._passed = [
            index
            for index, var in enumerate(inner.constvars)
            if var in live
            and not is_ref(var.aval)
            and (np.size(consts[index]) >= _LARGE or is_sharded(consts[index]))
        ]
        self.large_consts = [consts[i] for i in self._passed]
        self.const_types = _DOUBLE.types([inner.constvars[i].aval for i in self._passed])
        structure = jax.tree.structure(examples)
        self.arguments = jax.tree.unflatten(structure, _DOUBLE.types(self.jaxpr.in_avals))

    @staticmethod
    def widen(const: Any) -> Any:
        dtype = _DOUBLE.dtype(const.dtype)
        return const.astype(dtype) if is_sharded(const) else np.array(const, dtype)

    def __call__(self, large_consts: Sequence, *args: Any) -> Any:
        given = dict(zip(self._passed, large_consts, strict=True))
        consts = [given.get(i, const) for i, const in enumerate(self._consts)]
        outputs = self._interpreter.evaluate(self.jaxpr, consts, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self._outputs), outputs)
