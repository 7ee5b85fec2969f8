"""Mixtures of Gaussians, and their maximum-likelihood fit to draws."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from .moments import moments_of
from .storage import Dense, Diagonal, Gaussian

_EM_WORK = 2e10  # multiplications


@dataclass(frozen=True)
class Mixture:
    weights: np.ndarray
    components: tuple[Gaussian, ...]

    @classmethod
    def joined(cls, weights: np.ndarray, parts: list[Mixture]) -> Mixture:
        shares = [weight * part.weights for weight, part in zip(weights, parts, strict=True)]
        return cls(np.concatenate(shares), tuple(c for part in parts for c in part.components))

    def log_terms(self, z: np.ndarray) -> np.ndarray:
        return np.array([c.log_density(z) for c in self.components]) + np.log(self.weights)[:, None]

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return special.logsumexp(self.log_terms(z), axis=0)

    def score(self, z: np.ndarray) -> np.ndarray:
        shares = special.softmax(self.log_terms(z), axis=0)[..., None]
        return np.sum(
            [s * c.score(z) for s, c in zip(shares, self.components, strict=True)], axis=0
        )

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        counts = rng.multinomial(count, self.weights / self.weights.sum())
        parts = [c.sample(rng, n) for c, n in zip(self.components, counts, strict=True)]
        return rng.permutation(np.concatenate(parts))


def single(gaussian: Gaussian) -> Mixture:
    return Mixture(np.ones(1), (gaussian,))


def fit_mixture(z: np.ndarray, count: int, correlated: bool = True) -> Mixture:
    """Expectation-maximisation, from slices across the direction in which the draws are skewed."""
    frame = moments_of(z, correlated=correlated)
    if count == 1:
        return single(frame)
    white = frame.whiten(z)
    skew = white.T @ np.sum(white**2, axis=1)
    slices = np.argsort(np.argsort(white @ skew)) * count // len(z)
    shares = (slices == np.arange(count)[:, None]).astype(float)
    dense = isinstance(frame, Dense)
    work = count * white.size * (frame.dim if dense else 1)
    for _ in range(int(np.clip(_EM_WORK / work, 5, 80))):
        mixture = _maximise(white, shares, dense)
        shares = special.softmax(mixture.log_terms(white), axis=0)
    parts = (
        Dense(frame.colour(c.loc), frame.root @ c.dense().root)
        if isinstance(frame, Dense)
        else frame.scaled(c.sd).at(frame.colour(c.loc))
        for c in mixture.components
    )
    return Mixture(mixture.weights, tuple(parts))


def _maximise(white: np.ndarray, shares: np.ndarray, dense: bool) -> Mixture:
    sizes, components = shares.sum(axis=1) + 1e-9, list[Gaussian]()
    # A few imagined draws of middling spread keep a small component from collapsing.
    prior = 2.0 + white.shape[1] * dense
    for share, size in zip(shares, sizes, strict=True):
        loc = share @ white / size
        residuals = (white - loc) * np.sqrt(share / (size + prior))[:, None]
        floor = 0.3 * prior / (size + prior)
        if dense:
            root = np.linalg.cholesky(residuals.T @ residuals + floor * np.eye(len(loc)))
        else:
            root = np.sqrt(np.sum(residuals**2, axis=0) + floor)
        components.append((Dense if dense else Diagonal)(loc, root))
    return Mixture(sizes / sizes.sum(), tuple(components))
