"""SciPy's L-BFGS, made safe for densities with walls and overflows."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import optimize


class Summit(NamedTuple):
    point: np.ndarray
    value: float
    slope: float  # largest gradient entry


class _Stop(Exception):
    pass


def climb(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    *,
    max_evaluations: int,
    flat: float = 1e-3,
    stop: Callable[[np.ndarray, float], bool] | None = None,
) -> Summit:
    """Maximise until the slope is under `flat` or `stop` holds; return the best point seen."""
    best = Summit(start, -np.inf, np.inf)
    floor, margin, evaluations = -np.inf, 1.0, 0

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, floor, margin, evaluations
        evaluations += 1
        value, gradient = objective(point)
        slope = float(np.abs(gradient).max())
        finite = np.isfinite(value) and slope < 1e100
        if finite and value > best.value:
            best = Summit(point.copy(), float(value), slope)
            if slope < flat or (stop and stop(point, value)):
                raise _Stop
        if evaluations >= max_evaluations or best.value == -np.inf:
            raise _Stop
        if floor == -np.inf:
            floor, margin = value, 1 + slope
        # A line search cannot interpolate with huge or missing values, so compress them.
        if not finite:
            return -floor + margin, np.zeros_like(point)
        if value >= floor:
            return -value, -gradient
        drop = (floor - value) / margin
        return -floor + margin * np.log1p(drop), -gradient / (1 + drop)

    options = {"ftol": 1e-15, "gtol": 0, "maxcor": 20 if start.size < 2000 else 6}
    with suppress(_Stop), np.errstate(all="ignore"):
        while True:  # a fresh start recovers from curvature learned far away
            before, floor = best.value, -np.inf
            optimize.minimize(loss, best.point, jac=True, method="L-BFGS-B", options=options)
            if best.value - before < 1e-6:
                break
    return best
