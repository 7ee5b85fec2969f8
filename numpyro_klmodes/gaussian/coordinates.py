"""A change of coordinates in which a density is easier to sample."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Coordinates(Protocol):
    """A bijection from white rows, meant to be about standard normal, onto a density's own."""

    def colour(self, white: Any) -> Any: ...

    def whiten(self, z: Any) -> Any: ...

    def log_jacobian(self, white: Any) -> Any:
        """Of `colour`, for each row or as one number for all."""


class Image(NamedTuple):
    """Where white rows land."""

    z: Any
    log_jacobian: Any
    pull_back: Callable  # the gradient of log p at z -> that of log p + log Jacobian at the rows


class SmoothCoordinates(Protocol):
    """Coordinates that NUTS can run in."""

    def image(self, white: Any) -> Image: ...

    def whiten(self, z: Any) -> Any: ...

    def as_argument(self) -> Any:
        """A pytree with `image` in JAX, for one row. Like shapes share one kernel."""
