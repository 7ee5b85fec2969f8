"""What the results of a comparison hold."""

import json

import pytest

from ..cases import LIGHT, TWO_MODES
from ..helpers import compare


def test_comparison_shares_one_reference(two_mode_comparison):
    result = two_mode_comparison
    assert list(result) == list(result.table.index) == ["AutoNormal", "AutoDiagonalNormal"]
    assert result["AutoNormal"].reference is result["AutoDiagonalNormal"].reference
    assert "missed_mode" in str(result)


def test_report_is_plain_json(two_mode_reports):
    loaded = json.loads(json.dumps(two_mode_reports[LIGHT].to_dict(), allow_nan=False))
    assert loaded["verdict"] == "unreliable"
    assert loaded["modes"][0]["posterior_mass"] == pytest.approx(0.6, abs=0.01)


def test_a_guide_with_its_params_is_audited_as_it_stands(two_mode_comparison):
    known, fitted = two_mode_comparison["AutoNormal"], two_mode_comparison.fits["AutoNormal"]
    early = {**fitted.params, "x_auto_loc": fitted.params["x_auto_loc"] + 1}
    guides = {"early": (fitted.guide, early), "done": fitted}
    result = compare(TWO_MODES, guides, reference=known.reference)
    assert [fit.converged for fit in result.fits.values()] == [False, True]
    assert result["early"].kl.optimization == pytest.approx(0.5, abs=0.05)  # one sd off
