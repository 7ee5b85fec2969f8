"""Gaussians and mixtures of them, whose answers have closed forms."""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from scipy.special import softmax

from ._base import ExactModel, Pieces, check_integer
from ._components import Components


@dataclass(frozen=True, eq=False)
class TwoComponentMixture(ExactModel):
    """See `two_component_mixture`."""

    weight: float
    separation: float

    @property
    def _log_weights(self) -> np.ndarray:
        return np.array([np.log(self.weight), np.log1p(-self.weight)])

    @property
    def _locs(self) -> np.ndarray:
        return np.array([self.separation, -self.separation])

    def __call__(self) -> None:
        mixing = dist.Categorical(logits=self._log_weights)
        numpyro.sample("x", dist.MixtureSameFamily(mixing, dist.Normal(self._locs, 1.0)))

    def _solve(self) -> Pieces:
        modes = Components(self._log_weights, self._locs[:, None], np.ones((2, 1, 1))).modes("x")
        return Pieces(
            modes.log_mass, {"x": modes.mean["x"][:, 0]}, {"x": modes.variance["x"][:, 0]}
        )


@dataclass(frozen=True, eq=False)
class CorrelatedGaussian(ExactModel):
    """See `correlated_gaussian`."""

    cov: np.ndarray
    loc: np.ndarray

    def __call__(self) -> None:
        # Factorised here in float64: a float32 Cholesky fails on ill-conditioned matrices.
        scale_tril = np.linalg.cholesky(self.cov)
        numpyro.sample("x", dist.MultivariateNormal(self.loc.copy(), scale_tril=scale_tril))

    def _solve(self) -> Pieces:
        return Pieces(np.zeros(1), {"x": self.loc[None]}, {"x": np.diag(self.cov)[None]})


@dataclass(frozen=True, eq=False)
class GaussianMixture(ExactModel):
    """See `gaussian_mixture`."""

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
        return components.modes("x")


def two_component_mixture(weight: float = 0.6, separation: float = 3.2) -> TwoComponentMixture:
    """The mixture w·N(a, 1) + (1 − w)·N(−a, 1), on one scalar site ``x``.

    Parameters
    ----------
    weight
        The mass w of the component at ``+separation``, strictly between 0 and 1.
    separation
        Half the distance a between the components. When they are too close to give the density
        two peaks, they count as one mode.

    Returns
    -------
    ExactModel
    """
    return TwoComponentMixture(
        _number("weight", weight, above=0, below=1), _number("separation", separation, at_least=0)
    )


def correlated_gaussian(cov: ArrayLike, mean: ArrayLike | None = None) -> CorrelatedGaussian:
    """A multivariate Gaussian, on one vector site ``x``.

    Parameters
    ----------
    cov
        Symmetric positive-definite covariance, ``(dim, dim)``.
    mean
        The mean, ``(dim,)``. Zero by default.

    Returns
    -------
    ExactModel
    """
    matrix = _covariance("cov", cov, ("dim", "dim"))
    dim = len(matrix)
    return CorrelatedGaussian(
        matrix, _array("mean", np.zeros(dim) if mean is None else mean, (dim,))
    )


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

    Returns
    -------
    ExactModel
    """
    weights = _array("weights", weights, ("component",))
    if np.any(weights <= 0) or abs(weights.sum() - 1) > 1e-6:
        raise ValueError(f"`weights` must be positive and sum to 1, got {weights}.")
    means = _array("means", means, (len(weights), "dim"))
    covs = _covariance("covs", covs, (*means.shape, means.shape[1]))
    if prior_scale is not None:
        prior_scale = _number("prior_scale", prior_scale, above=0)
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

    Returns
    -------
    ExactModel
    """
    rng = np.random.default_rng(check_integer("seed", seed, 0))
    dim = check_integer("dim", dim, 1)
    count = check_integer("num_components", num_components, 1)
    min_mass = _number("min_mass", min_mass, above=0, below=1 / count)
    spread = _number("spread", spread, above=0)
    min_distance = _number("min_distance", min_distance, at_least=0)
    prior_scale = _number("prior_scale", prior_scale, above=0)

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
            spread *= 1.02
    return means


def _array(name: str, value: ArrayLike, shape: tuple[int | str, ...]) -> np.ndarray:
    """A finite, read-only float64 copy. A string in `shape` allows any positive length."""
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be numeric, got {value!r}.") from error
    if array.ndim != len(shape) or not all(
        got > 0 if isinstance(wanted, str) else got == wanted
        for got, wanted in zip(array.shape, shape, strict=True)
    ):
        expected = str(shape).replace("'", "")
        raise ValueError(f"`{name}` must have shape {expected}, got {array.shape}.")
    if not np.all(np.isfinite(array)):
        raise ValueError(f"`{name}` must be finite, got {value!r}.")
    array.flags.writeable = False
    return array


def _number(
    name: str,
    value: float,
    *,
    above: float = -np.inf,
    at_least: float = -np.inf,
    below: float = np.inf,
) -> float:
    number = float(_array(name, value, ()))
    if number < at_least:
        raise ValueError(f"`{name}` must be at least {at_least:g}, got {number}.")
    if not above < number < below:
        raise ValueError(f"`{name}` must lie in ({above:g}, {below:g}), got {number}.")
    return number


def _covariance(name: str, value: ArrayLike, shape: tuple[int | str, ...]) -> np.ndarray:
    cov = _array(name, value, shape)
    if cov.shape[-1] != cov.shape[-2]:
        raise ValueError(f"`{name}` must be square, got shape {cov.shape}.")
    try:
        sd = np.linalg.norm(np.linalg.cholesky(cov), axis=-1, keepdims=True)
    except np.linalg.LinAlgError as error:
        raise ValueError(f"`{name}` must be positive definite.") from error
    # Judged as a correlation, with room for a matrix that was built in float32.
    if np.any(np.abs(cov - cov.mT) > 1e-5 * sd * sd.mT):
        raise ValueError(f"`{name}` must be symmetric.")
    return cov
