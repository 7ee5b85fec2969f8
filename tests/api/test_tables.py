"""Tables work from draws alone."""

import numpy as np
import pytest

import numpyro_klmodes as klm

from ..cases import LIGHT
from ..helpers import SEED


@pytest.mark.parametrize("guide_shape", [(8000, 3), (1, 8000, 3), (4, 2000, 3)])
@pytest.mark.parametrize("reference_shape", [(8000, 3), (4, 2000, 3), (100, 80, 3)])
def test_variance_table_takes_draws_with_or_without_chains(guide_shape, reference_shape):
    rng, scales = np.random.default_rng(SEED), np.array([1.0, 0.5, 1.0])
    guide = rng.normal(size=guide_shape) * scales + [0, 0, 1]
    table = klm.variance_table({"x": guide}, {"x": rng.normal(size=reference_shape), "other": 0})
    assert np.all(np.abs(table["sd_ratio"] - scales) < 4.5 * table["sd_ratio_se"])
    assert list(table["verdict"]) == ["trustworthy", "unreliable", "unreliable"]
    np.testing.assert_allclose(table["coverage"], [0.95, 0.673, 0.83], atol=0.025)


def test_tables_from_draws_agree_with_the_report(two_mode_reports):
    report = two_mode_reports[LIGHT]
    draws = report.draws["guide"]
    modes = klm.mode_table(draws, report.reference)
    np.testing.assert_allclose(modes["guide_mass"], report.modes["guide_mass"])
    for other in (report.reference, report.draws["reference"], report.reference.samples):
        table = klm.variance_table(draws, other)
        assert table.loc["x", "sd_ratio"] == pytest.approx(report.variance.loc["x", "sd_ratio"])
        assert table.loc["x", "verdict"] == "unreliable"
