"""Models with too many dimensions for a square matrix."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.autoguide import AutoNormal

from ..benchmarks.large import hierarchy, hierarchy_data, hierarchy_sds
from ..cases import DIM, SCALES
from ..helpers import audit, codes, compare, density_model, fit, fixed_guide


def test_global_parameters_of_a_large_hierarchy_are_confirmed():
    y = hierarchy_data(8000)
    result = fit(hierarchy, model_args=(y,), num_starts=2)
    names = ["mu", "tau", "sigma"]
    tracemalloc.start()
    report = audit(
        hierarchy, result.guide, result, model_args=(y,), reference="local", var_names=names
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(report.variance["posterior_sd"], hierarchy_sds(y), rtol=0.1)
    assert report.variance["confirmed"].all()
    assert report.verdict == "unreliable"
    assert peak < 2**30  # one square matrix would take half of this


def test_a_non_centred_hierarchy_is_one_confirmed_mode():
    # Its density peaks at a large tau, far from all the mass.
    count = 8000
    y = np.random.default_rng(0).normal(1, 3.25**0.5, count)

    def model():
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(5))
        with numpyro.plate("groups", count):
            effect = numpyro.sample("effect", dist.Normal())
            numpyro.sample("y", dist.Normal(mu + tau * effect, 1), obs=y)

    guide = fixed_guide(
        mu=dist.Normal(), tau=dist.LogNormal(), effect=dist.Normal(0, np.ones(count)).to_event(1)
    )
    report = audit(model, guide, {}, reference="local", var_names=["mu", "tau"])
    total = y.var()  # of a group, with its effect integrated out
    exact = np.array([total**0.5, total / (2 * (total - 1)) ** 0.5]) / count**0.5
    np.testing.assert_allclose(report.variance["posterior_sd"], exact, rtol=0.03)
    assert len(report.modes) == 1


def sum_to_zero():
    x = numpyro.sample("x", dist.Normal(0, SCALES).to_event(1))
    numpyro.sample("sum", dist.Normal(jnp.sum(x / SCALES), 0.1), obs=0.0)


def test_a_tight_constraint_slows_neither_nuts_nor_fit_and_is_checked():
    result = fit(sum_to_zero, num_starts=2)
    np.testing.assert_allclose(result.params["x_auto_scale"], SCALES / 101**0.5, rtol=0.05)
    # The prior has every marginal right, and is 228 times too wide along the sum.
    report = audit(sum_to_zero, fixed_guide(x=dist.Normal(0, SCALES).to_event(1)), {})
    assert report.reference.reliable
    assert report.reference._posterior.state.gradients < 200_000
    np.testing.assert_allclose(report.variance["posterior_sd"], SCALES, rtol=4.5 / 2000**0.5)
    assert (report.verdict, codes(report)[0]) == ("unreliable", "too_wide_jointly")
    lines = str(report).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


def test_what_low_rank_cannot_reach_is_not_available():
    def log_density(x):  # an autoregression with unit variances
        return -(x[0] ** 2 + jnp.sum((x[1:] - 0.8 * x[:-1]) ** 2) / 0.36) / 2

    guides = {"mean-field": AutoNormal}
    report = compare(density_model(log_density, (DIM,)), guides, reference="local")["mean-field"]
    solved = report.variance["local_sd"].iloc[report.reference._posterior.solved]
    assert len(solved) == 64
    np.testing.assert_allclose(solved, 1, rtol=0.02)
    assert report.variance["local_sd"].notna().all()
    assert report.variance["posterior_sd"].isna().all()
    assert report.verdict == "unreliable"
    assert "not_converged" not in codes(report)
    assert (report.kl.total, report.kl.factorization, report.kl.shape) == (None, None, None)
    assert "full covariance" in report.unavailable["kl.factorization"]
