"""Expectation propagation and the mixture guide, against closed forms and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from scipy import special, stats

import numpyro_klmodes as klm
from numpyro_klmodes.fitting.propagation import propagate
from numpyro_klmodes.numerics.gaussian import Gaussian, matched_noise

from ..helpers import KEY, SEED, fit, regression, regression_data, regression_posterior, run_svi


def assert_matches_quadrature(result, site, grid, log_p):
    weights = special.softmax(log_p)
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    assert result.converged
    assert np.all(np.abs(result.params[f"{site}_auto_loc"] - mean) < 0.05 * sd)
    np.testing.assert_allclose(result.params[f"{site}_auto_scale"], sd, rtol=0.05)


def test_ep_is_exact_for_a_linear_gaussian_model():
    x, y = regression_data(rho=0.8)
    result = fit(regression, AutoMultivariateNormal, model_args=(x, y), divergence="ep")
    mean, cov = regression_posterior(x, y)
    root = result.params["auto_scale_tril"]
    np.testing.assert_allclose(result.params["auto_loc"], mean, rtol=0.02)
    np.testing.assert_allclose(root @ root.T, cov, rtol=0.02)


def test_ep_on_the_clutter_problem():
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.normal(2, 1, 100), rng.normal(0, np.sqrt(10), 100)])

    def model():
        theta = numpyro.sample("theta", dist.Normal(0, 10))
        parts = dist.Normal(jnp.array([theta, 0.0]), np.sqrt([1, 10]))
        numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), parts), obs=y)

    grid = np.linspace(-10, 10, 8001)
    log_p = np.log(stats.norm.pdf(y, grid[:, None]) + stats.norm.pdf(y, 0, np.sqrt(10))).sum(1)
    assert_matches_quadrature(fit(model, divergence="ep"), "theta", grid, log_p - grid**2 / 200)


def test_ep_on_a_small_logistic_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 2))
    y = rng.random(20) < special.expit(x @ [2.0, -1.0])

    def model():
        beta = numpyro.sample("beta", dist.Normal(0, 3).expand([2]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)

    grid = np.stack(np.meshgrid(*[np.linspace(-15, 15, 401)] * 2), -1).reshape(-1, 2)
    log_p = special.log_expit((grid @ x.T) * (2 * y - 1)).sum(1) - (grid**2).sum(1) / 18
    assert_matches_quadrature(fit(model, divergence="ep"), "beta", grid, log_p)


def test_mixture_weight_gradient_is_exact_for_separated_components():
    model = klm.models.two_component_mixture(0.8, 20.0)
    guide = klm.AutoGaussianMixture(model, num_components=2)
    numpyro.handlers.seed(guide, 0)()

    def loss(weight):
        params = {
            "auto_locs": jnp.array([[20.0], [-20.0]]),
            "auto_scales": jnp.ones((2, 1)),
            "auto_weights": jnp.stack([weight, 1 - weight]),
        }
        return Trace_ELBO(20_000).loss(KEY, params, model, guide)

    # KL = w log(w / 0.8) + (1 - w) log((1 - w) / 0.2), and one draw's score has sd 2.2.
    value, slope = jax.jit(jax.value_and_grad(loss))(0.3)
    assert value == pytest.approx(special.rel_entr([0.3, 0.7], [0.8, 0.2]).sum(), abs=0.035)
    assert slope == pytest.approx(special.logit(0.3) - special.logit(0.8), abs=0.07)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_mixture_guide_is_an_ordinary_autoguide(covariance):
    model = klm.models.two_component_mixture(0.7, 3.0)
    start = numpyro.infer.init_to_value(values={"x": 0.0})
    guide = klm.AutoGaussianMixture(model, 2, covariance=covariance, init_loc_fn=start)
    params = run_svi(model, guide, step_size=0.05).params
    draws = guide.sample_posterior(KEY, params, sample_shape=(20_000,))["x"]
    assert np.mean(draws > 0) == pytest.approx(0.7, abs=0.03)
    levels = np.array([0.1, 0.5, 0.9])
    found = guide.quantiles(params, levels)["x"]
    np.testing.assert_allclose(np.mean(draws[:, None] < found, axis=0), levels, atol=0.015)
    assert guide.median(params)["x"] == pytest.approx(float(found[1]), rel=1e-5)


def test_ep_says_when_it_has_not_converged():
    # Each group is far narrower than the approximation, so a few draws carry all the weight.
    def site_terms(z):
        return np.hstack([-1e6 * (z**2 - 4) ** 2, -(z**2) / 2])

    noise = matched_noise(np.random.default_rng(SEED), 4096, 1)
    assert not propagate(site_terms, Gaussian(np.zeros(1), np.eye(1)), noise, 2)[1]
