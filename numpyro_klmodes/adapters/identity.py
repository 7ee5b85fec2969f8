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
    it. Its table is not exposed, but it refers to each original weakly, and so they can be found.
    """
    weak = (reference() for reference in gc.get_objects() if type(reference) is weakref.ref)
    for array in [each for each in weak if type(each) is np.ndarray]:
        if array.dtype.kind in "iuf" and array.dtype.itemsize == 8:  # others are not copied
            _forget_if_stale(array)


def _forget_if_stale(array: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        copy = jax._src.dtypes.canonicalize_value(array)
        if np.array_equal(copy, array.astype(copy.dtype, copy=False), equal_nan=True):
            return
    # The copy may be the memory of a JAX array, so it is left alone and only its entry is dropped.
    for reference in weakref.getweakrefs(copy):
        if reference.__callback__:
            reference.__callback__(reference)
