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

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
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
    variables = [*jaxpr.constvars, *jaxpr.invars]
    given = zip(variables, [*consts, *args], strict=True)
    values = {var: _cast(value, _wide(var.aval.dtype)) for var, value in given}

    def read(var: Any, opaque: bool = False) -> Any:
        dtype = var.aval.dtype if opaque else _wide(var.aval.dtype)
        return _cast(var.val if isinstance(var, Literal) else values[var], dtype)

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        opaque = any(word in primitive.name for word in _OPAQUE)
        inputs = [read(var, opaque) for var in equation.invars]
        if primitive.name in _CALLS:
            inner = params.get("call_jaxpr", params.get("jaxpr"))
            outputs = _evaluate(inner, getattr(inner, "consts", ()), inputs)
        else:
            params = params if opaque else {k: _wide_param(v) for k, v in params.items()}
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


def lowered_in_float64(function: Callable, *examples: Any) -> Any:
    """Trace `function` as the user would, and lower it with float32 read as float64."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)

    def wide(*args: Any) -> Any:
        outputs = _evaluate(jaxpr, jaxpr.consts, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    arguments = jax.tree.unflatten(jax.tree.structure(examples), _wide_types(jaxpr.in_avals))
    with jax.enable_x64():
        return jax.jit(wide).lower(*arguments)
