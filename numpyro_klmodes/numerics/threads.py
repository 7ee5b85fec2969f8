"""What every public call holds while it runs."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from threadpoolctl import threadpool_limits

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_TURN = threading.RLock()


def exclusive(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Calls take turns, since NumPyro's handler stack and BLAS's thread count are process-wide.

    BLAS gets one thread, as its idle ones spin on the cores that XLA compiles and runs on.
    """

    @wraps(function)
    def in_turn(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _TURN, threadpool_limits(1, "blas"):
            return function(*args, **kwargs)

    return in_turn
