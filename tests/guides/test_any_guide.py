"""Every kind of guide, on a model whose sites are not in alphabetical order."""

import pickle
from functools import partial

import jax
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO, autoguide

import numpyro_klmodes as klm

from ..cases import two_sites, two_sites_guide
from ..helpers import KEY, audit, codes, fit, run_svi


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    seeded = handlers.seed(model, 0)
    guide.append(autoguide.AutoNormal(handlers.block(seeded, hide=["alpha"])))
    guide.append(
        autoguide.AutoLaplaceApproximation(handlers.block(seeded, hide=["zeta"]), prefix="l")
    )
    return guide


GUIDES = {
    "diagonal": partial(autoguide.AutoDiagonalNormal, prefix="mine"),
    "full": autoguide.AutoMultivariateNormal,
    "low rank": autoguide.AutoLowRankMultivariateNormal,
    "laplace": autoguide.AutoLaplaceApproximation,
    "list": guide_list,
    "flow": partial(autoguide.AutoIAFNormal, num_flows=1),
    "mixture": partial(klm.AutoGaussianMixture, covariance="low_rank"),
    "hand-written": lambda model: two_sites_guide,
}


@pytest.mark.parametrize("name", GUIDES)
def test_saved_params_in_a_new_object_are_judged_as_predictive_draws_them(
    name, two_sites_reference
):
    params = run_svi(two_sites, GUIDES[name](two_sites), step_size=0.05).params
    saved = pickle.loads(pickle.dumps(jax.tree.map(np.asarray, params)))
    fresh = GUIDES[name](two_sites)
    report = audit(two_sites, fresh, saved, reference=two_sites_reference)
    assert getattr(fresh, "prototype_trace", None) is None
    drawn = Predictive(GUIDES[name](two_sites), params=saved, num_samples=2000)(KEY)["zeta"][:, 0]
    mean, sd = report.variance.loc["zeta[0]", ["guide_mean", "guide_sd"]]
    assert mean == pytest.approx(float(drawn.mean()), abs=4.5 * sd * (1 / 2000 + 1e-4) ** 0.5)
    if name not in ("list", "mixture", "hand-written"):  # flat, and so scrambled
        assert (report.verdict, codes(report)[0]) == ("unreliable", "site_order")
        handlers.seed(fresh, 0)()  # as the finding advises
        report = audit(two_sites, fresh, saved, reference=two_sites_reference)
    assert report.verdict == "trustworthy"
    assert -0.02 < report.kl.total < 0.1
    jax.tree.map(np.testing.assert_array_equal, saved, params)


@pytest.mark.parametrize("kind", [autoguide.AutoDelta, autoguide.AutoDAIS])
def test_guide_without_a_density_still_gets_tables(kind, two_sites_reference):
    guide = kind(two_sites)
    result = run_svi(two_sites, guide, step_size=0.05, particles=2)
    report = audit(two_sites, guide, result, reference=two_sites_reference)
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


def test_flat_guide_set_up_under_jit_has_another_order(two_sites_reference):
    guide = autoguide.AutoDiagonalNormal(two_sites)
    jax.jit(SVI(two_sites, guide, numpyro.optim.Adam(0.1), Trace_ELBO()).init)(KEY)
    params = {"auto_loc": np.array([0.5, 1, -1]), "auto_scale": np.array([0.2, 0.5, 0.5])}
    report = audit(two_sites, guide, params, reference=two_sites_reference)
    assert report.verdict == "trustworthy"
    assert abs(report.kl.total) < 0.01


@pytest.mark.parametrize("guide", [two_sites_guide, GUIDES["flow"], GUIDES["laplace"]])
def test_fit_takes_any_guide(guide, two_sites_reference):
    result = fit(two_sites, guide)
    assert result.converged
    assert result.elbo == pytest.approx(0, abs=0.03)
    report = audit(two_sites, result.guide, result, reference=two_sites_reference)
    assert report.verdict == "trustworthy"
