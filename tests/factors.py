"""Small networks and factor models, weak enough that weighting their priors gives the truth."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

INPUTS, TARGETS = np.linspace(-1, 1, 6), np.array([-0.9, -1.2, -0.3, 0.5, 1.1, 0.8])
NEW_INPUTS, NOISE = np.array([-0.5, 0.5, 3.0]), 0.5
TABLE = np.array([[2.0, 1.5, -1.0], [-1.5, -2.0, 0.5], [1.0, -1.0, 2.0]])
_PRIOR_DRAWS = 10**6


def block(name, prior, *shape):
    return numpyro.sample(name, prior.expand(shape).to_event(len(shape)))


def normals(name, *shape):
    return block(name, dist.Normal(), *shape)


def network(x, y=None):
    f = jnp.tanh(x[:, None] * normals("w1", 3) + normals("b1", 3)) @ normals("w2", 3)
    numpyro.sample("y", dist.Normal(numpyro.deterministic("f", f), NOISE), obs=y)


def components(y):
    fitted = normals("z", len(y), 2) @ normals("W", 2, y.shape[1])
    numpyro.sample("y", dist.Normal(fitted, 1), obs=y)


def two_answers(y):
    """The two signs of `a` have the masses of its prior at ±3, whatever the factors do."""
    a = numpyro.sample("a", dist.Normal(1, 3))
    numpyro.sample("square", dist.Normal(a**2, 0.5), obs=9.0)
    components(y)


LIGHTER_ANSWER = special.expit(-2 * 3 / 9)


def _weighted(values, log_weights):
    weights = special.softmax(log_weights)
    assert 1 / (weights @ weights) > 10_000
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


@cache
def network_truth():
    """The mean and sd of `f` at the new inputs."""
    w1, b1, w2 = np.random.default_rng(0).normal(size=(3, _PRIOR_DRAWS, 3))
    f = np.transpose([np.sum(np.tanh(x * w1 + b1) * w2, axis=1) for x in (*INPUTS, *NEW_INPUTS)])
    return _weighted(f[:, 6:], -np.sum((f[:, :6] - TARGETS) ** 2, axis=1) / 2 / NOISE**2)


@cache
def components_truth():
    """The mean and sd of each entry of z @ W, with z integrated out given W."""
    rng = np.random.default_rng(0)
    w = rng.normal(size=(_PRIOR_DRAWS // 5, 2, 3))
    signal = w.swapaxes(1, 2) @ w
    precision = np.linalg.inv(signal + np.eye(3))
    log_weights = (
        3 * np.linalg.slogdet(precision)[1] - np.sum(TABLE @ precision * TABLE, (1, 2))
    ) / 2
    shrinkage = np.eye(3) - precision  # also the covariance of a row, given W
    spread = np.sqrt(np.diagonal(shrinkage, 0, 1, 2).clip(0))[:, None]
    fitted = TABLE @ shrinkage + spread * rng.normal(size=(len(w), 3, 3))
    return _weighted(fitted.reshape(-1, 9), log_weights)
