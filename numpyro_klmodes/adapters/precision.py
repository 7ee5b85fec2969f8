"""Runs a function that was traced in the user's precision in float64.

Narrow posteriors and large sums need float64. Tracing the model itself under `jax.enable_x64` is
not safe: float32 constants break loop carries, and JAX remembers the precision at which it saw a
closed-over NumPy array, which would break the user's own later calls.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from .jaxprs import live_variables
from .lapack import FACTORISATIONS, bind_in_turn

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_LARGE = 10**6  # elements
_OPAQUE = ("bitcast", "callback", "ffi")  # these mean the very bits, or leave JAX


def _wide(dtype: Any) -> Any:
    return np.dtype(np.float64) if dtype == np.float32 else dtype


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return value if value.dtype == dtype else value.astype(dtype)
    return np.asarray(value, dtype)


def _wide_types(avals: Sequence) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(aval.shape, _wide(aval.dtype)) for aval in avals]


def _evaluate(jaxpr: Any, consts: Sequence, args: Sequence) -> list:
    """Evaluate `jaxpr` with float32 read as float64. Derivatives are already taken."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    live = live_variables(jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    given = zip(variables, [*consts, *args], strict=True)
    values = {var: _cast(value, _wide(var.aval.dtype)) for var, value in given if var in live}

    def read(var: Any, opaque: bool = False) -> Any:
        dtype = var.aval.dtype if opaque else _wide(var.aval.dtype)
        return _cast(var.val if isinstance(var, Literal) else values[var], dtype)

    for equation in jaxpr.eqns:
        if live.isdisjoint(equation.outvars):
            continue
        primitive, params = equation.primitive, equation.params
        opaque = any(word in primitive.name for word in _OPAQUE)
        inputs = [read(var, opaque) for var in equation.invars]
        if primitive.name in _CALLS:
            inner = params.get("call_jaxpr", params.get("jaxpr"))
            outputs = _evaluate(inner, getattr(inner, "consts", ()), inputs)
        else:
            params = params if opaque else {k: _wide_param(v) for k, v in params.items()}
            if primitive.name in FACTORISATIONS:
                outputs = bind_in_turn(primitive, inputs, params)
            else:
                outputs = primitive.bind(*inputs, **params)
            outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _wide_param(param: Any) -> Any:
    if isinstance(param, np.dtype):
        return _wide(param)
    if hasattr(param, "eqns"):  # the body of a loop, a branch or a scatter
        consts = getattr(param, "consts", ())
        body = jax.make_jaxpr(lambda *args: _evaluate(param, consts, args))
        traced = body(*_wide_types([var.aval for var in getattr(param, "jaxpr", param).invars]))
        return traced if hasattr(param, "consts") else traced.jaxpr
    if isinstance(param, tuple) and any(hasattr(item, "eqns") for item in param):
        return jax.tree.map(_wide_param, param)
    return param


class WideFunction:
    """A function traced now, to be called with (large constants, *arguments) in float64.

    Large data becomes an argument, so that it is not copied into every compiled program.
    """

    def __init__(self, function: Callable, *examples: Any) -> None:
        self.jaxpr, self._outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
        inner, consts = self.jaxpr.jaxpr, self.jaxpr.consts
        live = live_variables(inner)
        large = [i for i, const in enumerate(consts) if np.size(const) >= _LARGE]
        self._passed = [i for i in large if inner.constvars[i] in live]
        self.large_consts = [consts[i] for i in self._passed]
        self.const_types = _wide_types([inner.constvars[i].aval for i in self._passed])
        structure = jax.tree.structure(examples)
        self.arguments = jax.tree.unflatten(structure, _wide_types(self.jaxpr.in_avals))

    @staticmethod
    def widen(const: Any) -> np.ndarray:
        return np.asarray(const, _wide(const.dtype))

    def __call__(self, large_consts: Sequence, *args: Any) -> Any:
        given = dict(zip(self._passed, large_consts, strict=True))
        consts = [given.get(i, const) for i, const in enumerate(self.jaxpr.consts)]
        outputs = _evaluate(self.jaxpr, consts, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self._outputs), outputs)
