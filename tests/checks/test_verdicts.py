"""Plainly wrong guides fail for the right reason, and exact ones are not blamed."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

import numpyro_klmodes as klm
from numpyro_klmodes import models

from ..cases import BROAD, LIGHT, TWO_MODES
from ..helpers import audit, codes, compare, density_model, equicorrelated, fixed_guide, repair


def test_light_fit_misses_the_heavy_mode(two_mode_reports):
    report = two_mode_reports[LIGHT]
    assert report.verdict == "unreliable"
    assert codes(report)[0] == "missed_mode"
    assert report.captured_mode == 1
    assert report.missed_mass == pytest.approx(0.6, abs=0.02)
    assert list(report.modes["captured"]) == [False, True]
    row = report.variance.loc["x"]
    assert abs(row["sd_ratio"] - LIGHT.scale / TWO_MODES.sd["x"]) < 4.5 * row["sd_ratio_se"]
    assert row["sd_ratio_in_mode"] == pytest.approx(LIGHT.scale, rel=0.08)
    lost = row["lost_between_modes"] + row["lost_within_modes"]
    assert lost == pytest.approx(1 - row["variance_ratio"])


def test_broad_fit_straddles_and_is_no_mode(two_mode_comparison, two_mode_reports):
    guide = two_mode_comparison.fits["AutoNormal"].guide
    fresh = audit(TWO_MODES, guide, {"x_auto_loc": BROAD.loc, "x_auto_scale": BROAD.scale})
    for report in (two_mode_reports[BROAD], fresh):
        assert report.verdict == "unreliable"
        assert codes(report)[0] == "straddles_modes"
        assert "not_converged" not in codes(report)
        assert len(report.modes) == 2
        assert report.captured_mode is None


def test_many_weak_correlations_fail_jointly():
    report = compare(klm.models.correlated_gaussian(equicorrelated(0.3, 50)), [AutoDiagonalNormal])[
        "AutoDiagonalNormal"
    ]
    assert report.verdict == "unreliable"
    assert "too_narrow_jointly" in codes(report)
    assert report.checks.loc["joint_sd_ratio", "value"] == pytest.approx(0.213, abs=0.015)
    assert (report.worst_direction > 0).all()
    assert repair(report).report.verdict == "trustworthy"


def test_exact_guide_for_a_funnel_is_not_blamed_for_the_reference():
    model = models.funnel()
    assert audit(model, lambda: model(), {}).verdict != "unreliable"


def test_exact_guide_for_heavy_tails_passes():
    def model():
        numpyro.sample("scale", dist.HalfCauchy(1.0))

    report = audit(model, fixed_guide(scale=dist.HalfCauchy(1.0)), {})
    assert report.verdict == "trustworthy"
    assert "heavy_tails" in codes(report)
    narrow = fixed_guide(scale=dist.HalfCauchy(0.4))
    assert "too_narrow" in codes(audit(model, narrow, {}, reference=report.reference))


def test_a_light_far_mode_is_not_excused_as_a_heavy_tail():
    model = models.gaussian_mixture([0.99, 0.01], [[0.0], [40.0]], [[[1.0]]] * 2, 100.0)
    report = audit(model, fixed_guide(x=dist.Normal(np.zeros(1), 1).to_event(1)), {})
    assert report.verdict == "unreliable"
    assert "too_narrow" in codes(report)


def test_a_heavy_tail_in_the_guide_alone_is_no_excuse():
    parts = dist.Normal(0, 1), dist.Cauchy(0, 100)
    guide = fixed_guide(x=dist.Mixture(dist.Categorical(np.array([0.985, 0.015])), list(parts)))
    assert "too_wide" in codes(audit(fixed_guide(x=parts[0]), guide, {}))


def test_a_guide_that_fills_a_shell_fails_with_every_marginal_right():
    model = density_model(lambda x: -(((jnp.linalg.norm(x) - 3) / 0.1) ** 2) / 2, (3,))
    report = audit(model, fixed_guide(x=dist.Normal(np.zeros(3), np.sqrt(3)).to_event(1)), {})
    assert report.verdict == "unreliable"
    assert report.checks.loc["empty_space", "verdict"] == "unreliable"


@pytest.mark.parametrize("sd", [4, 500], ids=["in the model", "in the guide"])
def test_overflow_in_far_draws_is_not_a_matter_of_support(sd):
    def model():
        numpyro.factor("wall", -jnp.exp(numpyro.sample("x", dist.LogNormal())))

    report = audit(model, AutoNormal(model), {"x_auto_loc": 0.0, "x_auto_scale": sd})
    assert codes(report)[0] == "overflow"
    assert report.checks.loc["outside_support", "value"] == 0
    assert report.kl.total is None


def test_a_normal_guide_on_a_positive_site_is_told_so():
    report = audit(fixed_guide(x=dist.Gamma(3, 1)), fixed_guide(x=dist.Normal(3, 3**0.5)), {})
    assert codes(report)[0] == "outside_support"
    assert "LogNormal" in report.findings[0].message
    assert report.missed_mass == 0


def test_a_row_with_two_modes_is_not_judged_by_its_median():
    def two_modes(left, shift=0.0):
        weights = dist.Categorical(np.array([left, 1 - left]))
        return fixed_guide(
            x=dist.MixtureSameFamily(weights, dist.StudentT(3, np.array([-15.0, 15.0]) + shift))
        )

    report = audit(two_modes(0.51), two_modes(0.49), {})
    assert (report.verdict, report.variance.loc["x", "heavy_tailed"]) == ("trustworthy", True)
    assert "shifted" in codes(
        audit(two_modes(0.51), two_modes(0.51, 4.0), {}, reference=report.reference)
    )
