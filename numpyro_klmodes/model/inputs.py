"""Checks and conversions of what the user passes in."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd


@contextmanager
def naming_the_data(args: tuple, kwargs: dict, role: str = "model") -> Iterator[None]:
    """NumPyro refuses an empty plate with a bare assertion."""
    try:
        yield
    except AssertionError as error:
        if "size of plate" not in str(error):
            raise
        given = {f"{role}_args[{index}]": value for index, value in enumerate(args)}
        given |= {f"{role}_kwargs[{name!r}]": value for name, value in kwargs.items()}
        empty = [name for name, value in given.items() if 0 in getattr(value, "shape", ())]
        raise ValueError(
            "model has a plate of size 0, which NumPyro cannot run: "
            + (f"{empty[0]} is empty." if empty else "are its data empty?")
        ) from error


def checked_arguments(
    model: Any, args: Any, kwargs: Any, role: str = "model"
) -> tuple[tuple, dict]:
    """`role` begins the names of the two arguments, as in `model_args`."""
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"{role}_args must be a tuple, not a {type(args).__name__}. "
            f"Write {role}_args=(x,) for one argument, and pass keywords as {role}_kwargs."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"{role}_kwargs must be a dict, not a {type(kwargs).__name__}.")
    try:
        inspect.signature(model, follow_wrapped=False).bind(*args, **(kwargs or {}))
    except TypeError as error:
        raise TypeError(f"{role}_args and {role}_kwargs do not fit the model: {error}.") from None
    return tuple(args), dict(kwargs or {})


def _is_number_list(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, Number) or _is_number_list(item) for item in value)
    )


def as_jax_arrays(tree: Any) -> Any:
    """Turn numeric pandas objects, NumPy arrays and lists of numbers into JAX arrays."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, pd.Series | pd.DataFrame | np.ndarray | list):
            array = np.asarray(leaf)
            if array.dtype.kind in "biuf":
                return jax.device_put(array)
        return leaf

    return _map_leaves(convert, tree)


def snapshot(tree: Any) -> Any:
    """Copy the mutable arrays, which the user may overwrite while a result still needs them."""
    mutable = np.ndarray | pd.Series | pd.DataFrame | list
    return _map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, mutable) else leaf, tree)


def other_data(tree: Any) -> Any:
    """With other numbers in every array, and as many distinct ones, which may set a shape."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, pd.DataFrame):
            return leaf.apply(changed)
        if isinstance(leaf, list):
            return changed(np.asarray(leaf)).tolist()
        if not getattr(leaf, "shape", ()):
            return leaf
        if isinstance(leaf, pd.Series):
            return leaf / 2 + 0.3 if is_float(leaf) else leaf[::-1].set_axis(leaf.index)
        return leaf / 2 + 0.3 if is_float(leaf) else leaf[::-1]

    return _map_leaves(changed, tree)


def same_values(first: Any, second: Any) -> bool:
    layout: Any
    (ours, layout), (theirs, other_layout) = (jax.tree.flatten(tree) for tree in (first, second))
    return layout == other_layout and all(
        a is b or np.array_equal(a, b, equal_nan=is_float(a) and is_float(b))
        for a, b in zip(ours, theirs, strict=True)
    )


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or getattr(getattr(leaf, "dtype", None), "kind", "") == "f"


def has_nan(tree: Any) -> bool:
    tables = jax.tree.leaves(tree)
    return any(np.any(pd.isna(np.asarray(t))) for t in tables if is_float(t) or hasattr(t, "isna"))


def all_float(tree: Any) -> bool:
    return all(map(is_float, jax.tree.leaves(tree)))


def as_float64(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.array(leaf, float) if is_float(leaf) else leaf, tree)


def in_user_precision(params: Mapping) -> dict[str, Any]:
    dtype = jnp.result_type(float)
    return jax.tree.map(
        lambda leaf: jax.device_put(np.asarray(leaf, dtype)) if is_float(leaf) else leaf,
        dict(params),
    )


def _map_leaves(function: Any, tree: Any) -> Any:
    """`jax.tree.map`, except that dicts keep their order, on which a model may rely."""

    def visit(node: Any) -> Any:
        if type(node) is dict:
            return {key: _map_leaves(function, value) for key, value in node.items()}
        return function(node)

    return jax.tree.map(visit, tree, is_leaf=lambda n: type(n) is dict or _is_number_list(n))
