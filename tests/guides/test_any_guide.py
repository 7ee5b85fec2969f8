"""Every kind of guide, on a model whose sites are not in alphabetical order."""

import pickle
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO, autoguide

import numpyro_klmodes as klm

from ..helpers import KEY, audit, codes, fit, reference, run_svi


def model():
    numpyro.sample("zeta", dist.Normal(np.array([1.0, -1.0]), 0.5).to_event(1))
    numpyro.sample("alpha", dist.LogNormal(0.5, 0.2))


def hand_written():
    positive = dist.constraints.positive
    loc, scale = (
        numpyro.param("m", np.zeros(3)),
        numpyro.param("s", np.ones(3), constraint=positive),
    )
    numpyro.sample("zeta", dist.Normal(loc[:2], scale[:2]).to_event(1))
    numpyro.sample("alpha", dist.LogNormal(loc[2], scale[2]))


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    seeded = handlers.seed(model, 0)
    guide.append(autoguide.AutoNormal(handlers.block(seeded, hide=["alpha"])))
    guide.append(
        autoguide.AutoLaplaceApproximation(handlers.block(seeded, hide=["zeta"]), prefix="l")
    )
    return guide


@pytest.fixture(scope="module")
def shared():
    return reference(model)


GUIDES = {
    "diagonal": partial(autoguide.AutoDiagonalNormal, prefix="mine"),
    "full": autoguide.AutoMultivariateNormal,
    "low rank": autoguide.AutoLowRankMultivariateNormal,
    "laplace": autoguide.AutoLaplaceApproximation,
    "list": guide_list,
    "flow": partial(autoguide.AutoIAFNormal, num_flows=1),
    "mixture": partial(klm.AutoGaussianMixture, covariance="low_rank"),
    "hand-written": lambda model: hand_written,
}


@pytest.mark.parametrize("name", GUIDES)
def test_saved_params_in_a_new_object_are_judged_as_predictive_draws_them(name, shared):
    params = run_svi(model, GUIDES[name](model), step_size=0.05).params
    saved = pickle.loads(pickle.dumps(jax.tree.map(np.asarray, params)))
    fresh = GUIDES[name](model)
    report = audit(model, fresh, saved, reference=shared)
    assert getattr(fresh, "prototype_trace", None) is None
    drawn = Predictive(GUIDES[name](model), params=saved, num_samples=2000)(KEY)["zeta"][:, 0]
    mean, sd = report.variance.loc["zeta[0]", ["guide_mean", "guide_sd"]]
    assert mean == pytest.approx(float(drawn.mean()), abs=4.5 * sd * (1 / 2000 + 1e-4) ** 0.5)
    if name not in ("list", "mixture", "hand-written"):  # flat, and so scrambled
        assert (report.verdict, codes(report)[0]) == ("unreliable", "site_order")
        handlers.seed(fresh, 0)()  # as the finding advises
        report = audit(model, fresh, saved, reference=shared)
    assert report.verdict == "trustworthy"
    assert -0.02 < report.kl.total < 0.1
    jax.tree.map(np.testing.assert_array_equal, saved, params)


@pytest.mark.parametrize("kind", [autoguide.AutoDelta, autoguide.AutoDAIS])
def test_guide_without_a_density_still_gets_tables(kind, shared):
    guide = kind(model)
    result = run_svi(model, guide, step_size=0.05, particles=2)
    report = audit(model, guide, result, reference=shared)
    drawn = Predictive(guide, params=result.params, num_samples=4000)(KEY)["alpha"]
    assert report.variance.loc["alpha", "guide_sd"] == pytest.approx(
        float(drawn.std()), rel=0.08, abs=1e-5
    )
    assert report.modes["guide_mass"].iloc[0] == 1
    assert report.kl.total is None
    assert np.isnan(report.elbo)
    assert report.unavailable["kl"] in " ".join(str(report).split())
    if kind is autoguide.AutoDelta:
        assert "too_narrow" in codes(report)


def test_flat_guide_set_up_under_jit_has_another_order(shared):
    guide = autoguide.AutoDiagonalNormal(model)
    jax.jit(SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO()).init)(KEY)
    params = {"auto_loc": np.array([0.5, 1, -1]), "auto_scale": np.array([0.2, 0.5, 0.5])}
    report = audit(model, guide, params, reference=shared)
    assert report.verdict == "trustworthy"
    assert abs(report.kl.total) < 0.01


def test_hand_written_guide_gets_the_causes_of_a_gaussian(shared):
    params = {"m": np.array([1.5, -1, 0.5]), "s": np.array([0.5, 0.5, 0.2])}
    report = audit(model, hand_written, params, reference=shared)
    assert report.kl.optimization == pytest.approx(0.5, abs=0.01)
    assert report.kl.factorization == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("guide", [hand_written, GUIDES["flow"], GUIDES["laplace"]])
def test_fit_takes_any_guide(guide, shared):
    result = fit(model, guide)
    assert result.converged
    assert result.elbo == pytest.approx(0, abs=0.03)
    assert audit(model, result.guide, result, reference=shared).verdict == "trustworthy"


def test_hand_written_guide_starts_where_it_is_told():
    def guide():
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("x", dist.Normal(numpyro.param("loc", 3.0), scale))

    mixture = klm.models.two_component_mixture(0.6, 8.0)
    assert fit(mixture, guide, init={"x": -7.0}).params["loc"] == pytest.approx(-8, abs=0.1)
    forward = fit(mixture, guide, divergence="forward")
    assert forward.params["scale"] == pytest.approx(mixture.sd["x"], rel=0.03)


def test_same_key_same_report():
    params = {"m": np.array([1.0, -1, 0.5]), "s": np.array([0.3, 0.5, 0.2])}
    first, second = (audit(model, hand_written, params).to_dict() for _ in range(2))
    assert first == second


def test_a_single_start_is_the_one_the_guide_was_given():
    mixture = klm.models.two_component_mixture(0.6, 3.2)
    guide = autoguide.AutoNormal(
        mixture, init_loc_fn=numpyro.infer.init_to_value(values={"x": -3.0})
    )
    assert fit(mixture, guide, num_starts=1).params["x_auto_loc"] == pytest.approx(-3.19, abs=0.02)
