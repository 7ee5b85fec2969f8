"""What happened to a guide before the audit: how it was first run, on what, and by which method."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.einstein.steinvi import SteinVIRunResult
from numpyro.infer import autoguide

from ..helpers import KEY, assert_moments, audit, fixed_guide, regression, regression_data, run_svi


def groups(y):
    mu = numpyro.sample("mu", dist.Normal(0, 3))
    rows(mu, y)


def rows(mu, y):
    with numpyro.plate("row", len(y), subsample_size=2):
        z = numpyro.sample("z", dist.Normal(mu, 1))
        numpyro.sample("y", dist.Normal(z, 1), obs=numpyro.subsample(y, event_dim=0))


def test_semi_dais_is_drawn_for_every_row():
    y = jnp.arange(4.0)

    def top():
        return numpyro.sample("mu", dist.Normal(0, 3))

    def model():
        groups(y)

    guide = autoguide.AutoSemiDAIS(model, lambda mu: rows(mu, y), autoguide.AutoNormal(top), K=2)
    params = run_svi(model, guide, steps=600, step_size=0.1, particles=1).params
    report = audit(model, guide, params)
    drawn = guide.sample_posterior(KEY, params, sample_shape=(2000,))["z"]
    ours = report.draws["guide"].posterior["z"].values[0]
    assert ours.shape[1:] == (4,)
    # Each of NumPyro's own draws holds two rows at random, so only the pool is comparable.
    assert ours.mean() == pytest.approx(float(drawn.mean()), abs=4.5 * ours.std() / 1500**0.5)


def test_stein_particles_are_audited_as_their_mixture():
    data = regression_data(columns=1)
    guide = autoguide.AutoNormal(regression)
    locs, scales = np.array([0.5, 1.0, 1.2]), np.array([0.1, 0.2, 0.1])
    particles = {"beta_auto_loc": locs[:, None], "beta_auto_scale": scales[:, None]}
    report = audit(regression, guide, SteinVIRunResult(particles, None, None), model_args=data)
    drawn = report.draws["guide"].posterior["beta"].values
    assert drawn.shape[0] == 1  # no chains, and so no r̂
    assert_moments(drawn, locs.mean(), np.sqrt(locs.var() + np.mean(scales**2)), 6.0)


def test_a_guide_with_noise_of_its_own_has_no_density_but_can_pass():
    def guide():
        numpyro.sample("x", dist.Normal(0.99 * jax.random.normal(numpyro.prng_key()), 0.141))

    report = audit(fixed_guide(x=dist.Normal()), guide, {})
    assert report
    assert "noise" in report.unavailable["kl"]
