"""The main job on the two-component mixture, against quadrature."""

import json

import numpy as np
import pytest
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

import numpyro_klmodes as klm

from ..helpers import KEY, audit, codes, compare, fit, loc_and_scale, repair

MODEL = klm.models.two_component_mixture(0.6, 3.2)
HEAVY, LIGHT, BROAD = klm.theory.mixture_optima(0.6, 3.2)


@pytest.fixture(scope="module")
def comparison():
    return compare(MODEL)


@pytest.fixture(scope="module")
def reports(comparison):
    guide, shared = comparison.fits["AutoNormal"].guide, comparison["AutoNormal"].reference
    return {
        optimum: audit(
            MODEL,
            guide,
            {"x_auto_loc": optimum.loc, "x_auto_scale": optimum.scale},
            reference=shared,
        )
        for optimum in (HEAVY, LIGHT, BROAD)
    }


@pytest.mark.parametrize("name", ["AutoNormal", "AutoDiagonalNormal"])
def test_fit_lists_the_optima_best_first(comparison, name):
    result = comparison.fits[name]
    assert 2 <= len(result.optima) <= 3
    assert result.optima["starts"].sum() == 32
    assert result.converged
    for solution, exact in zip(result.solutions, (HEAVY, LIGHT, BROAD), strict=False):
        np.testing.assert_allclose(loc_and_scale(solution.params), exact[:2], atol=0.02)
        assert solution.elbo == pytest.approx(-exact.kl, abs=0.01)


@pytest.mark.parametrize("guide", [AutoNormal, AutoDiagonalNormal])
def test_one_start_stays_in_its_basin(guide):
    result = fit(MODEL, guide, init={"x": -3.0})
    np.testing.assert_allclose(loc_and_scale(result.params), LIGHT[:2], atol=0.02)
    draws = Predictive(result.guide, params=result.params, num_samples=2000)(KEY)["x"]
    assert draws.mean() == pytest.approx(LIGHT.loc, abs=0.1)


def test_light_fit_misses_the_heavy_mode(reports):
    report = reports[LIGHT]
    assert report.verdict == "unreliable"
    assert codes(report)[0] == "missed_mode"
    assert report.captured_mode == 1
    assert report.missed_mass == pytest.approx(0.6, abs=0.02)
    assert list(report.modes["captured"]) == [False, True]
    row = report.variance.loc["x"]
    assert abs(row["sd_ratio"] - LIGHT.scale / MODEL.sd["x"]) < 4.5 * row["sd_ratio_se"]
    assert row["sd_ratio_in_mode"] == pytest.approx(LIGHT.scale, rel=0.08)
    lost = row["lost_between_modes"] + row["lost_within_modes"]
    assert lost == pytest.approx(1 - row["variance_ratio"])


def test_broad_fit_straddles_and_is_no_mode(comparison, reports):
    guide = comparison.fits["AutoNormal"].guide
    fresh = audit(MODEL, guide, {"x_auto_loc": BROAD.loc, "x_auto_scale": BROAD.scale})
    for report in (reports[BROAD], fresh):
        assert report.verdict == "unreliable"
        assert codes(report)[0] == "straddles_modes"
        assert "not_converged" not in codes(report)
        assert len(report.modes) == 2
        assert report.captured_mode is None


def test_kl_and_its_causes(reports):
    for optimum, report in reports.items():
        assert report.kl.total == pytest.approx(optimum.kl, abs=0.02)
        assert sum(report.kl.causes.values()) == pytest.approx(report.kl.total)
    assert reports[HEAVY].kl.modes == pytest.approx(-np.log(0.6), abs=0.02)
    assert reports[LIGHT].kl.modes == pytest.approx(-np.log(0.4), abs=0.02)


def test_repair_covers_both_modes(reports):
    better = repair(reports[LIGHT])
    assert isinstance(better.guide, klm.AutoGaussianMixture)
    assert better.report.verdict == "trustworthy"
    assert better.report.kl.total < 0.05
    draws = Predictive(better.guide, params=better.params, num_samples=4000)(KEY)["x"]
    assert np.mean(draws > 0) == pytest.approx(0.6, abs=0.035)
    assert not np.array_equal(
        better.report.reference.samples["x"], reports[LIGHT].reference.samples["x"]
    )


def test_comparison_shares_one_reference(comparison):
    assert list(comparison) == list(comparison.table.index) == ["AutoNormal", "AutoDiagonalNormal"]
    assert comparison["AutoNormal"].reference is comparison["AutoDiagonalNormal"].reference
    assert "missed_mode" in str(comparison)


def test_tables_from_draws_agree_with_the_report(reports):
    report = reports[LIGHT]
    draws = report.draws["guide"]
    modes = klm.mode_table(draws, report.reference)
    np.testing.assert_allclose(modes["guide_mass"], report.modes["guide_mass"])
    for other in (report.reference, report.draws["reference"], report.reference.samples):
        table = klm.variance_table(draws, other)
        assert table.loc["x", "sd_ratio"] == pytest.approx(report.variance.loc["x", "sd_ratio"])
        assert table.loc["x", "verdict"] == "unreliable"


def test_report_is_plain_json(reports):
    loaded = json.loads(json.dumps(reports[LIGHT].to_dict(), allow_nan=False))
    assert loaded["verdict"] == "unreliable"
    assert loaded["modes"][0]["posterior_mass"] == pytest.approx(0.6, abs=0.01)


def test_forward_fit_matches_moments_and_is_not_called_unconverged(comparison):
    result = fit(MODEL, divergence="forward")
    loc, scale = loc_and_scale(result.params)
    assert loc == pytest.approx(MODEL.mean["x"], rel=0.03)
    assert scale**2 == pytest.approx(MODEL.sd["x"] ** 2, rel=0.03)
    shared = comparison["AutoNormal"].reference
    assert "not_converged" not in codes(audit(MODEL, result.guide, result.params, reference=shared))
    both = compare(MODEL, [comparison.fits["AutoNormal"], result], reference=shared)
    assert list(both.table["divergence"]) == ["reverse", "forward"]


def test_fit_finds_a_broad_optimum_that_no_narrow_start_reaches():
    best = klm.theory.mixture_optima(0.5, 2.7)[0]
    result = fit(klm.models.two_component_mixture(0.5, 2.7))
    np.testing.assert_allclose(loc_and_scale(result.params), best[:2], atol=0.03)
