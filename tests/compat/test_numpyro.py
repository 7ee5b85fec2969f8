"""Each undocumented part of NumPyro that the package rests on."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.contrib.einstein.steinvi import SteinVIRunResult
from numpyro.infer import autoguide
from numpyro.infer.hmc_util import dual_averaging

from numpyro_klmodes import AutoGaussianMixture
from numpyro_klmodes.compat import autoguides, traces
from numpyro_klmodes.compat.step_size import StepSize
from numpyro_klmodes.model.sites import all_rows

from ..helpers import KEY


def model():
    numpyro.sample("z", dist.Normal().expand([2]).to_event(1))
    numpyro.sample("a", dist.Dirichlet(jnp.ones(4)))


def called(guide, *args):
    handlers.seed(guide, 0)(*args)
    return guide


def trace_of(function, *args):
    return handlers.trace(handlers.seed(function, 0)).get_trace(*args)


@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoDiagonalNormal])
def test_a_first_call_records_the_unconstrained_sites(kind):
    assert autoguides.sites_of(kind(model)) == {}
    assert autoguides.sites_of(called(kind(model))) == {"z": (2,), "a": (3,)}


def test_a_first_call_under_jit_sorts_the_sites_and_leaks_tracers():
    guide = autoguide.AutoDiagonalNormal(model)
    jax.eval_shape(handlers.seed(guide, 0))
    assert list(autoguides.sites_of(guide)) == ["a", "z"]
    assert autoguides.model_order(guide) == ["z", "a"]
    assert autoguides.holds_tracers(guide)
    assert not autoguides.holds_tracers(called(autoguide.AutoDiagonalNormal(model)))


@pytest.mark.parametrize(("order", "z"), [(["z", "a"], [0, 1]), (["a", "z"], [3, 4])])
def test_the_order_decides_how_the_flat_vector_is_read(order, z):
    guide = called(autoguide.AutoDiagonalNormal(model))
    autoguides.use_order(guide, order)
    given = handlers.substitute(guide, {autoguides.latent_site(guide): jnp.arange(5.0)})
    assert handlers.seed(given, 0)()["z"].tolist() == z


@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
def test_one_program_sets_a_guide_up_as_a_call_does(kind):
    ours, theirs = kind(model), called(kind(model))
    autoguides.set_up_in_one_program(ours, (), {})
    assert vars(ours).keys() == vars(theirs).keys()
    assert not autoguides.holds_tracers(ours)
    if kind is autoguide.AutoMultivariateNormal:
        autoguides.use_order(ours, autoguides.model_order(ours))
    params = {n: site["value"] for n, site in trace_of(theirs).items() if site["type"] == "param"}
    np.testing.assert_allclose(*(guide.median(params)["a"] for guide in (ours, theirs)), 1e-6)
    assert ours.sample_posterior(KEY, params)["a"].sum() == pytest.approx(1)


def test_a_list_gives_up_its_own_members():
    guides, part = autoguide.AutoGuideList(model), autoguide.AutoNormal(model)
    autoguides.members_of(guides).append(part)
    assert (list(guides), autoguides.members_of(part)) == ([part], [])


def test_forward_mode_lets_a_guide_start_on_a_while_loop():
    def looping():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("f", jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, x))

    with pytest.raises(ValueError, match="Reverse-mode"):
        called(autoguide.AutoNormal(looping))
    autoguides.use_forward_mode(guide := autoguide.AutoNormal(looping))
    assert autoguides.sites_of(called(guide)) == {"x": ()}


def test_semi_dais_keeps_its_own_minibatch_size():
    def local(theta):
        with numpyro.plate("rows", 6, subsample_size=2):
            numpyro.sample("u", dist.Normal(theta))

    def shared():
        return numpyro.sample("theta", dist.Normal())

    def whole():
        local(shared())

    guide = called(autoguide.AutoSemiDAIS(whole, local, autoguide.AutoNormal(shared), K=1))
    assert guide._local_plate == ("rows", 6, 2)
    autoguides.expand_local_plate(guide, all_rows)
    assert guide._local_plate == ("rows", 6, 6)


def test_our_guides_keep_the_models_order_under_jit():
    guide = AutoGaussianMixture(model, 1)
    jax.eval_shape(handlers.seed(guide, 0))
    assert guide.unpack(np.arange(5.0))["z"].tolist() == [0, 1]


def test_the_bodies_of_scan_and_cond_can_be_wrapped():
    def batch(name):
        with numpyro.plate(f"{name}_rows", 5, subsample_size=2):
            return numpyro.sample(name, dist.Normal()).sum()

    def nested():
        scan(lambda carry, _: (carry, batch("step")), 0.0, None, length=3)
        cond(jnp.array(True), lambda _: batch("branch"), lambda _: batch("branch"), None)

    trace = trace_of(all_rows(nested))
    assert (trace["step"]["value"].shape, trace["branch"]["value"].shape) == ((3, 5), (5,))
    assert (traces.is_in_scan(trace["step"]), traces.is_in_scan(trace["branch"])) == (True, False)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_numbers_its_steps_from_the_first_that_runs(reverse):
    def walk():
        def step(carry, _):
            return carry, numpyro.sample("x", dist.Normal())

        scan(step, 0.0, None, length=3, reverse=reverse)

    def numbered(site):
        return 1.0 * traces.scan_step(site) if site["type"] == "sample" else None

    site = trace_of(handlers.substitute(all_rows(walk), substitute_fn=numbered))["x"]
    assert site["value"].tolist() == [0, 1, 2]


def test_masks_are_found_under_other_wrappers():
    mask = np.array([True, False])
    (found,) = traces.masks_of({"fn": dist.Normal(jnp.zeros(2)).mask(mask).to_event(1)})
    assert found.tolist() == mask.tolist()
    assert traces.masks_of({"fn": dist.Normal().mask(True)}) == []


def test_a_stein_result_is_known_by_its_name():
    assert traces.is_stein_result(SteinVIRunResult({}, None, None))


def test_a_step_size_is_the_state_of_dual_averaging():
    begin, update = dual_averaging()
    theirs, ours = begin(np.log(0.3)), StepSize.of(0.3)
    for shortfall in (0.2, -0.1):
        theirs, ours = update(shortfall, theirs), ours.adapted(shortfall)
    np.testing.assert_allclose(ours, theirs, 1e-6)
    assert (ours.count, ours.anchor) == (2, pytest.approx(np.log(0.3)))
    assert ours.log_size < ours.anchor  # it accepted too little, on the whole
