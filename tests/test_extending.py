"""A new check, reference method or guide family takes its own code and one entry in a list."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_klmodes import checks, reference
from numpyro_klmodes.repairs import families

from . import toys
from .helpers import audit, codes, density_model, fixed_guide, repair


@pytest.fixture
def with_grid(monkeypatch):
    monkeypatch.setattr(reference, "METHODS", (*reference.METHODS, toys.Grid()))


def test_a_check(monkeypatch):
    # A log-gamma posterior, whose skew of −0.62 the usual limits allow a Gaussian to lack.
    model, exact = density_model(lambda x: 3 * x - np.e**x), stats.loggamma(3)
    guide = fixed_guide(x=dist.Normal(exact.mean(), exact.std()))
    before = audit(model, guide, {})
    monkeypatch.setattr(checks, "CHECKS", (*checks.CHECKS, (toys.SKEW,)))
    after = audit(model, guide, {}, reference=before.reference)
    assert (before.verdict, after.verdict) == ("trustworthy", "unreliable")
    assert codes(after) == ["wrong_skew"]
    assert after.checks.loc["skew", "value"] == pytest.approx(-exact.stats("s"), abs=0.2)
    assert "The skew of x is off by" in str(after)


def test_a_reference_method(with_grid):
    model = density_model(lambda x: -((x - 2) ** 2) / 18)
    report = audit(model, fixed_guide(x=dist.Normal(2, 1.5)), {}, reference="grid")
    row = report.variance.loc["x"]
    assert (report.method, report.verdict) == ("grid", "unreliable")
    assert abs(row["sd_ratio"] - 0.5) < 4.5 * row["sd_ratio_se"]
    assert report.log_evidence == pytest.approx(np.log(3 * np.sqrt(2 * np.pi)))
    assert "Reference: a grid, 1 mode" in str(report)
    assert (repaired := repair(report).report).verdict == "trustworthy"
    assert repaired.method == "grid"


def test_its_own_problem_stops_a_pass(with_grid):
    far = dist.Normal(58.0, 1.0)
    report = audit(fixed_guide(x=far), fixed_guide(x=far), {}, reference="grid")
    assert (report.verdict, codes(report)[0]) == ("inconclusive", "reference_unreliable")
    assert "of the mass is at the grid's ends" in report.reference.problems[0]


def test_a_guide_family(monkeypatch):
    report = audit(fixed_guide(x=dist.StudentT(3, 1, 2)), fixed_guide(x=dist.Normal()), {})
    monkeypatch.setattr(families, "FAMILIES", (toys.STUDENT, *families.FAMILIES))
    better = repair(report)
    assert (better.report.verdict, better.divergence) == ("trustworthy", "forward")
    assert better.params == {}  # every built-in family has some
    assert better.report.kl.total < 0.01 + 4.5 * better.report.kl.total_se
