"""Correlated Gaussians, where mean-field theory is exact."""

from functools import partial

import numpy as np
import pytest
from numpyro.infer import RenyiELBO
from numpyro.infer.autoguide import (
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)

import numpyro_klmodes as klm

from ..helpers import (
    audit,
    codes,
    compare,
    equicorrelated,
    fit,
    regression,
    regression_data,
    regression_posterior,
    repair,
)


def random_covariance(dim, seed=0):
    root = np.random.default_rng(seed).normal(size=(dim, 2 * dim))
    return root @ root.T / dim


@pytest.mark.parametrize("cov", [equicorrelated(0.99), random_covariance(50)], ids=["0.99", "50"])
def test_mean_field_loses_what_theory_says(cov):
    model, conditional = klm.models.correlated_gaussian(cov), 1 / np.diag(np.linalg.inv(cov))
    result = compare(model, [AutoNormal, AutoMultivariateNormal])
    scale = result.fits["AutoNormal"].params["x_auto_scale"]
    np.testing.assert_allclose(scale**2, conditional, rtol=0.02)
    report, ratio = result["AutoNormal"], np.sqrt(conditional / np.diag(cov))
    np.testing.assert_allclose(report.variance["sd_ratio"], ratio, rtol=0.05)
    np.testing.assert_allclose(report.variance["mean_field_sd_ratio"], ratio, rtol=0.08)
    assert "too_narrow" in codes(report)
    assert report.kl.factorization == pytest.approx(klm.theory.mean_field_kl(cov), rel=0.02)
    assert abs(report.kl.total - report.kl.factorization) < 0.03
    assert result["AutoMultivariateNormal"].verdict == "trustworthy"


def test_many_weak_correlations_fail_jointly():
    report = compare(klm.models.correlated_gaussian(equicorrelated(0.3, 50)), [AutoDiagonalNormal])[
        "AutoDiagonalNormal"
    ]
    assert report.verdict == "unreliable"
    assert "too_narrow_jointly" in codes(report)
    assert report.checks.loc["joint_sd_ratio", "value"] == pytest.approx(0.213, abs=0.015)
    assert (report.worst_direction > 0).all()
    assert repair(report).report.verdict == "trustworthy"


def test_a_displaced_mean_is_blamed_on_optimization():
    cov, delta = equicorrelated(0.9), np.array([0.5, -0.2])
    model = klm.models.correlated_gaussian(cov)
    params = {"x_auto_loc": delta, "x_auto_scale": np.sqrt([0.19, 0.19])}
    report = audit(model, AutoNormal(model), params)
    assert report.kl.optimization == pytest.approx(
        delta @ np.linalg.solve(cov, delta) / 2, abs=0.03
    )
    assert {"not_converged", "shifted", "too_narrow"} <= set(codes(report))
    better = repair(report)
    assert isinstance(better.guide, AutoMultivariateNormal)
    assert better.report.kl.total < 0.05


def test_three_causes_at_once():
    cov, centre = equicorrelated(0.8), np.array([9.0, -9.0])
    model = klm.models.gaussian_mixture([0.7, 0.3], [-centre, centre], [cov, cov])
    params = {"auto_loc": centre + np.array([0.6, 0.0]), "auto_scale": np.array([0.6, 0.6])}
    kl = audit(model, AutoDiagonalNormal(model), params).kl
    assert kl.optimization == pytest.approx(0.5, abs=0.03)
    assert kl.factorization == pytest.approx(klm.theory.mean_field_kl(cov), abs=0.03)
    assert kl.modes == pytest.approx(-np.log(0.3), abs=0.03)
    assert abs(kl.shape) < 0.03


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


def test_full_covariance_fit_recovers_from_a_nearly_singular_factor():
    x, y = regression_data(rows=300, columns=60, rho=0.5)
    result = fit(regression, AutoMultivariateNormal, model_args=(x, y), num_starts=8)
    root = np.asarray(result.params["auto_scale_tril"], float)
    assert list(result.optima["starts"]) == [8]
    np.testing.assert_allclose(
        np.diag(root @ root.T), np.diag(regression_posterior(x, y)[1]), rtol=0.02
    )
