"""Forward KL, Rényi and expectation propagation, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import RenyiELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from scipy import special, stats

import numpyro_klmodes as klm
from numpyro_klmodes.fitting.propagation import propagate
from numpyro_klmodes.gaussian import independent
from numpyro_klmodes.gaussian.noise import matched_noise

from ..cases import TWO_MODES
from ..helpers import (
    SEED,
    audit,
    codes,
    compare,
    equicorrelated,
    fit,
    loc_and_scale,
    regression,
    regression_data,
    regression_posterior,
)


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


def test_ep_says_when_it_has_not_converged():
    # Each group is far narrower than the approximation, so a few draws carry all the weight.
    def site_terms(z):
        return np.hstack([-1e6 * (z**2 - 4) ** 2, -(z**2) / 2])

    noise = matched_noise(np.random.default_rng(SEED), 4096, 1)
    assert not propagate(site_terms, independent(np.zeros(1)), noise, 2)[1]


def test_forward_fit_keeps_the_marginal_variances():
    cov = equicorrelated(0.9) * np.outer([1, 3], [1, 3])
    result = fit(klm.models.correlated_gaussian(cov), divergence="forward")
    np.testing.assert_allclose(result.params["x_auto_scale"] ** 2, np.diag(cov), rtol=0.03)


@pytest.mark.parametrize("alpha", [0.25, 0.9])
def test_renyi_fit(alpha):
    cov = equicorrelated(0.9)
    result = fit(klm.models.correlated_gaussian(cov), divergence=RenyiELBO(alpha, 128))
    exact = klm.theory.renyi_mean_field(cov, alpha)
    np.testing.assert_allclose(result.params["x_auto_scale"] ** 2, exact, rtol=0.1)


def test_forward_fit_matches_moments_and_is_not_called_unconverged(two_mode_comparison):
    result = fit(TWO_MODES, divergence="forward")
    loc, scale = loc_and_scale(result.params)
    assert loc == pytest.approx(TWO_MODES.mean["x"], rel=0.03)
    assert scale**2 == pytest.approx(TWO_MODES.sd["x"] ** 2, rel=0.03)
    shared = two_mode_comparison["AutoNormal"].reference
    assert "not_converged" not in codes(
        audit(TWO_MODES, result.guide, result.params, reference=shared)
    )
    both = compare(TWO_MODES, [two_mode_comparison.fits["AutoNormal"], result], reference=shared)
    assert list(both.table["divergence"]) == ["reverse", "forward"]


def test_a_forward_mixture_takes_the_modes_in_their_masses():
    found = fit(TWO_MODES, klm.AutoGaussianMixture, divergence="forward").params
    np.testing.assert_allclose(found["auto_weights"], [0.6, 0.4], atol=4.5 * 0.003)
    np.testing.assert_allclose(found["auto_locs"][:, 0], [3.2, -3.2], atol=4.5 / 1600**0.5)
