"""Draws with their gradients, and the one measure by which maps are compared on them."""

from typing import NamedTuple

import numpy as np

from .. import effort
from ..gaussian.fit import Target
from ..gaussian.matching import matched
from .stages import Stages

NO_DRIVERS = np.zeros(0, int)
CLEARLY = 0.8  # a misfit relative to that of a simpler map, under which the richer one is kept
_HELD_OUT, _RUN = 4, 10  # one run of draws in so many measures what the others fitted
_COUNTED = 0.98  # the quantile at which single draws stop adding to a misfit


class Cloud(NamedTuple):
    """Draws, chain after chain, and the log density's gradients at them."""

    z: np.ndarray
    gradients: np.ndarray

    @classmethod
    def of(cls, target: Target, z: np.ndarray) -> Cloud:
        z = z[:: -(-len(z) // effort.TRANSPORT_DRAWS(target))]
        with np.errstate(all="ignore"):
            return cls(z, target.with_gradients(z)[1]).finite()

    def finite(self) -> Cloud:
        return self.rows((np.abs(self.z) + np.abs(self.gradients)).max(axis=1) < 1e100)

    def rows(self, keep: np.ndarray | slice) -> Cloud:
        return Cloud(self.z[keep], self.gradients[keep])

    def columns(self, keep: np.ndarray) -> Cloud:
        return Cloud(self.z[:, keep], self.gradients[:, keep])

    def inside(self, stages: Stages) -> Cloud:
        with np.errstate(all="ignore"):
            white = stages.whiten(self.z)
            return Cloud(white, stages.image(white).pull_back(self.gradients))

    def split(self) -> tuple[Cloud, Cloud]:
        """In runs, since neighbours in a chain are alike."""
        is_held = np.arange(len(self.z)) // _RUN % _HELD_OUT == 0
        return self.rows(~is_held), self.rows(is_held)

    def joined(self, other: Cloud) -> Cloud:
        return Cloud(*map(np.concatenate, zip(self, other, strict=True)))

    def departure(self) -> float:
        """The Fisher divergence from a standard normal, which is what NUTS will feel."""
        with np.errstate(all="ignore"):
            squares = np.fmin(np.sum((self.z + self.gradients) ** 2, axis=1), 1e100)
        return float(np.mean(squares.clip(max=np.quantile(squares, _COUNTED))))


def misfit(fitted: Cloud, held: Cloud, drivers: np.ndarray = NO_DRIVERS) -> float:
    """The departure of `held` from the best Gaussian for `fitted`, given the drivers."""
    if len(fitted.finite().z) < len(fitted.z):
        return np.inf
    with np.errstate(all="ignore"):
        frame = matched(*fitted, drivers)
    rest = np.setdiff1d(np.arange(frame.dim), drivers)
    return held.inside(Stages((frame,))).columns(rest).departure()
