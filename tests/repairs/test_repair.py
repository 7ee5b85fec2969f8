"""A repair gives a guide that passes, and keeps what it can of the old one."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoLowRankMultivariateNormal

import numpyro_klmodes as klm

from ..cases import DIM, LIGHT, SCALES
from ..helpers import KEY, audit, codes, fit, repair


def test_repair_covers_both_modes(two_mode_reports):
    better = repair(two_mode_reports[LIGHT])
    assert isinstance(better.guide, klm.AutoGaussianMixture)
    assert better.report.verdict == "trustworthy"
    assert better.report.kl.total < 0.05
    draws = Predictive(better.guide, params=better.params, num_samples=4000)(KEY)["x"]
    assert np.mean(draws > 0) == pytest.approx(0.6, abs=0.035)
    assert not np.array_equal(
        better.report.reference.samples["x"], two_mode_reports[LIGHT].reference.samples["x"]
    )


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


def test_one_shared_factor_is_measured_explained_and_repaired():
    covariance = np.outer(SCALES, SCALES) * (1 + np.eye(DIM))

    def model():
        numpyro.sample("x", dist.LowRankMultivariateNormal(0 * SCALES, SCALES[:, None], SCALES**2))

    result = fit(model, num_starts=2)
    report = audit(model, result.guide, result, reference="local")
    np.testing.assert_allclose(report.variance["posterior_sd"], 2**0.5 * SCALES, rtol=0.02)
    assert report.log_evidence == pytest.approx(0, abs=0.02)
    error = report.kl.errors["factorization"]
    exact = klm.theory.mean_field_kl(covariance)
    assert report.kl.factorization == pytest.approx(exact, abs=4.5 * error + 0.01)
    better = repair(report)
    assert isinstance(better.guide, AutoLowRankMultivariateNormal)
    assert better.report.verdict == "trustworthy"
    assert better.report.kl.total < 0.05
