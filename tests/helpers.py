"""Shorthand shared by the tests."""

import os
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO

import numpyro_klmodes as klm

SEED = int(os.environ.get("KLMODES_TEST_SEED", 0))  # set by `pytest --seed`
KEY = jax.random.key(SEED)
audit = partial(klm.audit, KEY, progress_bar=False)
compare = partial(klm.compare, KEY, progress_bar=False)
fit = partial(klm.fit, KEY, progress_bar=False)
reference = partial(klm.nuts_reference, KEY, progress_bar=False)
repair = partial(klm.repair, KEY, progress_bar=False)


def codes(report):
    return [finding.code for finding in report.findings]


def equicorrelated(rho, dim=2):
    return (1 - rho) * np.eye(dim) + rho


def fixed_guide(**distributions):
    """A hand-written guide with no parameters."""

    def guide(*args, **kwargs):
        for name, distribution in distributions.items():
            numpyro.sample(name, distribution)

    return guide


def density_model(log_density, shape=()):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), shape))
        numpyro.factor("density", log_density(x))

    return model


def run_svi(model, guide, *args, steps=2000, step_size=0.02, particles=8, **kwargs):
    optimiser = numpyro.optim.Adam(lambda i: step_size * 0.02 ** (i / steps))
    svi = SVI(model, guide, optimiser, Trace_ELBO(particles))
    return svi.run(KEY, steps, *args, progress_bar=False, stable_update=True, **kwargs)


def assert_moments(samples, mean, sd, kurtosis=3.0, ess=3500):
    """Within 4.5 Monte Carlo errors, for (chain, draw, ...) samples."""
    assert np.all(np.abs(samples.mean((0, 1)) - mean) <= 4.5 * np.asarray(sd) / np.sqrt(ess))
    np.testing.assert_allclose(
        samples.std((0, 1)), sd, rtol=4.5 * np.sqrt((kurtosis - 1) / 4 / ess)
    )


def assert_evidence(found, exact):
    assert found.log_evidence_se < 0.05
    assert abs(found.log_evidence - exact) < 4.5 * found.log_evidence_se + 1e-3


def regression_data(rows=40, columns=3, seed=0, rho=0.0):
    rng = np.random.default_rng(seed)
    x = rng.multivariate_normal(np.zeros(columns), equicorrelated(rho, columns), rows)
    return x, x @ np.arange(1.0, columns + 1) + rng.normal(size=rows)


def regression(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(x @ beta, 1), obs=y)


def regression_posterior(x, y):
    covariance = np.linalg.inv(x.T @ x + np.eye(x.shape[1]) / 25)
    return covariance @ x.T @ y, covariance


def loc_and_scale(params):
    return [
        float(np.squeeze(v))
        for suffix in ("loc", "scale")
        for n, v in params.items()
        if n.endswith(suffix)
    ]
