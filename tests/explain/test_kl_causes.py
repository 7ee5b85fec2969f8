"""The KL and its causes, where theory is exact."""

import numpy as np
import pytest
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal, AutoNormal

import numpyro_klmodes as klm

from ..cases import HEAVY, LIGHT, two_sites, two_sites_guide
from ..helpers import audit, codes, compare, equicorrelated, repair


def random_covariance(dim, seed=0):
    root = np.random.default_rng(seed).normal(size=(dim, 2 * dim))
    return root @ root.T / dim


@pytest.mark.parametrize("cov", [equicorrelated(0.99), random_covariance(36)], ids=["0.99", "36"])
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


def test_kl_and_its_causes(two_mode_reports):
    for optimum, report in two_mode_reports.items():
        assert report.kl.total == pytest.approx(optimum.kl, abs=0.02)
        assert sum(report.kl.causes.values()) == pytest.approx(report.kl.total)
    assert two_mode_reports[HEAVY].kl.modes == pytest.approx(-np.log(0.6), abs=0.02)
    assert two_mode_reports[LIGHT].kl.modes == pytest.approx(-np.log(0.4), abs=0.02)


def test_hand_written_guide_gets_the_causes_of_a_gaussian(two_sites_reference):
    params = {"m": np.array([1.5, -1, 0.5]), "s": np.array([0.5, 0.5, 0.2])}
    report = audit(two_sites, two_sites_guide, params, reference=two_sites_reference)
    assert report.kl.optimization == pytest.approx(0.5, abs=0.01)
    assert report.kl.factorization == pytest.approx(0, abs=0.01)
