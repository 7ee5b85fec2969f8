"""The inputs behind each prediction, and how far they lie from those of the data."""

import inspect
from typing import Any

import numpy as np

from ..effort import DENSE_LIMIT
from ..results.inputs import NewInputs
from .flat import FlatModel

_RIDGE = 1e-12


def inputs_behind(model: FlatModel, arguments: tuple, count: int) -> NewInputs | None:
    """Of an output whose first axis has length `count`."""
    new, old = _tables(model, arguments), _tables(model, (model.args, model.kwargs))
    observed = [np.ravel(value) for value in model.observed.values()]
    names = [
        name
        for name, table in new.items()
        if len(table) == count
        and not (name in old and any(_is_same(old[name].ravel(), y) for y in observed))
    ]
    if not names:
        return None
    values, known = np.hstack([new[n] for n in names]), [old[n] for n in names if n in old]
    is_paired = (
        len({len(table) for table in known}) == 1 and np.hstack(known).shape[1:] == values.shape[1:]
    )
    remoteness = _remoteness(values, np.hstack(known)) if is_paired else np.full(count, np.nan)
    return NewInputs(tuple(names), values, remoteness)


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)


def _tables(model: FlatModel, arguments: tuple) -> dict[str, np.ndarray]:
    """Numeric arguments by name, defaults included, as (index, column)."""
    bound = inspect.signature(model.model, follow_wrapped=False).bind(*arguments[0], **arguments[1])
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if isinstance(value, dict | tuple):
            keys = value if isinstance(value, dict) else range(len(value))
            named |= {f"{name}[{key!r}]": value[key] for key in keys}
        else:
            named[name] = value
    arrays = {n: np.asarray(v) for n, v in named.items() if getattr(v, "ndim", 0) and v.size}
    return {n: 1.0 * v.reshape(len(v), -1) for n, v in arrays.items() if v.dtype.kind in "biuf"}


def _remoteness(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """By each column's range, and by leverage, which also sees across a ridge in the data."""
    new, old = (np.nan_to_num(each.astype(float), posinf=0, neginf=0) for each in (new, old))
    low, high = old.min(axis=0), old.max(axis=0)
    new, old = ((2 * each - low - high) / (high - low).clip(_RIDGE) for each in (new, old))
    found = np.abs(new).max(axis=1)
    if old.shape[1] > min(DENSE_LIMIT, len(old) - 2):
        return found
    precision = np.linalg.inv(np.cov(old, rowvar=False) + _RIDGE * np.eye(old.shape[1]))
    ours, theirs = (
        np.sum(x @ precision * x, axis=1) for x in (new - old.mean(0), old - old.mean(0))
    )
    return np.maximum(found, np.sqrt(ours / max(theirs.max(), _RIDGE))) * (1 - 1e-6)
