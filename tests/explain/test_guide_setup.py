"""Findings about how a guide was set up: on which data, under what, and in which order."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO, autoguide

from ..cases import mean_field
from ..helpers import (
    KEY,
    assert_moments,
    audit,
    codes,
    fixed_guide,
    regression,
    regression_data,
    run_svi,
)


@pytest.mark.parametrize("kind", ["autoguide", "hand-written"])
def test_a_guide_fitted_to_other_data_is_not_blamed_on_the_shape(kind):
    x, y = regression_data()
    guide = autoguide.AutoNormal(regression) if kind == "autoguide" else mean_field
    result = run_svi(regression, guide, x, y, step_size=0.1)
    report = audit(regression, guide, result, model_args=(x, y + 300 * x[:, 0]))
    assert codes(report)[0] == ("other_data" if kind == "autoguide" else "not_converged")
    assert "not Gaussian" not in " ".join(finding.message for finding in report.findings)
    assert report.kl.optimization == pytest.approx(report.kl.total, abs=0.5)


@pytest.mark.parametrize("moves", [False, True], ids=["fixed bound", "moving bound"])
def test_a_guide_first_run_under_vmap(moves):
    def model():
        upper = numpyro.sample("upper", dist.Gamma(400.0, 200.0))
        bound = upper if moves else jnp.sqrt(4.0)
        x = numpyro.sample("share", dist.Uniform(0, bound))
        numpyro.factor("hump", dist.Beta(8.0, 8.0, validate_args=False).log_prob(x / bound))

    guide = autoguide.AutoDiagonalNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(lambda i: 0.05 * 0.997**i), Trace_ELBO(8))
    run = jax.vmap(lambda key: svi.run(key, 1500, progress_bar=False, stable_update=True).params)
    report = audit(model, guide, {n: v[0] for n, v in run(jax.random.split(KEY)).items()})
    assert_moments(report.reference.samples["upper"], 2, 0.1)
    assert bool(report) != moves
    assert ("lost_bound" in codes(report)) == moves


def test_a_new_flat_guide_inside_a_function_is_judged_as_drawn_and_left_alone():
    model = fixed_guide(slope=dist.Normal(5, 1), intercept=dist.Normal(-5, 1))
    inner = autoguide.AutoDiagonalNormal(model)
    params = {"auto_loc": np.array([5.0, -5.0]), "auto_scale": np.ones(2)}
    report = audit(model, lambda: inner(), params)
    assert (report.verdict, codes(report)[0]) == ("unreliable", "site_order")
    assert inner.prototype_trace is None
