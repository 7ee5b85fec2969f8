"""A hyperbola for each of thousands of coordinates, which gives it a mean, an sd and a skew."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from ..gaussian.coordinates import Image
from .hinges import namespace

_WIDTH, _STEEPEST = 2.0, 0.9  # of the bend, in sds; and its tilt, which must stay under 1


class Skews(NamedTuple):
    """loc + scale · (white + tilt · √(white² + width²))."""

    loc: Any
    scale: Any
    tilt: Any

    @classmethod
    def with_moments(cls, mean: np.ndarray, sd: np.ndarray, skew: np.ndarray) -> Self:
        """With as much of the skew as it can have."""
        nodes, weights = special.roots_hermitenorm(60)
        weights, tilts = weights / weights.sum(), np.linspace(-_STEEPEST, _STEEPEST, 201)
        bend = np.hypot(nodes, _WIDTH)
        centre, variance = weights @ bend, np.cov(bend, aweights=weights, bias=True)
        skews = (nodes + tilts[:, None] * (bend - centre)) ** 3 @ weights
        tilt = np.interp(skew, skews / (1 + tilts**2 * variance) ** 1.5, tilts)
        scale = sd / np.sqrt(1 + tilt**2 * variance)
        return cls(mean - scale * tilt * centre, scale, tilt)

    def image(self, white: Any) -> Image:
        xp = namespace(white)
        bend = xp.sqrt(white**2 + _WIDTH**2)
        slope = 1 + self.tilt * white / bend

        def pull_back(gradient: Any) -> Any:
            return gradient * self.scale * slope + self.tilt * _WIDTH**2 / bend**3 / slope

        z = self.loc + self.scale * (white + self.tilt * bend)
        return Image(z, xp.sum(xp.log(self.scale * slope), axis=-1), pull_back)

    def whiten(self, z: Any) -> Any:
        y, rest = (z - self.loc) / self.scale, 1 - self.tilt**2
        return (y - self.tilt * namespace(z).sqrt(y**2 + rest * _WIDTH**2)) / rest

    def as_argument(self) -> Self:
        return self
