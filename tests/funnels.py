"""Funnels and skewed posteriors with exact answers, each written in several ways."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_stats.base import array_stats
from numpyro.contrib.control_flow import scan
from scipy import special, stats

FORMS = "centred", "non-centred", "factor"


class Exact(NamedTuple):
    model: Callable
    site: str
    quantile: Callable  # of that site's first entry
    log_evidence: float


def group(form, name, loc, scale, size):
    if form == "factor":
        value = numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), (size,)))
        numpyro.factor(f"{name}_prior", dist.Normal(loc, scale).log_prob(value).sum())
        return value
    with numpyro.plate("group", size):
        if form == "centred":
            return numpyro.sample(name, dist.Normal(loc, scale))
        return loc + scale * numpyro.sample(name, dist.Normal())


def by_quadrature(model, site, grid, log_density):
    """For a positive site, on a geometric grid."""
    log_masses = log_density + np.log(grid) + np.log(np.log(grid[1] / grid[0]))
    masses = special.softmax(log_masses)
    levels = np.cumsum(masses) - masses / 2
    return Exact(model, site, lambda p: np.interp(p, levels, grid), special.logsumexp(log_masses))


def schools(y, noise, prior, form="centred", power=1.0, spread=5.0):
    """The group sd is the site `tau` to that `power`; the mean has the sd `spread`."""
    size = len(y)

    def model():
        mu, tau = numpyro.sample("mu", dist.Normal(0, spread)), numpyro.sample("tau", prior)
        numpyro.sample("y", dist.Normal(group(form, "theta", mu, tau**power, size), noise), obs=y)

    grid = np.geomspace(1e-12, 1e7, 20_000)
    own = grid ** (2 * power) + noise**2
    total = own + size * spread**2
    log_p = -(size - 1) * np.log(own) - np.log(total) - size * np.log(2 * np.pi)
    log_p -= size * (np.var(y) / own + np.mean(y) ** 2 / total)
    return by_quadrature(model, "tau", grid, log_p / 2 + np.asarray(prior.log_prob(grid), float))


def hidden_neck(form):
    """One percent of the mass lies on a long plateau, far below the bulk of the group sd."""
    y = stats.norm.ppf((np.arange(16) + 0.5) / 16)
    return schools(y * 360 / y.std(), 215.0, dist.Gamma(0.001, 0.001), form, -0.5, 1000.0)


def funnel(size, sd, form="centred"):
    def model():
        group(form, "x", 0.0, jnp.exp(numpyro.sample("v", dist.Normal(0, sd)) / 2), size)

    return Exact(model, "v", stats.norm(0, sd).ppf, 0.0)


def walk(y, noise, form):
    """A local level, as one site, in a `scan`, with `factor`, or as its "non-centred" steps."""
    size, prior = len(y), dist.HalfNormal(0.5)

    def model():
        tau = numpyro.sample("tau", prior)
        if form == "centred":
            level = numpyro.sample("level", dist.GaussianRandomWalk(tau, size))
        elif form == "scan":
            level = scan(
                lambda x, _: (numpyro.sample("level", dist.Normal(x, tau)),) * 2,
                0 * tau,
                None,
                size,
            )[1]
        elif form == "factor":
            level = numpyro.sample(
                "level", dist.ImproperUniform(dist.constraints.real, (), (size,))
            )
            numpyro.factor("steps", dist.Normal(0, tau).log_prob(jnp.diff(level, prepend=0)).sum())
        else:
            level = jnp.cumsum(group(form, "level", 0.0, tau, size))
        numpyro.sample("y", dist.Normal(level, noise), obs=y)

    steps, grid = np.arange(1, size + 1), np.geomspace(1e-7, 10, 5000)
    values, vectors = np.linalg.eigh(np.minimum.outer(steps, steps))
    log_p = stats.norm.logpdf(y @ vectors, 0, np.sqrt(grid[:, None] ** 2 * values + noise**2))
    return by_quadrature(
        model, "tau", grid, log_p.sum(axis=1) + stats.halfnorm(0, 0.5).logpdf(grid)
    )


def pooled_rates(counts, trials):
    """Binomial groups under a Beta with a known mean, whose concentration is `tau`."""
    prior = dist.LogNormal(3, 1.5)

    def model():
        tau = numpyro.sample("tau", prior)
        with numpyro.plate("group", len(counts)):
            rate = numpyro.sample("rate", dist.Beta(0.3 * tau, 0.7 * tau))
            numpyro.sample("y", dist.Binomial(trials, rate), obs=counts)

    grid = np.geomspace(1e-2, 1e6, 5000)
    log_p = stats.betabinom.logpmf(counts, trials, 0.3 * grid[:, None], 0.7 * grid[:, None])
    return by_quadrature(
        model, "tau", grid, log_p.sum(axis=1) + stats.lognorm(1.5, 0, np.e**3).logpdf(grid)
    )


def small_rates(counts, shape):
    def model():
        with numpyro.plate("unit", len(counts)):
            numpyro.sample(
                "y", dist.Poisson(numpyro.sample("rate", dist.Gamma(shape, 1))), obs=counts
            )

    exact = stats.gamma(shape + counts[0], scale=0.5)
    return Exact(model, "rate", exact.ppf, stats.nbinom.logpmf(counts, shape, 0.5).sum())


def errors(found, exact, levels=(0.01, 0.05, 0.5, 0.95, 0.99)):
    """In standard errors: the shares of the draws under exact quantiles, and then the evidence."""
    draws = found.samples[exact.site].reshape(*found.samples[exact.site].shape[:2], -1)[..., 0]
    scores = []
    for level in levels:
        below = 1.0 * (draws < exact.quantile(level))
        ess = min(array_stats.ess(below, chain_axis=0, draw_axis=1, method="mean"), below.size)
        scores.append((below.mean() - level) / np.sqrt(level * (1 - level) / ess))
    gap = found.log_evidence - exact.log_evidence
    return np.array([*scores, gap / np.hypot(found.log_evidence_se, 1e-3)])
