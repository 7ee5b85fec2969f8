"""Keeps BLAS's threads off the cores that XLA compiles and runs on."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from threadpoolctl import threadpool_limits

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def with_serial_blas(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Idle OpenBLAS threads spin for a while after each of our many small calls."""

    @wraps(function)
    def limited(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with threadpool_limits(1, "blas"):
            return function(*args, **kwargs)

    return limited
