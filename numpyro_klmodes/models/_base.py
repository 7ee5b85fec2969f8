"""The type that every test posterior has, and the moment algebra they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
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
    def concatenate(cls, parts: Sequence[Pieces]) -> Pieces:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def take(self, index: np.ndarray) -> Pieces:
        return jax.tree.map(lambda array: array[index], self)

    def pooled(self) -> Pieces:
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

    Every function in `klm.models` returns one. Models compare and hash by identity, as functions
    do. Every answer is a float64 NumPy value on the constrained scale.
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
