"""A change of coordinates in which a density is easier to sample."""

from typing import Any, Protocol


class Coordinates(Protocol):
    """A bijection from white rows, meant to be about standard normal, onto a density's own."""

    def colour(self, white: Any) -> Any: ...

    def whiten(self, z: Any) -> Any: ...

    def log_jacobian(self, white: Any) -> Any:
        """Of `colour`, for each row or as one number for all."""


class SmoothCoordinates(Coordinates, Protocol):
    """Coordinates that NUTS can run in."""

    def pull_back(self, white: Any, gradient: Any) -> Any:
        """The gradient of log p + log Jacobian at `white`, from that of log p at its image."""

    def as_argument(self) -> Any:
        """A pytree with these methods, `whiten` aside, in JAX. Like shapes share one kernel."""
