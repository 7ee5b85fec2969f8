"""The target w·N(a, 1) + (1 − w)·N(−a, 1), with its arguments checked once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

from ..arguments import as_number
from ._quadrature import LOG_SQRT_2PI, normal_rule


class Mixture(NamedTuple):
    w: float
    a: float

    @classmethod
    def checked(cls, weight: float, separation: float) -> Mixture:
        w = as_number("weight", weight, 0, 1)
        return cls(w, as_number("separation", separation, 0, ends="[)"))

    @property
    def mean(self) -> float:
        return (2 * self.w - 1) * self.a

    @property
    def variance(self) -> float:
        return 1 + 4 * self.w * (1 - self.w) * self.a**2

    def log_density(self, x: np.ndarray) -> np.ndarray:
        right = np.log(self.w) - (x - self.a) ** 2 / 2
        left = np.log1p(-self.w) - (x + self.a) ** 2 / 2
        return np.logaddexp(right, left) - LOG_SQRT_2PI

    def log_odds(self, loc: ArrayLike, scale: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Offset and slope in z of the log odds that ``loc + scale * z`` came from N(a, 1)."""
        return logit(self.w) + 2 * self.a * np.asarray(loc), 2 * self.a * np.asarray(scale)


def bend(log_odds: np.ndarray) -> np.ndarray:
    """The function b for which −(log p)″ = 1 − a²·b: 1 between the components and 0 far away."""
    return 4 * expit(log_odds) * expit(-log_odds)


def scale_residual(a: float, offset: ArrayLike, scale: ArrayLike) -> np.ndarray:
    """The derivative of KL(q‖p) in s, over s, which by Stein's lemma is E[−(log p)″] − 1/s².

    `offset` is the log odds at the mean of q.
    """
    offset, scale = np.broadcast_arrays(offset, scale)
    slope = 2 * a * scale
    z, weights = normal_rule(offset, slope)
    mean_bend = np.vecdot(weights, bend(offset[..., None] + slope[..., None] * z))
    return 1 - scale**-2 - a**2 * mean_bend


def scale_bracket(a: float) -> tuple[float, float]:
    """`scale_residual` is negative below 1, and positive from 2 + a: E[b] ≤ 2/(a·s·√(2π))."""
    return 0.9, 2 + a
