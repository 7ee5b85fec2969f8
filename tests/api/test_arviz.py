"""Draws work in ArviZ 0.23 and 1, under the user's labels, and tables work from draws alone."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest

import numpyro_klmodes as klm

from ..helpers import SEED, audit, fixed_guide, regression, regression_data, regression_posterior

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_summary_and_forest_plot():
    import arviz

    data = regression_data()
    guide = fixed_guide(beta=dist.MultivariateNormal(*regression_posterior(*data)))
    labels = {"coords": {"term": ["a", "b", "c"]}, "dims": {"beta": ["term"]}}
    report = audit(regression, guide, {}, model_args=data, **labels)
    draws = report.draws
    if arviz.__version__.startswith("0."):
        draws = {name: arviz.from_datatree(tree) for name, tree in draws.items()}
    summary = arviz.summary(draws["reference"], round_to="none")
    assert list(summary.index) == list(report.variance.index) == ["beta[a]", "beta[b]", "beta[c]"]
    np.testing.assert_allclose(summary["sd"], report.variance["posterior_sd"], rtol=1e-3)
    assert (summary["r_hat"] < 1.01).all()
    arviz.plot_forest(draws["guide"], backend="matplotlib")
    assert plt.gcf().axes
    plt.close("all")
    again = audit(regression, guide, {}, model_args=data, reference=draws["reference"])
    assert list(again.variance.index) == list(report.variance.index)


@pytest.mark.parametrize("guide_shape", [(8000, 3), (1, 8000, 3), (4, 2000, 3)])
@pytest.mark.parametrize("reference_shape", [(8000, 3), (4, 2000, 3), (100, 80, 3)])
def test_variance_table_takes_draws_with_or_without_chains(guide_shape, reference_shape):
    rng, scales = np.random.default_rng(SEED), np.array([1.0, 0.5, 1.0])
    guide = rng.normal(size=guide_shape) * scales + [0, 0, 1]
    table = klm.variance_table({"x": guide}, {"x": rng.normal(size=reference_shape), "other": 0})
    assert np.all(np.abs(table["sd_ratio"] - scales) < 4.5 * table["sd_ratio_se"])
    assert list(table["verdict"]) == ["trustworthy", "unreliable", "unreliable"]
    np.testing.assert_allclose(table["coverage"], [0.95, 0.673, 0.83], atol=0.025)
