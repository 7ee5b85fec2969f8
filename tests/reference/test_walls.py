"""Bounds and numerical failures: each is called what it is."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from ..helpers import (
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


def test_hard_wall():
    found = reference(density_model(lambda x: jnp.where(x > 0, -(x**2) / 2, -jnp.inf)))
    assert found.reliable
    assert_moments(found.samples["x"], np.sqrt(2 / np.pi), np.sqrt(1 - 2 / np.pi), kurtosis=3.9)
