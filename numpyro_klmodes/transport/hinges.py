"""What curves on single coordinates are built from. The same code runs in NumPy and in JAX."""

from typing import Any

import numpy as np


def namespace(array: Any) -> Any:
    return array.__array_namespace__()


def hinges(x: Any, knots: Any, widths: Any) -> tuple[Any, Any]:
    """max(x − knot, 0) rounded over `widths`, and its slope, along a new last axis."""
    xp, past = namespace(x), (x[..., None] - knots) / widths
    return widths * xp.logaddexp(past, 0.0), (1 + xp.tanh(past / 2)) / 2


def places_of(columns: np.ndarray, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns, and where each coordinate is among all of them followed by those."""
    places = np.arange(dim)
    places[columns] = dim + np.arange(len(columns))
    return columns.astype(np.int32), places.astype(np.int32)


def with_columns(rows: Any, places: Any, new: Any) -> Any:
    return namespace(rows).concat([rows, new], axis=-1)[..., places]
