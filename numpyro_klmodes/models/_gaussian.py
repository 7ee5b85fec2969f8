"""Gaussians and mixtures of them, whose answers have closed forms."""

from dataclasses import dataclass

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from scipy.special import softmax

from ..arguments import as_covariance, as_number, as_shaped, check_count
from ._base import ExactModel, Pieces
from ._components import Components

_SUM_TOLERANCE = 1e-6  # room for weights that were normalised in float32
_SPREAD_GROWTH = 1.02  # after each rejected mean, so that a crowded mixture still finds room


@dataclass(frozen=True, eq=False)
class TwoComponentMixture(ExactModel):
    weight: float
    separation: float

    @property
    def _components(self) -> Components:
        log_weights = np.array([np.log(self.weight), np.log1p(-self.weight)])
        means = np.array([[self.separation], [-self.separation]])
        return Components(log_weights, means, np.ones((2, 1, 1)))

    def __call__(self) -> None:
        log_weights, means, _ = self._components
        mixing = dist.Categorical(logits=log_weights)
        numpyro.sample("x", dist.MixtureSameFamily(mixing, dist.Normal(means.ravel(), 1.0)))

    def _solve(self) -> Pieces:
        return jax.tree.map(np.ravel, self._components.modes())


def two_component_mixture(weight: float = 0.6, separation: float = 3.2) -> TwoComponentMixture:
    """The mixture w·N(a, 1) + (1 − w)·N(−a, 1), on one scalar site ``x``.

    `weight` is w, strictly between 0 and 1. `separation` is a, half the distance between the
    components. When they are too close to give the density two peaks, they count as one mode.
    """
    weight = as_number("weight", weight, 0, 1)
    return TwoComponentMixture(weight, as_number("separation", separation, 0, ends="[)"))


@dataclass(frozen=True, eq=False)
class CorrelatedGaussian(ExactModel):
    cov: np.ndarray
    loc: np.ndarray

    def __call__(self) -> None:
        # Factorised here in float64: a float32 Cholesky fails on ill-conditioned matrices.
        scale_tril = np.linalg.cholesky(self.cov)
        numpyro.sample("x", dist.MultivariateNormal(self.loc.copy(), scale_tril=scale_tril))

    def _solve(self) -> Pieces:
        return Pieces(np.zeros(1), {"x": self.loc[None]}, {"x": np.diag(self.cov)[None]})


def correlated_gaussian(cov: ArrayLike, mean: ArrayLike | None = None) -> CorrelatedGaussian:
    """A multivariate Gaussian, on one vector site ``x``.

    `cov` is symmetric positive definite, ``(dim, dim)``. `mean` is ``(dim,)``, and zero by default.
    """
    cov = as_covariance("cov", cov)
    mean = np.zeros(len(cov)) if mean is None else mean
    return CorrelatedGaussian(cov, as_shaped("mean", mean, (len(cov),)))


@dataclass(frozen=True, eq=False)
class GaussianMixture(ExactModel):
    weights: np.ndarray
    means: np.ndarray
    covs: np.ndarray
    prior_scale: float | None

    def __call__(self) -> None:
        mixture = dist.MixtureSameFamily(
            dist.Categorical(logits=np.log(self.weights)),
            dist.MultivariateNormal(self.means.copy(), scale_tril=np.linalg.cholesky(self.covs)),
        )
        if self.prior_scale is None:
            numpyro.sample("x", mixture)
        else:
            prior = dist.Normal(0.0, self.prior_scale).expand(mixture.event_shape).to_event(1)
            numpyro.factor("mixture", mixture.log_prob(numpyro.sample("x", prior)))

    def _solve(self) -> Pieces:
        components = Components(np.log(self.weights), self.means, self.covs)
        if self.prior_scale is not None:
            components = components.times_prior(self.prior_scale)
        return components.modes()


def gaussian_mixture(
    weights: ArrayLike, means: ArrayLike, covs: ArrayLike, prior_scale: float | None = None
) -> GaussianMixture:
    """A mixture of multivariate Gaussians, on one vector site ``x``.

    A mode is the set of components whose means climb to the same peak of the density, so each
    component of a separated mixture is a mode of its own.

    Parameters
    ----------
    weights
        Positive weights that sum to 1, ``(component,)``.
    means
        Component means, ``(component, dim)``.
    covs
        Component covariances, ``(component, dim, dim)``.
    prior_scale
        If given, the model is ``x ~ Normal(0, prior_scale)`` with the mixture's log density as a
        `numpyro.factor`, so draws from the prior do not show where the modes are. The prior
        shifts and reweights the components, and the exact answers allow for that.
    """
    weights = as_shaped("weights", weights, ("component",))
    if np.any(weights <= 0) or abs(weights.sum() - 1) > _SUM_TOLERANCE:
        raise ValueError(f"`weights` must be positive and sum to 1, got {weights}.")
    means = as_shaped("means", means, (len(weights), "dim"))
    covs = as_covariance("covs", covs, (*means.shape, means.shape[1]))
    if prior_scale is not None:
        prior_scale = as_number("prior_scale", prior_scale, 0)
    return GaussianMixture(weights / weights.sum(), means, covs, prior_scale)


def random_gaussian_mixture(
    seed: int,
    dim: int = 10,
    num_components: int = 4,
    *,
    min_mass: float = 0.03,
    spread: float = 4.0,
    min_distance: float = 10.0,
    prior_scale: float = 10.0,
) -> GaussianMixture:
    """A random `gaussian_mixture` with separated components, hidden under a wide prior.

    Each covariance has its own random axes, with standard deviations between 0.4 and 1.6.

    Parameters
    ----------
    seed
        Seed of the NumPy generator that draws the mixture.
    dim
        Length of the site ``x``.
    num_components
        Number of components, each of them a mode.
    min_mass
        Posterior mass of the lightest component, after the prior has had its effect.
    spread
        Standard deviation of the component means. It grows if there is no room for them.
    min_distance
        Least Mahalanobis distance between two means, under the pair's average covariance.
    prior_scale
        Standard deviation of the Normal prior on ``x``.
    """
    check_count("seed", seed, 0)
    check_count("dim", dim)
    check_count("num_components", num_components)
    rng, count = np.random.default_rng(seed), num_components
    min_mass = as_number("min_mass", min_mass, 0, 1 / count)
    spread = as_number("spread", spread, 0)
    min_distance = as_number("min_distance", min_distance, 0, ends="[)")
    prior_scale = as_number("prior_scale", prior_scale, 0)

    axes = np.linalg.qr(rng.normal(size=(count, dim, dim))).Q
    roots = axes * np.exp(rng.uniform(np.log(0.4), np.log(1.6), size=(count, 1, dim)))
    covs = roots @ roots.mT
    means = _separated_means(rng, covs, spread, min_distance)

    masses = np.full(count, min_mass)
    masses[:-1] += (1 - count * min_mass) * rng.dirichlet(np.ones(count - 1))
    # The prior favours components near the origin. Undo that, so the posterior has these masses.
    favour = Components(np.zeros(count), means, covs).times_prior(prior_scale).log_weights
    weights = softmax(np.log(masses) - favour)
    if weights.min() == 0:
        raise ValueError(f"`prior_scale` = {prior_scale} is too narrow to reach every component.")
    return gaussian_mixture(weights, means, covs, prior_scale)


def _separated_means(
    rng: np.random.Generator, covs: np.ndarray, spread: float, min_distance: float
) -> np.ndarray:
    """Draw one mean per covariance, rejecting those that land near an earlier one."""
    means = np.empty((0, covs.shape[-1]))
    while (placed := len(means)) < len(covs):
        candidate = rng.normal(0, spread, size=covs.shape[-1])
        gaps = (means - candidate)[..., None]
        squared = gaps.mT @ np.linalg.solve((covs[:placed] + covs[placed]) / 2, gaps)
        if np.all(squared >= min_distance**2):
            means = np.vstack([means, candidate])
        else:
            spread *= _SPREAD_GROWTH
    return means
