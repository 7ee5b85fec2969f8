"""Checks of a user's arguments. Each raises a `ValueError` that names the argument."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Shape = tuple[int | str, ...]  # a string names an axis of any positive length

_MAX_ASYMMETRY = 1e-5  # as a correlation, with room for a matrix that was built in float32


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, not {value!r}.")


def as_finite(name: str, value: ArrayLike) -> np.ndarray:
    """A float64 copy, of any shape."""
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be numeric, got {value!r}.") from error
    if not np.all(np.isfinite(array)):
        raise ValueError(f"`{name}` must be finite, got {value!r}.")
    return array


def as_number(name: str, value: float, low: float, high: float = np.inf, ends: str = "()") -> float:
    """One number in an interval, whose `ends` are brackets as in mathematics."""
    array = as_finite(name, value)
    above = array >= low if ends[0] == "[" else array > low
    below = array <= high if ends[1] == "]" else array < high
    if array.ndim or not (above and below):
        interval = f"{ends[0]}{low:g}, {high:g}{ends[1]}"
        raise ValueError(f"`{name}` must be one number in {interval}, got {value!r}.")
    return float(array)


def as_shaped(name: str, value: ArrayLike, shape: Shape) -> np.ndarray:
    """A finite float64 copy, made read-only so that it stays as it was checked."""
    array = as_finite(name, value)
    if array.ndim != len(shape) or not all(
        got > 0 if isinstance(wanted, str) else got == wanted
        for got, wanted in zip(array.shape, shape, strict=True)
    ):
        expected = str(shape).replace("'", "")
        raise ValueError(f"`{name}` must have shape {expected}, got {array.shape}.")
    array.flags.writeable = False
    return array


def as_covariance(name: str, value: ArrayLike, shape: Shape = ("dim", "dim")) -> np.ndarray:
    """As `as_shaped`, and symmetric positive definite in its last two axes."""
    cov = as_shaped(name, value, shape)
    if cov.shape[-1] != cov.shape[-2]:
        raise ValueError(f"`{name}` must be a square matrix, got shape {cov.shape}.")
    try:
        sd = np.linalg.norm(np.linalg.cholesky(cov), axis=-1, keepdims=True)
    except np.linalg.LinAlgError as error:
        raise ValueError(f"`{name}` must be positive definite.") from error
    if np.any(np.abs(cov - cov.mT) > _MAX_ASYMMETRY * sd * sd.mT):
        raise ValueError(f"`{name}` must be symmetric.")
    return cov
