"""`predict_args`: the verdict is about the posterior predictive at new inputs."""

import json

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import numpyro_klmodes as klm
from numpyro_klmodes.model.flat import FlatModel
from numpyro_klmodes.model.predictions import Predictions

from ..helpers import (
    KEY,
    audit,
    codes,
    fixed_guide,
    reference,
    regression_data,
    regression_posterior,
)

DATA = regression_data(columns=2, rho=0.995)
MEAN, COV = regression_posterior(*DATA)
MEAN_FIELD_SD = np.diag(np.linalg.inv(COV)) ** -0.5
MEAN_FIELD = fixed_guide(beta=dist.Normal(MEAN, MEAN_FIELD_SD).to_event(1))
LIKE_THE_DATA, ACROSS = DATA[0][:5], np.array([[1.0, -1.0], [2.0, -2.0]])


def collinear(x, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([2]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ beta, 1), obs=y)


@pytest.fixture(scope="module")
def judge():
    known = reference(collinear, model_args=DATA, coords={"rows": np.arange(40)})
    return lambda **question: audit(
        collinear, MEAN_FIELD, {}, model_args=DATA, reference=known, **question
    )


def assert_ratios(rows, exact):
    assert np.all(np.abs(rows["sd_ratio"] - exact) < 4.5 * rows["sd_ratio_se"])


def test_a_ridge_fails_the_coefficients_and_only_the_predictions_across_it(judge):
    coefficients = judge()
    assert coefficients.verdict == "unreliable"
    assert_ratios(coefficients.variance, MEAN_FIELD_SD / np.diag(COV) ** 0.5)
    assert judge(predict_args=(LIKE_THE_DATA, None)).verdict == "trustworthy"

    x = np.vstack([LIKE_THE_DATA, ACROSS])
    report = judge(predict_kwargs={"x": x})
    exact = np.sqrt((1 + x**2 @ MEAN_FIELD_SD**2) / (1 + np.sum(x @ COV * x, axis=1)))
    assert_ratios(report.variance, exact)
    coverage = 2 * stats.norm.cdf(1.96 * exact) - 1
    np.testing.assert_allclose(report.variance["coverage"], coverage, atol=0.03)
    assert list(report.variance["verdict"]) == ["trustworthy"] * 5 + ["unreliable"] * 2
    assert codes(report)[0] == "overconfident"
    where = "(2 of the 2 beyond the data, 0 of the 5 within). Worst is y[6], at x = (2, -2)"
    assert where in report.findings[0].message
    assert json.loads(json.dumps(report.to_dict()))["verdict"] == "unreliable"

    ax = klm.plots.predictions(report, x=np.arange(7))
    edges = ax.collections[0].get_paths()[0].vertices[:, 1]
    sd = np.sqrt(1 + x[-1] @ COV @ x[-1])
    assert edges.min() == pytest.approx(x[-1] @ MEAN - 1.96 * sd, abs=0.2 * sd)
    assert ax.lines[-1].get_xdata().tolist() == [5, 6]
    assert "beyond the data" in [t.get_text() for t in report.plot().subfigs[0].legends[0].texts]


def test_var_names_and_derived_add_to_the_predictions(judge):
    derived = {"derived": lambda draw: {"total": float(np.sum(draw["y"]))}}
    x, labels = pd.DataFrame(ACROSS).to_numpy(), {"coords": {"rows": ["near", "far"]}}
    report = judge(predict_args=(x, np.zeros(2)), var_names=["beta", "total"], **derived, **labels)
    assert list(report.variance.index) == ["y[near]", "y[far]", "beta[0]", "beta[1]", "total"]
    exact = np.sqrt(2 + x.sum(axis=0) @ COV @ x.sum(axis=0))
    assert report.variance.loc["total", "posterior_sd"] == pytest.approx(exact, rel=0.05)
    assert set(report.reference.to_datatree().posterior) == {"beta"}


def test_discrete_outputs_are_judged_even_where_they_are_all_but_certain():
    def model(x):
        level = numpyro.sample("level", dist.Normal())
        numpyro.sample("seen", dist.Normal(level, 1), obs=0.0)
        if x is not None:
            numpyro.sample("hit", dist.Bernoulli(logits=level + x))
            numpyro.sample("count", dist.Poisson(10 * jnp.exp(level)))

    x, grid = (
        np.array([-12.0, -6, 0, 8]),
        stats.norm(0, 0.5**0.5).ppf(np.linspace(0, 1, 4001)[1:-1]),
    )
    question = {"model_args": (None,), "predict_args": (x,)}
    report = audit(model, fixed_guide(level=dist.Normal(0, 0.5**0.5)), {}, **question)
    assert report.verdict == "trustworthy"
    exact = special.expit(grid + x[:, None]).mean(axis=1)
    np.testing.assert_allclose(
        report.variance["posterior_mean"][:4], exact, atol=4.5 * 0.5 / 4000**0.5
    )
    narrow = fixed_guide(level=dist.Normal(0, 0.2))
    rows = audit(model, narrow, {}, reference=report.reference, **question).variance
    counts = np.arange(200)
    ours, theirs = (
        stats.poisson.cdf(counts, 10 * np.exp(scale * grid)[:, None]).mean(axis=0)
        for scale in (0.2 / 0.5**0.5, 1)
    )
    low, high = np.searchsorted(ours, [0.025, 0.975])
    assert rows.loc["count", "coverage"] == pytest.approx(theirs[high] - theirs[low - 1], abs=0.05)
    assert rows.loc["count", "verdict"] == "unreliable"


def test_a_scan_goes_on_from_its_fitted_steps():
    def walk(steps):
        scan(lambda last, _: (numpyro.sample("x", dist.Normal(last, 0.01)), None), 0.0, None, steps)

    predictions = Predictions(FlatModel(walk, (3,), None), (5,), None)
    x = predictions({"x": jnp.array([1.0, 2.0, 3.0])}, KEY)["x"]
    np.testing.assert_allclose(x, [1, 2, 3, 3, 3], atol=0.1)


def grouped(count):
    effect = numpyro.sample("effect", dist.Normal().expand([count]).to_event(1))
    numpyro.factor("data", -jnp.sum(effect**2))


def switching(y):
    state, mean = (
        numpyro.sample("state", dist.Bernoulli(0.5)),
        numpyro.sample("mean", dist.Normal()),
    )
    numpyro.sample("y", dist.Normal(state + mean), obs=y)


@pytest.mark.parametrize(
    ("model", "args", "new", "error", "words"),
    [
        (collinear, DATA, ACROSS, TypeError, r"predict_args must be a tuple"),
        (collinear, DATA, (), TypeError, "predict_args and predict_kwargs do not fit"),
        (collinear, DATA, (np.zeros((0, 2)),), ValueError, r"predict_args\[0\] is empty"),
        (collinear, DATA, (np.zeros((4, 3)),), TypeError, "run at predict_args"),
        (grouped, (3,), (4,), ValueError, r"'effect' was fitted with shape \(3,\)"),
        (grouped, (3,), (3,), ValueError, "no deterministic or sampled output"),
        (switching, (1.0,), (None,), ValueError, "'state' is summed out"),
    ],
)
def test_inputs_that_cannot_be_predicted_are_refused(model, args, new, error, words):
    with pytest.raises(error, match=words):
        Predictions(FlatModel(model, args, None), new, None)


def test_missing_inputs_are_refused_and_undefined_predictions_cannot_pass(judge):
    with pytest.raises(ValueError, match="NaN, which leaves 1 of the predictions of 'y'"):
        judge(predict_args=(np.array([[1.0, 1.0], [np.nan, 1.0]]),))
    placeholders = {"predict_args": (LIKE_THE_DATA, np.full(5, np.nan))}
    report = judge(**placeholders, derived=lambda draw: {"root": jnp.sqrt(-1 - draw["y"][0] ** 2)})
    assert list(report.variance["verdict"]) == ["trustworthy"] * 5 + ["inconclusive"]


def test_observations_are_data_only_where_the_new_inputs_do_not_reach_them():
    def model(x, y, is_new):
        collinear(x, y)
        if is_new:
            numpyro.sample("extra", dist.Normal())

    flat, (x, y) = FlatModel(model, (*DATA, False), None), DATA
    assert list(Predictions(flat, (x, y, True), None).sites) == ["extra"]
    assert list(Predictions(flat, (-x, y, True), None).sites) == ["y", "extra"]
