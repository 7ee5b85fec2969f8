"""Whether a traced function is still the same one, data included."""

import gc
import hashlib
import re
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from .jaxprs import is_needed, live_variables

_ADDRESS = re.compile(r"0x[0-9a-f]+")


def fingerprint(jaxpr: Any, outputs: slice = slice(None)) -> str:
    """A hash of the equations and constants behind some outputs. Callbacks are opaque to it."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    results, digest = jaxpr.outvars[outputs], hashlib.sha256()
    live, data = live_variables(jaxpr, results), dict(zip(jaxpr.constvars, consts, strict=False))
    numbers = {var: index for index, var in enumerate(jaxpr.invars)}

    def add(variables: Sequence) -> None:
        for var in variables:
            if isinstance(var, Literal):
                digest.update(_as_bytes(var.val))
                continue
            if var in data:
                digest.update(_as_bytes(data.pop(var)))
            digest.update(
                f"{numbers.setdefault(var, len(numbers))} {var.aval.str_short()}".encode()
            )

    for equation in jaxpr.eqns:
        if is_needed(equation, live):
            add([*equation.invars, *equation.outvars])
            digest.update(f"{equation.primitive.name} {_described(equation.params)}".encode())
    add(results)
    return digest.hexdigest()


def _described(param: Any) -> str:
    if hasattr(param, "eqns"):
        return fingerprint(param)
    if isinstance(param, dict | tuple):
        return ",".join(map(_described, param.items() if isinstance(param, dict) else param))
    return "" if callable(param) else _ADDRESS.sub("", repr(param))


def _as_bytes(value: Any) -> Any:
    value = value[...] if isinstance(value, jax.Ref) else value
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def refresh_captured_arrays() -> None:
    """Let JAX see edits made in place to NumPy arrays that it has traced before.

    It converts each such array once, and serves that copy for as long as any traced function holds
    it. Its table is not exposed, but all the weak references in it share one callback.
    """
    convert, probe = jax._src.dtypes.canonicalize_value, np.zeros(1)
    held = convert(probe)
    for forget in [reference.__callback__ for reference in weakref.getweakrefs(held)]:
        arrays = [each() for each in gc.get_referrers(forget) if type(each) is weakref.ref]
        for array in (each for each in arrays if type(each) is np.ndarray):
            copy = convert(array)
            if _is_stale(copy, array):  # it may be a JAX array's memory, so it is not written to
                forget(weakref.getweakrefs(copy)[0])


def _is_stale(copy: np.ndarray, array: np.ndarray) -> bool:
    if np.may_share_memory(copy, array):
        return False
    with np.errstate(all="ignore"):
        return not np.array_equal(copy, array.astype(copy.dtype), equal_nan=True)
