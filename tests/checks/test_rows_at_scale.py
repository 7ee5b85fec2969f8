"""Thousands of rows: a share of them may be let off, and none goes unchecked."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_klmodes as klm
from numpyro_klmodes.model import quantities

from ..helpers import audit, codes, fixed_guide


def normals():
    x = numpyro.sample("x", dist.Normal().expand([20]).to_event(1))
    numpyro.deterministic("spread", jnp.zeros(60).at[:].set(x[1]).at[31].set(x[0]))


def guide_with(first_sd):
    return fixed_guide(x=dist.Normal(0, np.r_[first_sd, np.ones(19)]).to_event(1))


@pytest.mark.parametrize(("share", "verdict"), [(0.04, "unreliable"), (0.05, "trustworthy")])
def test_a_share_of_the_rows_may_fail(share, verdict):
    report = audit(
        normals, guide_with(0.75), {}, var_names="x", tolerances={"share_of_rows": share}
    )
    assert report.verdict == verdict
    assert report.sites.loc["x", ["share_failing", "worst"]].tolist() == [0.05, "x[0]"]


def test_a_share_must_be_one():
    with pytest.raises(ValueError, match="share_of_rows"):
        klm.Tolerances(share_of_rows=1)


@pytest.mark.parametrize(("sd", "verdict"), [(0.7, "unreliable"), (1.0, "trustworthy")])
def test_an_entry_that_the_table_leaves_out_is_checked(sd, verdict, monkeypatch):
    for name, value in {
        "MAX_COMPUTED_ROWS": 10,
        "_SAMPLED_ROWS": 4,
        "_BATCH_ELEMENTS": 250_000,
    }.items():
        monkeypatch.setattr(quantities, name, value)
    report = audit(normals, guide_with(sd), {}, var_names="spread")
    assert (report.verdict, set(report.variance["verdict"])) == (verdict, {"trustworthy"})
    assert ("beyond_the_table" in codes(report)) == ("spread[31]" in str(report)) == (sd < 1)
