"""Centred models of any size, with two globals whose posterior is known by quadrature."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import linalg, optimize, special, stats


class Large(NamedTuple):
    model: Callable
    log_marginal: Callable  # of the globals, with the locals integrated out
    start: dict

    def truth(self):
        """Each global's mean and sd, on a grid that is fitted to their peak."""
        start = np.array([*self.start.values()])
        peak = optimize.minimize(lambda x: -self.log_marginal(*x), start, method="Nelder-Mead").x
        steps = np.diag(1e-3 * np.abs(peak))
        falls = [
            sum(self.log_marginal(*peak) - self.log_marginal(*peak + s * e) for s in (-1, 1))
            for e in steps
        ]
        axes = peak + np.linspace(-8, 8, 33)[:, None] * np.diag(steps) / np.sqrt(falls)
        grid = np.stack(np.meshgrid(*axes.T), axis=-1).reshape(-1, 2)
        weights = special.softmax([self.log_marginal(*point) for point in grid])
        mean = weights @ grid
        return dict(
            zip(self.start, np.c_[mean, (weights @ (grid - mean) ** 2) ** 0.5], strict=True)
        )


def groups(count, kind="poisson", seed=0):
    """Three counts, or four trials, in each."""
    rng = np.random.default_rng(seed)
    effects, is_poisson = rng.normal(0.3, 0.8, (count, 1)), kind == "poisson"
    y = (
        rng.poisson(np.exp(effects), (count, 3))
        if is_poisson
        else rng.binomial(4, special.expit(effects))
    )
    totals, repeats = np.unique(y.sum(axis=1), return_counts=True)

    def model():
        mu, tau = numpyro.sample("mu", dist.Normal(0, 2)), numpyro.sample("tau", dist.HalfNormal(1))
        with numpyro.plate("group", count):
            u = numpyro.sample("u", dist.Normal(mu, tau))[:, None]
            law = dist.Poisson(jnp.exp(u)) if is_poisson else dist.Binomial(4, logits=u)
            numpyro.sample("y", law.expand(y.shape).to_event(1), obs=y)

    u = np.linspace(-8, 8, 1601)
    terms = totals[:, None] * u - (3 * np.exp(u) if is_poisson else 4 * np.logaddexp(0, u))

    def log_marginal(mu, tau):
        each = special.logsumexp(terms + stats.norm.logpdf(u, mu, tau), axis=1)
        return repeats @ each - mu**2 / 8 - tau**2 / 2

    return Large(model, log_marginal, {"mu": 0.3, "tau": 0.8})


def series(count, seed=0):
    """A random walk, seen through noise."""
    rng = np.random.default_rng(seed)
    y = np.cumsum(rng.normal(0, 0.2, count)) + rng.normal(size=count)
    changes = np.diff(y, prepend=0)

    def model():
        step, noise = (numpyro.sample(name, dist.HalfNormal(1)) for name in ("step", "noise"))
        level = numpyro.sample("level", dist.GaussianRandomWalk(step, count))
        numpyro.sample("y", dist.Normal(level, noise).to_event(1), obs=y)

    def log_marginal(step, noise):
        """The changes have a tridiagonal covariance."""
        bands = np.repeat([[step**2 + 2 * noise**2], [-(noise**2)]], count, axis=1)
        bands[0, 0] -= noise**2
        root = linalg.cholesky_banded(bands, lower=True)
        misfit = changes @ linalg.cho_solve_banded((root, True), changes)
        return -np.log(root[0]).sum() - (misfit + step**2 + noise**2) / 2

    return Large(model, log_marginal, {"step": 0.2, "noise": 1.0})
