"""Guides whose every marginal is nearly right, against closed forms."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoMultivariateNormal

import numpyro_klmodes as klm

from ..benchmarks import false_passes
from ..helpers import SEED, audit, codes, fixed_guide, reference


@pytest.mark.parametrize(
    ("dim", "condition", "method"),
    [
        (1, "round", "nuts"),
        (3, "spectrum", "local"),
        (30, "stiff", "local"),
        (110, "series", "nuts"),
        (200, "spectrum", "nuts"),
    ],
)
def test_a_gaussian_with_one_bad_linear_function_never_passes(dim, condition, method):
    for guide, report in false_passes.audit_gaussians(SEED, dim, condition, method):
        assert report.verdict == ("trustworthy" if guide.kind == "good" else "unreliable")
        if guide.kind == "shifted" or dim <= 30:
            value, error = report.checks.loc["joint_shift", ["value", "se"]]
            # Noise in the metric adds up to 5%.
            assert value == pytest.approx(guide.shift, abs=4.5 * error + 0.05 * guide.shift)


def test_joint_faults_show_with_more_dimensions_than_draws():
    rng, dim = np.random.default_rng(SEED), 900
    maps = false_passes.posterior_maps(rng, dim, "stiff")
    model = fixed_guide(x=false_passes.normal_through(dim, maps))
    few = reference(model, target_ess=200, max_draws=800)
    for guide in false_passes.gaussian_guides(rng, dim, maps):
        report = audit(model, fixed_guide(x=guide.distribution), {}, reference=few)
        assert report.reference.samples["x"].size < dim**2
        assert not report
        check, exact = "joint_shift", guide.shift
        if guide.ratio != 1:
            check, exact = "joint_sd_ratio", guide.ratio
        value, error = report.checks.loc[check, ["value", "se"]]
        assert value == pytest.approx(exact, abs=4.5 * error + 0.05 * exact)


@pytest.mark.parametrize("method", ["nuts", "local"])
def test_a_shift_along_a_stiff_direction_is_measured_and_named(method):
    years = np.column_stack([np.ones(25), np.arange(2000.0, 2025.0)])
    cov = np.linalg.inv(years.T @ years)
    model = klm.models.correlated_gaussian(cov)
    params = {"auto_loc": np.array([1.0, 0]), "auto_scale_tril": np.linalg.cholesky(cov)}
    report = audit(model, AutoMultivariateNormal(model), params, reference=method)
    value, error = report.checks.loc["joint_shift", ["value", "se"]]
    assert value == pytest.approx(5, abs=4.5 * error)
    assert (report.variance["verdict"] == "trustworthy").all()
    assert "shifted_jointly" in codes(report)
    assert not report
    assert not report.verdict
    assert audit(model, AutoMultivariateNormal(model), {**params, "auto_loc": np.zeros(2)})


def test_opposite_shifts_within_two_modes_fail():
    def two_modes(offset):
        locs = np.zeros((2, 60))
        locs[:, 0], locs[:, 1:] = [8, -8], [[offset], [-offset]]
        return dist.MixtureSameFamily(
            dist.Categorical(np.full(2, 0.5)), dist.Normal(locs, 1).to_event(1)
        )

    report = audit(fixed_guide(x=two_modes(0)), fixed_guide(x=two_modes(0.17)), {})
    value, error, where = report.checks.loc["joint_shift", ["value", "se", "where"]]
    assert value == pytest.approx(0.17 * 59**0.5, abs=4.5 * error + 0.05)
    assert "in mode" in where
    assert report.verdict == "unreliable"


@pytest.mark.parametrize("name", false_passes.SHAPES)
def test_hidden_dependence_in_a_guide_fails(name):
    guide, model = false_passes.shape_pair(name, padding=20)
    report = audit(model, guide, {})
    assert (report.verdict, codes(report)[0]) == ("unreliable", "wrong_shape")
    assert "x" in report.checks.loc["joint_shape", "where"]


def test_hidden_dependence_fails_in_a_guide_with_no_density():
    model = false_passes.shape_pair("cross", padding=60)[1]
    report = audit(model, false_passes.cross_by_a_coin(60), {})
    assert (report.verdict, codes(report)[0]) == ("unreliable", "wrong_shape")


def test_a_kl_that_no_check_explains_fails():
    # Stripes too fine for the draws, with a KL of 2.1 from the smooth density.
    teeth = np.linspace(-4, 4, 2001)
    parts = dist.Normal(teeth, 0.004 / np.sqrt(2 * np.pi * np.e) / np.exp(2.1))
    stripes = dist.MixtureSameFamily(dist.Categorical(logits=-(teeth**2) / 2), parts)
    report = audit(fixed_guide(x=dist.Normal()), fixed_guide(x=stripes), {})
    assert (report.verdict, codes(report)) == ("unreliable", ["unexplained_kl"])
    assert report.kl.total == pytest.approx(2.1, abs=0.05)


def test_one_wide_direction_fails_in_a_large_guide_with_no_density():
    rng, dim = np.random.default_rng(SEED), 510
    maps = [false_passes.autoregression(dim, 0.6)]
    wide = false_passes.stretch(false_passes.random_axes(rng, dim, 1), np.array([1.9]))
    model = fixed_guide(x=false_passes.normal_through(dim, maps))
    guide = fixed_guide(extra=dist.Normal(), x=false_passes.normal_through(dim, [wide, *maps]))
    report = audit(model, guide, {})
    assert (report.verdict, codes(report)[0]) == ("unreliable", "too_wide_jointly")
