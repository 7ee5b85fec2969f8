"""Bounds, numerical failures and tails: each is called what it is."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_klmodes.adapters.model import FlatModel
from numpyro_klmodes.posterior.search import Search
from numpyro_klmodes.posterior.target import Target

from ..helpers import (
    SEED,
    assert_moments,
    audit,
    codes,
    density_model,
    fit,
    fixed_guide,
    reference,
    repair,
)


def rounded_kernel():
    x = np.linspace(0, 8, 50)
    y = np.cos(x) + 1e-4 * np.random.default_rng(0).normal(size=50)
    length = numpyro.sample("length", dist.LogNormal())
    cov = jnp.exp(-(np.subtract.outer(x, x) ** 2) / (2 * length**2)) + 1e-8 * jnp.eye(50)
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(50), cov), obs=y)


def test_a_kernel_that_rounding_makes_indefinite_is_no_posterior():
    report = audit(rounded_kernel, fixed_guide(length=dist.LogNormal(-0.7, 0.01)), {})
    assert (report.verdict, codes(report)[0]) == ("inconclusive", "numerical_failure")
    assert "enable_x64" in report.findings[0].message
    assert report.variance["posterior_mean"].isna().all()
    with pytest.raises(ValueError, match="NaN"):
        repair(report)


def test_a_fit_against_such_a_failure_is_not_converged():
    with pytest.warns(UserWarning, match="NaN or overflows"):
        assert not fit(rounded_kernel).converged


FAILURES = {
    "NaN": lambda x: jnp.where(x > 0.5, jnp.nan, -(x**2) / 2),
    "underflow": lambda x: jnp.log(2 * jnp.exp(-(x**2) / 2 - 707.5)),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_beside_the_draws_is_not_a_bound(name):
    found = reference(density_model(FAILURES[name]), target_ess=400)
    assert "NaN or overflows" in found.problems[0]
    assert np.isnan(found.log_evidence)


def test_a_real_bound_is_one():
    model = density_model(lambda x: jnp.where(x > 0.5, -jnp.inf, -(x**2) / 2))
    exact = stats.truncnorm(-np.inf, 0.5)
    report = audit(model, fixed_guide(x=dist.Normal(exact.mean(), exact.std())), {})
    assert report.reference.reliable
    assert codes(report)[0] == "outside_support"
    share, error = report.checks.loc["outside_support", ["value", "se"]]
    assert share == pytest.approx(stats.norm.sf(0.5, exact.mean(), exact.std()), abs=4.5 * error)


def test_a_solver_that_gives_up_far_from_the_mass_does_no_harm():
    def solve(x):
        if abs(x) > 8:
            raise RuntimeError("too many steps")
        return np.zeros((), x.dtype)

    def log_density(x):
        x_value = jax.lax.stop_gradient(x)
        failure = jax.lax.cond(
            jnp.abs(x) > 8, lambda: jax.pure_callback(solve, x_value, x_value), lambda: 0 * x_value
        )
        return -(x**2) / 2 + failure

    found = reference(density_model(log_density), target_ess=1000)
    assert found.reliable
    assert_moments(found.samples["x"], 0, 1, ess=1000)


@pytest.mark.parametrize("sd", [4, 500], ids=["in the model", "in the guide"])
def test_overflow_in_far_draws_is_not_a_matter_of_support(sd):
    def model():
        numpyro.factor("wall", -jnp.exp(numpyro.sample("x", dist.LogNormal())))

    report = audit(model, AutoNormal(model), {"x_auto_loc": 0.0, "x_auto_scale": sd})
    assert codes(report)[0] == "overflow"
    assert report.checks.loc["outside_support", "value"] == 0
    assert report.kl.total is None


def test_a_normal_guide_on_a_positive_site_is_told_so():
    report = audit(fixed_guide(x=dist.Gamma(3, 1)), fixed_guide(x=dist.Normal(3, 3**0.5)), {})
    assert codes(report)[0] == "outside_support"
    assert "LogNormal" in report.findings[0].message
    assert report.missed_mass == 0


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
    search = Search(Target(FlatModel(model, (), None)), np.random.default_rng(SEED), fold=False)
    assert search.runaway_sites == ["x"] * is_improper
