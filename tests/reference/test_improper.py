"""A posterior with no integral is named, and a merely long tail is not."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_klmodes.reference.search.rounds import Search

from ..helpers import audit, density_model, fixed_guide
from ..toys import job_for


def flat_scale():
    numpyro.sample("x", dist.ImproperUniform(dist.constraints.positive, (), ()))


def inverse_scale():
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.positive, (), ()))
    numpyro.factor("jeffreys", -jnp.log(x) - x)


TAILS = {
    "Gamma(0.001)": (fixed_guide(x=dist.Gamma(0.001, 1)), False),
    "Beta(0.01)": (fixed_guide(x=dist.Beta(0.01, 3)), False),
    "wide log-normal": (fixed_guide(x=dist.LogNormal(0, 100)), False),
    "Student-t(0.1)": (fixed_guide(x=dist.StudentT(0.1)), False),
    "huge scale": (fixed_guide(x=dist.Normal(0, 1e19)), False),
    "a period of 24": (density_model(lambda x: 9 * jnp.cos(x * np.pi / 12)), True),
    "flat scale": (flat_scale, True),
    "1 / x at zero": (inverse_scale, True),
    "1 / x at infinity": (density_model(lambda x: -jnp.log1p(x**2) / 2), True),
}


@pytest.mark.parametrize("name", TAILS)
def test_only_a_tail_with_no_integral_is_improper(name):
    model, is_improper = TAILS[name]
    search = Search(job_for(model))
    assert search.runaway_sites == ["x"] * is_improper


@pytest.mark.parametrize(
    "log_density",
    [lambda x: -((x[0] + x[1]) ** 2), lambda x: -(x[0] ** 2) - jnp.logaddexp(0, -x[1])],
    ids=["ridge", "separation"],
)
def test_improper_posterior_is_named(log_density):
    guide = fixed_guide(x=dist.Normal(np.zeros(2), 1).to_event(1))
    report = audit(density_model(log_density, (2,)), guide, {})
    assert report.verdict != "trustworthy"
    assert not report.reference.reliable
    assert "improper" in str(report)
