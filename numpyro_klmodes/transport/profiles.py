"""Where one coordinate's mass lies, found without the sampler, so that it can be held to that."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from ..gaussian.fit import Target
from ..montecarlo import effective_size

_SLIDE, _SLID_DRAWS = np.sinh(np.linspace(-4.2, 4.2, 57)), 5  # out to 33 sds
_EDGES = np.array([0.0, 0.002, 0.01])  # shares of the draws, at which tails are compared
_TOO_SELDOM, _NOTABLE = 1.8, 0.003  # a tail's mass over its share of the draws; and the excess
_UNLUCKY = 12.0  # effective draws, all of which chance might have kept out of a tail


class Profile(NamedTuple):
    """How much of the mass, at least, lies at each value of one coordinate."""

    coordinate: int
    values: np.ndarray
    masses: np.ndarray

    @classmethod
    def of(cls, coordinate: int, values: Any, log_densities: Any, log_mass: float) -> Self:
        """`log_mass` is the whole, as far as it is known."""
        grid, cell = np.linspace(values[0], values[-1], 2000, retstep=True)
        log_masses = np.interp(grid, values, log_densities) + np.log(cell)
        return cls(
            coordinate, grid, np.exp(log_masses - np.fmax(log_mass, special.logsumexp(log_masses)))
        )

    def unvisited(self, z: np.ndarray) -> float:
        """The share in a tail that the draws `z` have far too seldom been in, or else zero."""
        own = z[:, self.coordinate]
        cuts = np.quantile(own, [_EDGES, 1 - _EDGES])
        tails = (
            np.array([self.values < cuts[0, :, None], self.values > cuts[1, :, None]]) @ self.masses
        )
        luck = max(_UNLUCKY / effective_size(own[None])[0], _NOTABLE)
        return float(np.max(tails * (tails > _TOO_SELDOM * _EDGES + luck)))


def slide(target: Target, z: np.ndarray, coordinate: int) -> Profile | None:
    """From the coordinate's conditional densities at a few draws, which suffice for no driver."""
    own, some = z[:, coordinate], z[:: max(len(z) // _SLID_DRAWS, 1)][:_SLID_DRAWS]
    values = np.median(own) + own.std() * _SLIDE
    rows = np.repeat(some[:, None], len(values), axis=1)
    rows[:, :, coordinate] = values
    with np.errstate(all="ignore"):
        log_p = target.log_density(np.concatenate(rows)).reshape(rows.shape[:2]).clip(-1e300)
        log_p -= special.logsumexp(log_p, axis=1, b=np.gradient(values), keepdims=True)
    return Profile.of(coordinate, values, np.median(log_p, axis=0), 0.0) if own.std() else None
