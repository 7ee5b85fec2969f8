"""Draws work in ArviZ, under the user's labels."""

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

from ..helpers import audit, fixed_guide, regression, regression_data, regression_posterior


def test_summary_and_forest_plot():
    import arviz

    data = regression_data()
    guide = fixed_guide(beta=dist.MultivariateNormal(*regression_posterior(*data)))
    labels = {"coords": {"term": ["a", "b", "c"]}, "dims": {"beta": ["term"]}}
    report = audit(regression, guide, {}, model_args=data, **labels)
    draws = report.draws
    summary = arviz.summary(draws["reference"], round_to="none")
    assert list(summary.index) == list(report.variance.index) == ["beta[a]", "beta[b]", "beta[c]"]
    np.testing.assert_allclose(summary["sd"], report.variance["posterior_sd"], rtol=1e-3)
    assert (summary["r_hat"] < 1.01).all()
    arviz.plot_forest(draws["guide"], backend="matplotlib")
    assert plt.gcf().axes
    plt.close("all")
    again = audit(regression, guide, {}, model_args=data, reference=draws["reference"])
    assert list(again.variance.index) == list(report.variance.index)
