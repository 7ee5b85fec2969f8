"""Argument checks. Each returns its argument in float64, or raises an error that names it."""

import numpy as np
from numpy.typing import ArrayLike


def finite(name: str, value: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be numeric, got {value!r}.") from error
    if not np.all(np.isfinite(array)):
        raise ValueError(f"`{name}` must be finite, got {value!r}.")
    return array


def number(name: str, value: float, low: float, high: float, ends: str = "()") -> float:
    """One number in an interval, whose `ends` are brackets as in mathematics."""
    array = finite(name, value)
    if array.ndim == 0:
        above = array >= low if ends[0] == "[" else array > low
        below = array <= high if ends[1] == "]" else array < high
        if above and below:
            return float(array)
    interval = f"{ends[0]}{low:g}, {high:g}{ends[1]}"
    raise ValueError(f"`{name}` must be one number in {interval}, got {value!r}.")


def weight(value: float) -> float:
    return number("weight", value, 0, 1)


def gaussians(loc: ArrayLike, scale: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Locations and scales, broadcast together."""
    m, s = finite("loc", loc), finite("scale", scale)
    if np.any(s <= 0):
        raise ValueError(f"`scale` must be positive, got {scale!r}.")
    try:
        m, s = np.broadcast_arrays(m, s)
    except ValueError as error:
        raise ValueError(f"`loc` {m.shape} and `scale` {s.shape} must broadcast.") from error
    return m, s


def cholesky(name: str, value: ArrayLike) -> np.ndarray:
    """The lower Cholesky factor of a covariance. A number is a 1 × 1 matrix."""
    cov = np.atleast_2d(finite(name, value))
    if cov.ndim != 2 or cov.shape[0] != cov.shape[1] or cov.size == 0:
        raise ValueError(f"`{name}` must be a square matrix, got shape {np.shape(value)}.")
    try:
        root = np.linalg.cholesky(cov)
    except np.linalg.LinAlgError as error:
        raise ValueError(f"`{name}` must be positive definite.") from error
    # Judged as a correlation, with room for a matrix that was built in float32.
    sd = np.sqrt(np.diag(cov))
    if np.any(np.abs(cov - cov.T) > 1e-5 * np.outer(sd, sd)):
        raise ValueError(f"`{name}` must be symmetric.")
    return root


def mean(name: str, value: ArrayLike, dim: int) -> np.ndarray:
    """A vector of length `dim`. A number stands for every coordinate."""
    array = finite(name, value)
    if array.shape not in [(), (dim,)]:
        raise ValueError(f"`{name}` must be a number or have shape ({dim},), got {array.shape}.")
    return np.broadcast_to(array, (dim,))
