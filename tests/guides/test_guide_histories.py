"""What happened to a guide before the audit: how it was first run, on what, and by which method."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.einstein.steinvi import SteinVIRunResult
from numpyro.infer import SVI, Predictive, Trace_ELBO, autoguide

from ..helpers import (
    KEY,
    assert_moments,
    audit,
    codes,
    fit,
    fixed_guide,
    regression,
    regression_data,
    repair,
    run_svi,
)

YEARS = np.column_stack([np.ones(40), np.arange(1980.0, 2020.0), np.arange(40.0) ** 2])
TREND = YEARS @ [-500, 0.25, 0.01] + np.random.default_rng(0).normal(size=40)
TREND_COV = np.linalg.inv(YEARS.T @ YEARS + np.eye(3) / 1e6)


def trend():
    beta = numpyro.sample("beta", dist.Normal(np.zeros(3), 1000).to_event(1))
    numpyro.sample("y", dist.Normal(YEARS @ beta, 1), obs=TREND)


def mean_field(*data):
    scale = numpyro.param("scale", jnp.full(3, 0.1), constraint=dist.constraints.positive)
    numpyro.sample("beta", dist.Normal(numpyro.param("loc", jnp.zeros(3)), scale).to_event(1))


@pytest.mark.parametrize(
    ("guide", "name"), [(mean_field, "loc"), (autoguide.AutoDelta, "beta_auto_loc")]
)
def test_fit_reaches_the_optimum_where_adam_stalls(guide, name):
    result = fit(trend, guide, num_starts=3)
    error = np.asarray(result.params[name], float) - TREND_COV @ YEARS.T @ TREND
    assert result.converged
    assert list(result.optima["starts"]) == [3]
    assert error @ np.linalg.solve(TREND_COV, error) < 0.3**2


@pytest.mark.parametrize("kind", ["autoguide", "hand-written"])
def test_a_guide_fitted_to_other_data_is_not_blamed_on_the_shape(kind):
    x, y = regression_data()
    guide = autoguide.AutoNormal(regression) if kind == "autoguide" else mean_field
    result = run_svi(regression, guide, x, y, step_size=0.1)
    report = audit(regression, guide, result, model_args=(x, y + 300 * x[:, 0]))
    assert codes(report)[0] == ("other_data" if kind == "autoguide" else "not_converged")
    assert "not Gaussian" not in " ".join(finding.message for finding in report.findings)
    assert report.kl.optimization == pytest.approx(report.kl.total, abs=0.5)


@pytest.mark.parametrize("moves", [False, True], ids=["fixed bound", "moving bound"])
def test_a_guide_first_run_under_vmap(moves):
    def model():
        upper = numpyro.sample("upper", dist.Gamma(400.0, 200.0))
        bound = upper if moves else jnp.sqrt(4.0)
        x = numpyro.sample("share", dist.Uniform(0, bound))
        numpyro.factor("hump", dist.Beta(8.0, 8.0, validate_args=False).log_prob(x / bound))

    guide = autoguide.AutoDiagonalNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(lambda i: 0.05 * 0.997**i), Trace_ELBO(8))
    run = jax.vmap(lambda key: svi.run(key, 1500, progress_bar=False, stable_update=True).params)
    report = audit(model, guide, {n: v[0] for n, v in run(jax.random.split(KEY)).items()})
    assert_moments(report.reference.samples["upper"], 2, 0.1)
    assert bool(report) != moves
    assert ("lost_bound" in codes(report)) == moves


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


@pytest.mark.parametrize("can_fit", [True, False])
def test_repair_keeps_an_encoder_or_says_that_it_is_lost(can_fit):
    y = np.random.default_rng(0).normal(0, 2**0.5, 6)

    def model(y):
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal()), 1), obs=y)

    def guide(y):
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        with numpyro.plate("row", len(y)):
            features = y if can_fit else np.abs(y)
            numpyro.sample("z", dist.Normal(numpyro.param("weight", 0.0) * features, scale))

    better = repair(audit(model, guide, {"weight": 0.1, "scale": 0.2}, model_args=(y,)))
    assert better.report
    assert ("not_amortised" in codes(better.report)) != can_fit
    if can_fit:
        z = Predictive(better.guide, params=better.params, num_samples=4000)(KEY, -y)["z"]
        np.testing.assert_allclose(z.mean(axis=0), -y / 2, atol=0.1)


def test_a_new_flat_guide_inside_a_function_is_judged_as_drawn_and_left_alone():
    model = fixed_guide(slope=dist.Normal(5, 1), intercept=dist.Normal(-5, 1))
    inner = autoguide.AutoDiagonalNormal(model)
    params = {"auto_loc": np.array([5.0, -5.0]), "auto_scale": np.ones(2)}
    report = audit(model, lambda: inner(), params)
    assert (report.verdict, codes(report)[0]) == ("unreliable", "site_order")
    assert inner.prototype_trace is None


def test_a_guide_with_noise_of_its_own_has_no_density_but_can_pass():
    def guide():
        numpyro.sample("x", dist.Normal(0.99 * jax.random.normal(numpyro.prng_key()), 0.141))

    report = audit(fixed_guide(x=dist.Normal()), guide, {})
    assert report
    assert "noise" in report.unavailable["kl"]
