"""No reference or compiled program outlives a change of the model or of its data."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density

from ..helpers import assert_moments, audit, codes, fixed_guide, reference, repair

LIMITS = {"low": 0.0}


def bounded():
    x = numpyro.sample("x", dist.Normal(0, 1))
    numpyro.factor("bound", jnp.where(x > LIMITS["low"], 0, -jnp.inf))


def test_an_edit_in_place_is_seen_even_while_jax_holds_the_old_values():
    y = np.zeros(8)

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1), obs=y)

    users_own = jax.make_jaxpr(lambda mu: log_density(model, (), {}, {"mu": mu})[0])(0.0)
    on_device = jax.device_put(y)  # which may share the memory of JAX's copy
    guide = fixed_guide(mu=dist.Normal(0, 1 / 3))
    first = audit(model, guide, {})
    y += 9
    with pytest.raises(ValueError, match="other data"):
        audit(model, guide, {}, reference=first.reference)
    with pytest.raises(ValueError, match="stale"):
        repair(first)
    second = audit(model, guide, {})
    assert_moments(second.reference.samples["mu"], 8, 1 / 3)
    assert (first.verdict, second.verdict) == ("trustworthy", "unreliable")
    assert not on_device.any()
    del users_own


def test_a_change_where_the_reference_has_no_draws_replaces_it(monkeypatch):
    saved = pickle.dumps(reference(bounded))
    monkeypatch.setitem(LIMITS, "low", -50.0)
    report = audit(bounded, fixed_guide(x=dist.HalfNormal()), {}, reference=pickle.loads(saved))
    assert_moments(report.reference.samples["x"], 0, 1)
    assert "reference_corrected" in codes(report)


def test_data_that_only_a_deterministic_site_reads_are_current():
    new_x = {"value": jnp.ones(2)}

    def model():
        slope = numpyro.sample("slope", dist.Normal(1, 0.1))
        numpyro.deterministic("forecast", jax.jit(lambda b: b * new_x["value"])(slope))

    guide, params = AutoNormal(model), {"slope_auto_loc": 1.0, "slope_auto_scale": 0.1}
    first = audit(model, guide, params)
    new_x["value"] = jnp.full(2, 5.0)
    second = audit(model, guide, params, reference=first.reference)
    np.testing.assert_array_equal(*(r.reference.samples["slope"] for r in (first, second)))
    assert_moments(second.reference.samples["forecast"], 5, 0.5)
    assert second.variance.loc["forecast[0]", "guide_mean"] == pytest.approx(5, abs=0.03)
