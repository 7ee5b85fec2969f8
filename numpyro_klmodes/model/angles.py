"""Angles on the real line, as `CircularReparam` makes them, whose density repeats every 2π.

A smooth window whose copies sum to one keeps a single turn. It leaves the distribution of the
wrapped angle, and the evidence of one turn, exactly as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

TURN = 2 * np.pi
_EDGE = 0.1  # the scale of the window's logistic edges, in radians


@dataclass(frozen=True)
class Windows:
    coordinates: tuple[int, ...] = ()
    centres: tuple[float, ...] = ()

    def _offsets(self, z: Any) -> Any:
        return z[..., np.array(self.coordinates)] - np.array(self.centres)

    def log_weight(self, z: Any, log_sigmoid: Callable = jax.nn.log_sigmoid) -> Any:
        """Of the chance that logistic noise puts the angle within half a turn of its centre."""
        if not self.coordinates:
            return 0.0
        offsets = self._offsets(z)
        edges = log_sigmoid((np.pi + offsets) / _EDGE) + log_sigmoid((np.pi - offsets) / _EDGE)
        return edges.sum(axis=-1)

    def wrapped(self, z: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """Moved by whole turns to under the windows; to the nearest turn, if there is no `rng`."""
        if not self.coordinates:
            return z
        offsets, z = self._offsets(z), z.copy()
        noise = 0 if rng is None else rng.logistic(0, _EDGE, offsets.shape)
        z[..., self.coordinates] -= TURN * np.round((offsets + noise) / TURN)
        return z
