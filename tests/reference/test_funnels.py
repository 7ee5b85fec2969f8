"""The reference is right on funnels as they are written, or says that it is not."""

import pickle

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive

import numpyro_klmodes as klm

from .. import funnels
from ..helpers import KEY, audit, codes, fixed_guide, reference

RNG = np.random.default_rng(0)
Y, WALK = RNG.normal(1, 1.3, 8), np.cumsum(RNG.normal(0, 0.1, 30)) + RNG.normal(0, 0.5, 30)
CASES = {
    "schools written with factor": lambda: funnels.schools(Y, 1.0, dist.HalfCauchy(2.0), "factor"),
    "non-centred, with strong data": lambda: funnels.schools(
        Y, 0.05, dist.HalfCauchy(2.0), "non-centred"
    ),
    "a neck that no divergence shows": lambda: funnels.hidden_neck("centred"),
    "a walk": lambda: funnels.walk(WALK, 0.5, "centred"),
    "a walk in a scan": lambda: funnels.walk(WALK, 0.5, "scan"),
    "pooled rates": lambda: funnels.pooled_rates(RNG.binomial(20, 0.3, 10), 20),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_reliable_and_right(name):
    found = reference((exact := CASES[name]()).model)
    assert (found.problems, len(found.modes)) == ((), 1)
    assert np.abs(funnels.errors(found, exact)).max() < 4.5


def test_a_large_funnel_written_with_factor_is_one_mode():
    y = np.cumsum(RNG.normal(0, 0.05, 110)) + RNG.normal(0, 0.5, 110)
    found = reference((exact := funnels.walk(y, 0.5, "factor")).model, target_ess=1000)
    assert (found.problems, len(found.modes)) == ((), 1)
    assert np.abs(funnels.errors(found, exact)).max() < 4.5


def test_own_draws_that_keep_out_of_the_neck_are_replaced():
    exact = funnels.funnel(9, 3.0)
    draws = {
        name: np.asarray(x) for name, x in Predictive(exact.model, num_samples=4400)(KEY).items()
    }
    shallow = np.flatnonzero(draws["v"] > exact.quantile(0.015))[:4000]
    own = {name: x[shallow].reshape(4, 1000, *x.shape[1:]) for name, x in draws.items()}
    guide = fixed_guide(v=dist.Normal(), x=dist.Normal(np.zeros(9)))
    report = audit(exact.model, guide, {}, reference=own)
    assert "reference_corrected" in codes(report)
    assert np.abs(funnels.errors(report.reference, exact)).max() < 4.5


def test_a_pickled_reference_samples_on_in_its_own_coordinates():
    model = klm.models.funnel()
    stored = pickle.loads(pickle.dumps(reference(model, target_ess=1000)))
    report = audit(
        model, lambda: model(), {}, reference=stored, var_names="v", tolerances={"mean_shift": 0.05}
    )
    assert report.reference.ess > 2 * stored.ess
    assert report.verdict != "unreliable"
