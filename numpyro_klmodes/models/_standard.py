"""Standard hard targets, whose answers need quadrature in at most two dimensions."""

from dataclasses import dataclass
from itertools import product
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import gammaln, roots_legendre

from ..arguments import check_count
from ._base import ExactModel, Pieces

# Rubin (1981): estimated coaching effects and their standard errors.
_EFFECTS = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
_ERRORS = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])
_SCHOOLS_PRIOR_SCALE = 5.0
_LOG_TAU_RANGE = (-30.0, 10.0)  # leaves out less than 1e-13 of the mass

_EGGBOX_PERIODS = 5  # the box is this many times 2π wide

_SHELL_RADIUS = 2.0
_SHELL_WIDTH = 0.1
_SHELL_OFFSET = 3.5
_SHELL_BOUND = 6.0

_WELL_BOUND = 5.0  # the density there is over 400 nats below its peaks

_FUNNEL_SCALE = 3.0
_FUNNEL_SIZE = 9


def _nodes(low: float, high: float, count: int = 400) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes on an interval, and the logs of their weights."""
    nodes, weights = roots_legendre(count)
    half = (high - low) / 2
    return low + half * (nodes + 1), np.log(half * weights)


def _pooled_nodes(log_mass: np.ndarray, x: np.ndarray) -> Pieces:
    return Pieces(log_mass, {"x": x}, {"x": np.zeros_like(x)}).pooled()


@dataclass(frozen=True, eq=False)
class EightSchools(ExactModel):
    centered: bool

    def __call__(self) -> None:
        mu = numpyro.sample("mu", dist.Normal(0.0, _SCHOOLS_PRIOR_SCALE))
        tau = numpyro.sample("tau", dist.HalfCauchy(_SCHOOLS_PRIOR_SCALE))
        with numpyro.plate("school", len(_EFFECTS)):
            if self.centered:
                theta = numpyro.sample("theta", dist.Normal(mu, tau))
            else:
                z = numpyro.sample("z", dist.Normal(0.0, 1.0))
                theta = numpyro.deterministic("theta", mu + tau * z)
            numpyro.sample("y", dist.Normal(theta, _ERRORS.copy()), obs=_EFFECTS.copy())

    def _solve(self) -> Pieces:
        # Given tau everything else is Gaussian, which leaves one integral, over log tau.
        log_tau, log_weights = _nodes(*_LOG_TAU_RANGE)
        tau, scale = np.exp(log_tau), _SCHOOLS_PRIOR_SCALE
        marginal = _ERRORS**2 + tau[:, None] ** 2  # the variance of each y, given mu and tau
        mu_variance = 1 / (scale**-2 + np.sum(1 / marginal, axis=1))
        mu_mean = mu_variance * np.sum(_EFFECTS / marginal, axis=1)
        log_likelihood = 0.5 * (
            np.log(mu_variance / scale**2)
            + mu_mean**2 / mu_variance
            - np.sum(np.log(2 * np.pi * marginal) + _EFFECTS**2 / marginal, axis=1)
        )
        log_prior = np.log(2 * scale / np.pi / (scale**2 + tau**2))

        residual = _EFFECTS - mu_mean[:, None]
        pooling = _ERRORS**2 / marginal
        mean = {"mu": mu_mean, "tau": tau, "theta": _EFFECTS - pooling * residual}
        variance = {
            "mu": mu_variance,
            "tau": np.zeros_like(tau),
            "theta": pooling * tau[:, None] ** 2 + pooling**2 * mu_variance[:, None],
        }
        if not self.centered:
            gain = tau[:, None] / marginal
            mean["z"] = gain * residual
            variance["z"] = pooling + gain**2 * mu_variance[:, None]
        return Pieces(log_weights + log_tau + log_prior + log_likelihood, mean, variance).pooled()


def eight_schools(centered: bool = False) -> EightSchools:
    """Rubin's eight schools, with ``mu ~ Normal(0, 5)`` and ``tau ~ HalfCauchy(5)``. One mode.

    If `centered`, ``theta`` is sampled directly, which makes a funnel. Otherwise it is the
    deterministic site ``mu + tau * z``, and the answers cover ``z`` as well.
    """
    if not isinstance(centered, bool | np.bool_):
        raise ValueError(f"`centered` must be True or False, got {centered!r}.")
    return EightSchools(bool(centered))


@dataclass(frozen=True, eq=False)
class Eggbox(ExactModel):
    @staticmethod
    def _log_likelihood(xp: ModuleType, x: Any) -> Any:
        return (2 + xp.cos(x[..., 0] / 2) * xp.cos(x[..., 1] / 2)) ** 5

    def __call__(self) -> None:
        prior = dist.Uniform(0.0, 2 * np.pi * _EGGBOX_PERIODS).expand([2]).to_event(1)
        numpyro.factor("likelihood", self._log_likelihood(jnp, numpyro.sample("x", prior)))

    def _solve(self) -> Pieces:
        # Peaks sit on the black squares of a chessboard. The white ones are 211 nats lower.
        # Every quarter of a black square is a reflection of the first, so integrate that once.
        side = 2 * np.pi * _EGGBOX_PERIODS
        nodes, log_weights = _nodes(0.0, np.pi, 100)
        x = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)
        log_mass = np.add.outer(log_weights, log_weights).ravel() - 2 * np.log(side)
        quarter = _pooled_nodes(log_mass + self._log_likelihood(np, x), x)

        modes = []
        for i, j in product(range(_EGGBOX_PERIODS + 1), repeat=2):
            if (i + j) % 2 == 0:
                peak = 2 * np.pi * np.array([i, j])
                means = [peak + signs * quarter.mean["x"] for signs in product([-1, 1], repeat=2)]
                inside = [m for m in means if np.all((m > 0) & (m < side))]
                quarters = [quarter._replace(mean={"x": m}) for m in inside]
                modes.append(Pieces.concatenate(quarters).pooled())
        return Pieces.concatenate(modes)


def eggbox() -> Eggbox:
    """The eggbox: log likelihood (2 + cos(x₀/2)·cos(x₁/2))⁵ under a uniform prior on (0, 10π)².

    The site ``x`` has length 2. Of the 18 modes, the bounds cut eight in half and two to a quarter.
    """
    return Eggbox()


@dataclass(frozen=True, eq=False)
class GaussianShells(ExactModel):
    dim: int

    @property
    def _centers(self) -> np.ndarray:
        return np.outer([_SHELL_OFFSET, -_SHELL_OFFSET], np.eye(1, self.dim))

    @staticmethod
    def _log_profile(radius: Any) -> Any:
        standardized = (radius - _SHELL_RADIUS) / _SHELL_WIDTH
        return -(standardized**2 + float(np.log(2 * np.pi * _SHELL_WIDTH**2))) / 2

    def __call__(self) -> None:
        prior = dist.Uniform(-_SHELL_BOUND, _SHELL_BOUND).expand([self.dim]).to_event(1)
        radii = jnp.linalg.norm(jnp.subtract(numpyro.sample("x", prior), self._centers), axis=-1)
        numpyro.factor("likelihood", jax.nn.logsumexp(self._log_profile(radii)))

    def _solve(self) -> Pieces:
        # The prior's box cuts less than 1e-7 off each shell, which is ignored.
        dim = self.dim
        radius, log_weights = _nodes(0.0, _SHELL_RADIUS + _SHELL_WIDTH * (np.sqrt(dim) + 10))
        log_area = np.log(2 / radius) + dim / 2 * np.log(np.pi * radius**2) - gammaln(dim / 2)
        log_mass = (
            log_weights + log_area + self._log_profile(radius) - dim * np.log(2 * _SHELL_BOUND)
        )
        spheres = Pieces(log_mass, {"x": np.zeros_like(radius)}, {"x": radius**2 / dim}).pooled()
        variance = np.full((2, dim), spheres.variance["x"])
        return Pieces(np.repeat(spheres.log_mass, 2), {"x": self._centers}, {"x": variance})


def gaussian_shells(dim: int = 2) -> GaussianShells:
    """Two thin spherical shells under a uniform prior on (−6, 6) in each dimension.

    The shells have radius 2 and width 0.1, and are centred at ±3.5 on the first axis. Each is one
    mode, although it has no density at its own mean. The site ``x`` has length `dim`, at least 2.
    """
    check_count("dim", dim, 2)
    return GaussianShells(int(dim))


@dataclass(frozen=True, eq=False)
class DoubleWell(ExactModel):
    @staticmethod
    def _log_density(x: Any) -> Any:
        return -(x**4) + 6 * x**2 + x / 2

    def __call__(self) -> None:
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.factor("wells", self._log_density(x))

    def _solve(self) -> Pieces:
        valley = np.median(self._log_density(np.polynomial.Polynomial([0, 1])).deriv().roots())
        wells = [_nodes(-_WELL_BOUND, valley), _nodes(valley, _WELL_BOUND)]
        modes = [_pooled_nodes(log_weights + self._log_density(x), x) for x, log_weights in wells]
        return Pieces.concatenate(modes)


def double_well() -> DoubleWell:
    """The unnormalised log density −x⁴ + 6x² + x/2, on a scalar site ``x`` with a flat prior.

    The two modes meet at the lowest point of the density between them.
    """
    return DoubleWell()


@dataclass(frozen=True, eq=False)
class Funnel(ExactModel):
    def __call__(self) -> None:
        v = numpyro.sample("v", dist.Normal(0.0, _FUNNEL_SCALE))
        numpyro.sample("x", dist.Normal(0.0, jnp.exp(v / 2)).expand([_FUNNEL_SIZE]).to_event(1))

    def _solve(self) -> Pieces:
        shape = (1, _FUNNEL_SIZE)
        return Pieces(
            np.zeros(1),
            {"v": np.zeros(1), "x": np.zeros(shape)},
            {"v": np.full(1, _FUNNEL_SCALE**2), "x": np.full(shape, np.exp(_FUNNEL_SCALE**2 / 2))},
        )


def funnel() -> Funnel:
    """Neal's funnel: ``v ~ Normal(0, 3)`` and nine ``x ~ Normal(0, exp(v / 2))``. One mode."""
    return Funnel()
