"""Relabelled copies of a mixture's components are one mode; mirror images are not."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import logsumexp
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import stats

from ..helpers import assert_evidence, codes, compare, reference


def clusters(count, size=30):
    return np.random.default_rng(0).normal(8.0 * (np.arange(count) - count / 2), 1, (size, count)).T


def mixture(y, count):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(count)))
    with numpyro.plate("component", count):
        mu = numpyro.sample("mu", dist.Normal(0, 20))
    numpyro.deterministic("overall", weights @ mu)
    parts = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(mu, 1))
    numpyro.sample("y", parts, obs=y)


def exact_evidence(groups):
    count, size = groups.shape
    per_cluster = stats.multivariate_normal(np.zeros(size), 400 + np.eye(size)).logpdf(groups).sum()
    labels = math.lgamma(count) + count * math.lgamma(size + 1) - math.lgamma(count * (size + 1))
    return per_cluster + labels + math.lgamma(count + 1)


@pytest.mark.parametrize("count", [2, 5])
def test_copies_fold_into_one_row(count):
    groups = clusters(count)
    result = compare(mixture, [AutoNormal], model_args=(groups.ravel(), count))
    report = result["AutoNormal"]
    assert list(report.modes["copies"]) == [math.factorial(count)]
    assert_evidence(report.reference, exact_evidence(groups))
    assert report.verdict == "trustworthy"
    assert "up to relabelling" in str(report)
    assert report.kl.symmetry == pytest.approx(math.lgamma(count + 1))
    optima = result.fits["AutoNormal"].optima
    assert optima["elbo"].iloc[1:].max() < optima["elbo"].iloc[0] - 5 or len(optima) == 1
    own = result.fits["AutoNormal"].params["mu_auto_loc"]
    np.testing.assert_allclose(
        report.variance.filter(like="mu[", axis=0)["posterior_mean"], own, atol=0.05
    )


def test_folding_can_be_turned_off():
    data = {"model_args": (clusters(2).ravel(), 2)}
    folded = reference(mixture, **data)
    result = compare(mixture, [AutoNormal], reference=folded, fold_relabellings=False, **data)
    np.testing.assert_allclose(result["AutoNormal"].modes["posterior_mass"], [0.5, 0.5], atol=0.01)


def test_hand_written_mixture_with_two_real_solutions():
    y = np.repeat([-8.0, 0.0, 8.0], 10)

    def model():
        share = numpyro.sample("share", dist.Beta(2, 2))
        mu = numpyro.sample("mu", dist.Normal(0, 10).expand([2]).to_event(1))
        terms = dist.Normal(mu, 1).log_prob(y[:, None]) + jnp.log(jnp.stack([share, 1 - share]))
        numpyro.factor("y", logsumexp(terms, axis=1).sum())

    found = reference(model)
    assert list(found.modes["copies"]) == [2, 2]
    np.testing.assert_allclose(found.modes["posterior_mass"], [0.5, 0.5], atol=0.02)


def test_an_empty_component_makes_its_rows_inconclusive():
    report = compare(mixture, [AutoMultivariateNormal], model_args=(clusters(2).ravel(), 3))[
        "AutoMultivariateNormal"
    ]
    assert report.verdict != "trustworthy"
    assert "label_switching" in codes(report)
    assert (report.variance.drop("overall")["verdict"] == "inconclusive").all()


def test_mirror_modes_are_not_relabellings():
    def model():
        x = numpyro.sample("x", dist.Normal(0, 3).expand([2]).to_event(1))
        numpyro.sample("gap", dist.Normal((x[0] - x[1]) ** 2, 1.0), obs=16.0)

    found = reference(model)
    assert list(found.modes["copies"]) == [1, 1]


def test_two_components_added_by_logaddexp_fold():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 20).expand([2]))
        numpyro.factor("y", jnp.logaddexp(*(dist.Normal(m).log_prob(y) for m in mu)).sum())

    found = reference(model, model_args=(clusters(2).ravel(),), target_ess=400)
    assert list(found.modes["copies"]) == [2]
