"""What the results of a comparison hold."""

import json

import pytest

from ..cases import LIGHT


def test_comparison_shares_one_reference(two_mode_comparison):
    result = two_mode_comparison
    assert list(result) == list(result.table.index) == ["AutoNormal", "AutoDiagonalNormal"]
    assert result["AutoNormal"].reference is result["AutoDiagonalNormal"].reference
    assert "missed_mode" in str(result)


def test_report_is_plain_json(two_mode_reports):
    loaded = json.loads(json.dumps(two_mode_reports[LIGHT].to_dict(), allow_nan=False))
    assert loaded["verdict"] == "unreliable"
    assert loaded["modes"][0]["posterior_mass"] == pytest.approx(0.6, abs=0.01)
