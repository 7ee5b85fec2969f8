"""Many-start SVI reaches the optima that theory gives, from the starts it is told."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive, autoguide
from numpyro.infer.autoguide import (
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)

import numpyro_klmodes as klm

from ..cases import BROAD, HEAVY, LIGHT, TWO_MODES, mean_field
from ..helpers import (
    KEY,
    equicorrelated,
    fit,
    loc_and_scale,
    regression,
    regression_data,
    regression_posterior,
)

YEARS = np.column_stack([np.ones(40), np.arange(1980.0, 2020.0), np.arange(40.0) ** 2])
TREND = YEARS @ [-500, 0.25, 0.01] + np.random.default_rng(0).normal(size=40)
TREND_COV = np.linalg.inv(YEARS.T @ YEARS + np.eye(3) / 1e6)


def trend():
    beta = numpyro.sample("beta", dist.Normal(np.zeros(3), 1000).to_event(1))
    numpyro.sample("y", dist.Normal(YEARS @ beta, 1), obs=TREND)


@pytest.mark.parametrize(
    ("guide", "name"), [(mean_field, "loc"), (autoguide.AutoDelta, "beta_auto_loc")]
)
def test_fit_reaches_the_optimum_where_adam_stalls(guide, name):
    result = fit(trend, guide, num_starts=3)
    error = np.asarray(result.params[name], float) - TREND_COV @ YEARS.T @ TREND
    assert result.converged
    assert list(result.optima["starts"]) == [3]
    assert error @ np.linalg.solve(TREND_COV, error) < 0.3**2


@pytest.mark.parametrize("name", ["AutoNormal", "AutoDiagonalNormal"])
def test_fit_lists_the_optima_best_first(two_mode_comparison, name):
    result = two_mode_comparison.fits[name]
    assert 2 <= len(result.optima) <= 3
    assert result.optima["starts"].sum() == 32
    assert result.converged
    for solution, exact in zip(result.solutions, (HEAVY, LIGHT, BROAD), strict=False):
        np.testing.assert_allclose(loc_and_scale(solution.params), exact[:2], atol=0.02)
        assert solution.elbo == pytest.approx(-exact.kl, abs=0.01)


@pytest.mark.parametrize("guide", [AutoNormal, AutoDiagonalNormal])
def test_one_start_stays_in_its_basin(guide):
    result = fit(TWO_MODES, guide, init={"x": -3.0})
    np.testing.assert_allclose(loc_and_scale(result.params), LIGHT[:2], atol=0.02)
    draws = Predictive(result.guide, params=result.params, num_samples=2000)(KEY)["x"]
    assert draws.mean() == pytest.approx(LIGHT.loc, abs=0.1)


def test_fit_finds_a_broad_optimum_that_no_narrow_start_reaches():
    best = klm.theory.mixture_optima(0.5, 2.7)[0]
    result = fit(klm.models.two_component_mixture(0.5, 2.7))
    np.testing.assert_allclose(loc_and_scale(result.params), best[:2], atol=0.03)


def test_hand_written_guide_starts_where_it_is_told():
    def guide():
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("x", dist.Normal(numpyro.param("loc", 3.0), scale))

    mixture = klm.models.two_component_mixture(0.6, 8.0)
    assert fit(mixture, guide, init={"x": -7.0}).params["loc"] == pytest.approx(-8, abs=0.1)
    forward = fit(mixture, guide, divergence="forward")
    assert forward.params["scale"] == pytest.approx(mixture.sd["x"], rel=0.03)


def test_a_single_start_is_the_one_the_guide_was_given():
    guide = autoguide.AutoNormal(
        TWO_MODES, init_loc_fn=numpyro.infer.init_to_value(values={"x": -3.0})
    )
    assert fit(TWO_MODES, guide, num_starts=1).params["x_auto_loc"] == pytest.approx(
        -3.19, abs=0.02
    )


@pytest.mark.parametrize("guide", [AutoNormal, partial(AutoLowRankMultivariateNormal, rank=1)])
def test_fit_converges_however_badly_scaled(guide):
    scales, mean = np.array([1e-3, 1.0, 1e3]), np.array([2.0, -300.0, 5e4])
    cov = equicorrelated(0.95, 3) * np.outer(scales, scales)
    result = fit(klm.models.correlated_gaussian(cov, mean), guide)
    exact = -klm.theory.mean_field_kl(cov) if guide is AutoNormal else 0.0
    assert result.converged
    assert len(result.optima) == 1
    assert result.elbo == pytest.approx(exact, abs=0.01)
    np.testing.assert_allclose(
        result.guide.median(result.params)["x"] / scales, mean / scales, atol=0.02
    )


def test_full_covariance_fit_recovers_from_a_nearly_singular_factor():
    x, y = regression_data(rows=300, columns=60, rho=0.5)
    result = fit(regression, AutoMultivariateNormal, model_args=(x, y), num_starts=8)
    root = np.asarray(result.params["auto_scale_tril"], float)
    assert list(result.optima["starts"]) == [8]
    np.testing.assert_allclose(
        np.diag(root @ root.T), np.diag(regression_posterior(x, y)[1]), rtol=0.02
    )
