"""Repairs of funnels and skews, what a report calls them, and what a failure says."""

import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm
from numpyro_klmodes.repairs import families

from .. import funnels
from ..helpers import KEY, audit, codes, equicorrelated, fixed_guide, repair, run_svi

Y = np.random.default_rng(0).normal(1, 1.3, 8)


def report_of(model, steps=1500):
    guide = AutoNormal(model)
    return audit(model, guide, run_svi(model, guide, steps=steps, particles=1))


def assert_right(better, exact):
    assert better.report.verdict == "trustworthy"
    draws = Predictive(better.guide, params=better.params, num_samples=8000)(KEY)[exact.site]
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    shares = np.mean(np.reshape(draws, (8000, -1))[:, :1] < exact.quantile(levels), axis=0)
    np.testing.assert_allclose(shares, levels, atol=0.06)


@pytest.mark.parametrize("form", ["centred", "factor"])
def test_a_funnel_is_named_and_repaired(form):
    exact = funnels.schools(Y, 1.0, dist.HalfCauchy(2.0), form)
    report = report_of(exact.model)
    (message,) = (f.message for f in report.findings if f.code == "dependent_spread")
    assert message.startswith("The spread of ")
    assert all(part in message for part in ("theta", "depends on tau, which this guide cannot"))
    assert ("AutoHierarchical" in message) == (form == "centred")
    assert f"as {report.kl.why_shape})" in " ".join(str(report).split())
    assert_right(repair(report), exact)


def test_small_rates_get_their_skew():
    exact = funnels.small_rates(np.array([0, 0, 1, 0, 3, 0]), 0.3)
    report = report_of(exact.model)
    assert "dependent_spread" not in codes(report)
    assert_right(better := repair(report), exact)
    guide = pickle.loads(pickle.dumps(better.guide.transport))
    assert np.isfinite(guide.log_density(np.zeros((1, 6)))).all()
    assert better.guide.median(better.params)["rate"][0] == pytest.approx(
        exact.quantile(0.5), rel=0.4
    )
    more = run_svi(exact.model, better.guide, steps=300, step_size=0.005, init_params=better.params)
    assert -more.losses[-100:].mean() == pytest.approx(exact.log_evidence, abs=0.2)


def test_keep_family_only_trains():
    def model():
        numpyro.sample("x", dist.Normal(4, 2))

    def guide():
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("x", dist.Normal(numpyro.param("loc", 0.0), scale))

    better = repair(audit(model, guide, {"loc": 0.0, "scale": 0.1}), keep_family=True)
    assert (better.guide, better.report.verdict) == (guide, "trustworthy")
    assert better.params == pytest.approx({"loc": 4, "scale": 2}, rel=0.05)
    with pytest.raises(ValueError, match="keep_family has nothing to train"):
        repair(audit(model, fixed_guide(x=dist.Normal()), {}), keep_family=True)


@pytest.mark.parametrize("keep_family", [True, False])
def test_a_failure_says_what_came_closest_and_how_close(keep_family, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", families.FAMILIES[:1])
    report = report_of(klm.models.correlated_gaussian(equicorrelated(0.96)))
    better = repair(report, keep_family=keep_family)
    assert (type(better.guide), better.report.verdict) == (AutoNormal, "unreliable")
    failure, ratio = better.report.findings[0], better.report.checks.loc["sd_ratio", "value"]
    assert failure.code == "repair_failed"
    assert all(
        part in failure.message for part in ("AutoNormal", "its sd_ratio is 0.2", "limit of 0.85")
    )
    assert ratio == pytest.approx(0.28, rel=0.1)
    # The advice must not lead back to the call that has just failed.
    assert ("klm.repair" in " ".join(map(str, better.report.findings))) == keep_family
    assert ("Without keep_family" in failure.message) == keep_family


def test_a_report_pickles_though_its_guide_cannot():
    report = pickle.loads(
        pickle.dumps(audit(klm.models.funnel(), lambda: klm.models.funnel()(), {}))
    )
    assert report.verdict != "unreliable"
    with pytest.raises(ValueError, match="pickle could not hold"):
        repair(report, keep_family=True)
