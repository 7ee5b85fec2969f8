"""The forms that data and the quantities of interest may take."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

from ..helpers import audit, fit, fixed_guide, regression, regression_data, regression_posterior


@pytest.mark.parametrize("kind", ["jax", "pandas", "lists", "pytree", "closure"])
def test_data_in_any_container(kind, regression_reference):
    x, y = regression_data()

    def from_tree(data, label, columns):
        assert label == "text"
        regression(data["x"][:, :columns], data["y"][0])

    model, args = {
        "jax": (regression, (jnp.asarray(x), jnp.asarray(y))),
        "pandas": (regression, (pd.DataFrame(x), pd.Series(y))),
        "lists": (regression, [x.tolist(), y.tolist()]),
        "pytree": (from_tree, ({"y": (y,), "x": x}, "text", 3)),
        "closure": (lambda: regression(x, y), ()),
    }[kind]
    mean, cov = regression_posterior(x, y)
    guide = fixed_guide(beta=dist.MultivariateNormal(mean, cov))
    # A stored reference is accepted only if the log density is the same.
    report = audit(model, guide, {}, model_args=args, reference=regression_reference)
    assert report.verdict == "trustworthy"
    assert abs(report.kl.total) < 0.01


def test_derived_quantities_and_var_names():
    x, y = regression_data(rho=0.9)

    def model(x, y):
        numpyro.sample("free", dist.Normal(2, 3))
        regression(x, y)

    result = fit(model, model_args=(x, y))
    options = {"model_args": (x, y), "derived": lambda draw: {"total": draw["beta"].sum()}}
    whole = audit(model, result.guide, result.params, **options)
    exact_sd = np.sqrt(regression_posterior(x, y)[1].sum())
    assert whole.variance.loc["total", "posterior_sd"] == pytest.approx(exact_sd, rel=0.05)
    assert list(whole.variance["verdict"].iloc[:2]) == ["trustworthy", "unreliable"]
    options |= {
        "reference": whole.reference,
        "derived": lambda draw: {"twice": 2 * float(draw["free"])},
    }
    part = audit(model, result.guide, result.params, var_names=["free", "twice"], **options)
    assert part.verdict == "trustworthy"
    assert part.variance.loc["twice", "posterior_sd"] == pytest.approx(6, rel=0.05)
