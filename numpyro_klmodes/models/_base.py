"""The type that every test posterior has, and the moment algebra they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax


class Pieces(NamedTuple):
    """Parts that add up to an unnormalised posterior: modes, components or quadrature nodes.

    The first axis of every array runs over the parts.
    """

    log_mass: np.ndarray
    mean: dict[str, np.ndarray]
    variance: dict[str, np.ndarray]

    @classmethod
    def concatenate(cls, parts: Sequence["Pieces"]) -> "Pieces":
        """Put several sets of parts one after another."""
        sites = parts[0].mean
        return cls(
            np.concatenate([part.log_mass for part in parts]),
            {site: np.concatenate([part.mean[site] for part in parts]) for site in sites},
            {site: np.concatenate([part.variance[site] for part in parts]) for site in sites},
        )

    def take(self, index: np.ndarray) -> "Pieces":
        """Select or reorder parts."""
        return Pieces(
            self.log_mass[index],
            {site: value[index] for site, value in self.mean.items()},
            {site: value[index] for site, value in self.variance.items()},
        )

    def pooled(self) -> "Pieces":
        """Merge all parts into one, by the law of total variance."""
        weights = softmax(self.log_mass)[None]
        mean = {site: np.tensordot(weights, value, 1) for site, value in self.mean.items()}
        variance = {
            site: np.tensordot(weights, value + (self.mean[site] - mean[site]) ** 2, 1)
            for site, value in self.variance.items()
        }
        return Pieces(logsumexp(self.log_mass, keepdims=True), mean, variance)


@dataclass(frozen=True, eq=False)
class ExactModel(ABC):
    """A NumPyro model, callable with no arguments, that knows its own posterior.

    Models compare and hash by identity, as functions do. Every answer is a float64 NumPy value on
    the constrained scale.
    """

    @abstractmethod
    def __call__(self) -> None:
        """Run the model's NumPyro statements.

        Hand JAX a copy of any stored array. It remembers the precision at which it first traced a
        NumPy constant, by identity, and then fails to compile that array at the other precision.
        """

    @abstractmethod
    def _solve(self) -> Pieces:
        """Compute one piece per mode, in any order."""

    @cached_property
    def _modes(self) -> Pieces:
        modes = self._solve()
        return modes.take(np.argsort(-modes.log_mass, kind="stable"))

    @property
    def mean(self) -> dict[str, np.ndarray]:
        """Posterior mean of each latent and deterministic site."""
        return {site: value[0, ...] for site, value in self._modes.pooled().mean.items()}

    @property
    def sd(self) -> dict[str, np.ndarray]:
        """Posterior standard deviation of each latent and deterministic site."""
        variance = self._modes.pooled().variance
        return {site: np.sqrt(value)[0, ...] for site, value in variance.items()}

    @property
    def mode_masses(self) -> np.ndarray:
        """Posterior mass of each mode, heaviest first."""
        return softmax(self._modes.log_mass)

    @property
    def mode_means(self) -> dict[str, np.ndarray]:
        """Mean of each site within each mode: ``(mode, ...)``, in the order of `mode_masses`."""
        return {site: value.copy() for site, value in self._modes.mean.items()}

    @property
    def log_evidence(self) -> float:
        """Log of the integral of the model's joint density over its latent sites."""
        return float(logsumexp(self._modes.log_mass))


def check_integer(name: str, value: int, minimum: int) -> int:
    """Return `value` as an int, or raise if it is not an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, got {value!r}.")
    return int(value)
