"""AutoGaussianMixture, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro.infer import Trace_ELBO
from scipy import special

import numpyro_klmodes as klm

from ..helpers import KEY, run_svi


def test_mixture_weight_gradient_is_exact_for_separated_components():
    model = klm.models.two_component_mixture(0.8, 20.0)
    guide = klm.AutoGaussianMixture(model, num_components=2)
    numpyro.handlers.seed(guide, 0)()

    def loss(weight):
        params = {
            "auto_locs": jnp.array([[20.0], [-20.0]]),
            "auto_scales": jnp.ones((2, 1)),
            "auto_weights": jnp.stack([weight, 1 - weight]),
        }
        return Trace_ELBO(20_000).loss(KEY, params, model, guide)

    # KL = w log(w / 0.8) + (1 - w) log((1 - w) / 0.2), and one draw's score has sd 2.2.
    value, slope = jax.jit(jax.value_and_grad(loss))(0.3)
    assert value == pytest.approx(special.rel_entr([0.3, 0.7], [0.8, 0.2]).sum(), abs=0.035)
    assert slope == pytest.approx(special.logit(0.3) - special.logit(0.8), abs=0.07)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_mixture_guide_is_an_ordinary_autoguide(covariance):
    model = klm.models.two_component_mixture(0.7, 3.0)
    start = numpyro.infer.init_to_value(values={"x": 0.0})
    guide = klm.AutoGaussianMixture(model, 2, covariance=covariance, init_loc_fn=start)
    params = run_svi(model, guide, step_size=0.05).params
    draws = guide.sample_posterior(KEY, params, sample_shape=(20_000,))["x"]
    assert np.mean(draws > 0) == pytest.approx(0.7, abs=0.03)
    levels = np.array([0.1, 0.5, 0.9])
    found = guide.quantiles(params, levels)["x"]
    np.testing.assert_allclose(np.mean(draws[:, None] < found, axis=0), levels, atol=0.015)
    assert guide.median(params)["x"] == pytest.approx(float(found[1]), rel=1e-5)
