"""What the results of a comparison hold."""

import json

import pytest

from ..cases import LIGHT


def test_comparison_shares_one_reference(two_mode_comparison):
    assert (
        list(two_mode_comparison)
        == list(two_mode_comparison.table.index)
        == ["AutoNormal", "AutoDiagonalNormal"]
    )
    assert (
        two_mode_comparison["AutoNormal"].reference
        is two_mode_comparison["AutoDiagonalNormal"].reference
    )
    assert "missed_mode" in str(two_mode_comparison)


def test_report_is_plain_json(two_mode_reports):
    loaded = json.loads(json.dumps(two_mode_reports[LIGHT].to_dict(), allow_nan=False))
    assert loaded["verdict"] == "unreliable"
    assert loaded["modes"][0]["posterior_mass"] == pytest.approx(0.6, abs=0.01)
