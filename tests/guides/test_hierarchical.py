"""`AutoHierarchical` under NumPyro's own SVI and Predictive."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive, Trace_ELBO

import numpyro_klmodes as klm

from .. import funnels
from ..helpers import KEY, audit, codes, run_svi

RNG = np.random.default_rng(0)
Y, WALK = RNG.normal(1, 1.3, 8), np.cumsum(RNG.normal(0, 0.2, 12)) + RNG.normal(0, 0.5, 12)


def elbo_of(model, guide, params, *args):
    return -float(jax.jit(lambda: Trace_ELBO(4000).loss(KEY, params, model, guide, *args))())


CASES = {
    "schools": lambda: funnels.schools(Y, 1.0, dist.HalfCauchy(2.0)),
    "a walk": lambda: funnels.walk(WALK, 0.5, "centred"),
    "a walk in a scan": lambda: funnels.walk(WALK, 0.5, "scan"),
    "pooled rates": lambda: funnels.pooled_rates(np.array([3, 8, 6, 5, 9, 4]), 20),
}


@pytest.mark.parametrize("name", CASES)
def test_its_elbo_comes_close_to_the_evidence(name):
    exact = CASES[name]()
    guide = klm.AutoHierarchical(exact.model)
    elbo = elbo_of(exact.model, guide, run_svi(exact.model, guide, steps=4000).params)
    assert -0.05 < exact.log_evidence - elbo < 0.3


def test_correlated_slopes_follow_their_scales():
    def model():
        sd = numpyro.sample("sd", dist.LogNormal(np.zeros(2)).to_event(1))
        with numpyro.plate("group", 4):
            numpyro.sample("b", dist.MultivariateNormal(scale_tril=sd[:, None] * np.tri(2)))

    guide = klm.AutoHierarchical(model)
    assert (
        -0.1 < elbo_of(model, guide, run_svi(model, guide, steps=4000, step_size=0.1).params) < 0.02
    )


def groups(y, batch=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(3))
    with numpyro.plate("group", 200, subsample_size=batch):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.deterministic("gap", theta - mu)
        numpyro.sample(
            "y", dist.Normal(theta, 1), obs=None if y is None else numpyro.subsample(y, 0)
        )


@pytest.mark.parametrize("by_the_guide", [False, True])
def test_a_subsampled_plate_gives_the_posterior_of_all_rows(by_the_guide):
    y, batch = RNG.normal(1, 2, 200), None if by_the_guide else 50
    plates = (lambda *_: numpyro.plate("group", 200, subsample_size=50)) if by_the_guide else None
    guide = klm.AutoHierarchical(groups, create_plates=plates)
    params = run_svi(groups, guide, y, batch, steps=5000).params
    assert handlers.seed(handlers.substitute(guide, params), 0)(y, batch)["theta"].shape == (50,)
    assert sum(map(np.size, params.values())) < 5 * 200
    draws = guide.sample_posterior(KEY, params, sample_shape=(2000,))
    share = 1 - 1 / y.var()
    np.testing.assert_allclose(
        draws["theta"].mean(axis=0), y.mean() + share * (y - y.mean()), atol=0.25
    )
    np.testing.assert_allclose(draws["gap"], draws["theta"] - draws["mu"][:, None], atol=1e-5)
    assert np.median(draws["theta"].std(axis=0)) == pytest.approx(share**0.5, rel=0.1)


def test_it_predicts_pickles_and_passes_an_audit():
    y, guide = RNG.normal(1, 2, 200), klm.AutoHierarchical(groups)
    params = run_svi(groups, guide, y, steps=4000).params
    for each, given in (
        (pickle.loads(pickle.dumps(guide)), None),
        (klm.AutoHierarchical(groups), y),
    ):
        gaps = Predictive(groups, guide=each, params=params, num_samples=2000)(KEY, given)["gap"]
        np.testing.assert_allclose(gaps.mean(axis=0), (1 - 1 / y.var()) * (y - y.mean()), atol=0.25)
    assert guide.median(params)["tau"] == pytest.approx(np.sqrt(y.var() - 1), rel=0.05)
    report = audit(groups, guide, params, model_args=(y,))
    assert (report.verdict, codes(report)) == ("trustworthy", [])
    assert report.kl.total < 0.3


def chain(reverse):
    tau = numpyro.sample("tau", dist.LogNormal(-1, 0.5))

    def step(last, _):
        with numpyro.plate("series", 2):
            return numpyro.sample("x", dist.LogNormal(jnp.log(last), tau)), None

    scan(step, jnp.ones(2), None, 3, reverse=reverse)


def test_a_seeded_model_with_a_plate_and_a_bound_in_a_scan():
    guide, reverse = klm.AutoHierarchical(handlers.seed(chain, 0)), True
    params = run_svi(chain, guide, reverse, steps=3000, step_size=0.1).params
    assert -0.1 < elbo_of(chain, guide, params, reverse) < 0.02


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="init_scale"):
        klm.AutoHierarchical(groups, init_scale=0)
