"""Each mistake gets an error that names the site or the argument."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm

from ..helpers import KEY, audit, compare, fit, fixed_guide, reference, regression, regression_data

X, Y = regression_data()
GUIDE = AutoNormal(regression)
PARAMS = {"beta_auto_loc": np.zeros(3), "beta_auto_scale": np.ones(3)}
WITH_NAN = np.where(np.arange(40) == 3, np.nan, 1)


def check(model=regression, guide=GUIDE, params=PARAMS, **options):
    return audit(model, guide, params, **{"model_args": (X, Y), **options})


def nowhere_finite():
    numpyro.factor("wall", -jnp.inf * (1 + numpyro.sample("x", dist.Normal()) ** 2))


def unevenly_scaled(x, y):
    numpyro.sample("auxiliary", dist.Normal())
    with numpyro.handlers.scale(scale=0.1):
        numpyro.sample("beta", dist.Normal(np.zeros(3)).to_event(1))


def takes_a_batch(x, y):
    beta = numpyro.sample("beta", dist.Normal(np.zeros(3)).to_event(1))
    with numpyro.plate("rows", 1000, subsample_size=len(y)):
        numpyro.sample("y", dist.Normal(x @ beta, 1), obs=y)


def one_site(distribution, **options):
    return lambda: numpyro.sample("site", distribution, **options)


CASES = {
    "beta_auto_loc.*NaN": lambda: check(params={**PARAMS, "beta_auto_loc": np.full(3, np.nan)}),
    "'y' holds NaN": lambda: check(model_args=(X, Y * WITH_NAN)),
    "'y'.*NaN": lambda: fit(regression, model_args=(X * WITH_NAN[:, None], Y)),
    "'wall' is not finite": lambda: reference(nowhere_finite),
    "lacks 'beta_auto_loc'": lambda: check(params={"x_auto_loc": 0.0}),
    r"beta_auto_loc.*shape \(1,\)": lambda: check(params={**PARAMS, "beta_auto_loc": np.zeros(1)}),
    "beta_auto_scale.*constraint": lambda: check(params={**PARAMS, "beta_auto_scale": -np.ones(3)}),
    "guide has no site 'beta'": lambda: check(guide=fixed_guide(other=dist.Normal())),
    "'beta' has shape": lambda: check(guide=fixed_guide(beta=dist.Normal(np.zeros(2)).to_event(1))),
    "no continuous latent": lambda: reference(one_site(dist.Normal(), obs=1.0)),
    "'site' is discrete": lambda: reference(one_site(dist.Poisson(2.0))),
    "limit is": lambda: reference(one_site(dist.Normal(np.zeros(10**6)))),
    "model must be": lambda: check(GUIDE, regression),
    "swapped": lambda: check(
        fixed_guide(beta=dist.Normal(np.zeros(3)).to_event(1)), regression, {}
    ),
    "params must be": lambda: check(regression, PARAMS, GUIDE),
    "guide must be": lambda: check(guide=AutoNormal),
    "rng_key": lambda: klm.audit(regression, KEY, GUIDE, PARAMS),
    "must fit into 64 bits": lambda: klm.fit(2**70, regression),
    r"model_args\[0\] is empty": lambda: check(model_args=(X[:0], Y[:0])),
    "a minibatch of 40": lambda: check(model=takes_a_batch),
    "SteinVI's particles": lambda: check(params=dict.fromkeys(PARAMS, np.ones((5, 3)))),
    "differs between its sites": lambda: check(guide=unevenly_scaled),
    "model_args must be a tuple": lambda: check(model_args=X),
    "model_args": lambda: check(model_args=()),
    "no draws of site 'beta'": lambda: check(reference={"other": np.zeros(100)}),
    r"'beta' has shape \(3,\), but reference": lambda: check(
        reference={"beta": np.zeros((100, 4))}
    ),
    "reference must be": lambda: check(reference="gibbs"),
    "var_names.*gamma": lambda: check(var_names=["gamma"]),
    "derived asks for 'gamma'": lambda: check(derived=lambda draw: {"a": draw["gamma"]}),
    "derived must return a dict": lambda: check(derived=lambda draw: draw["beta"]),
    "tolerances.sd_ratio": lambda: check(tolerances={"sd_ratio": 0.9}),
    r"coords\['term'\]": lambda: check(coords={"term": ["a"]}, dims={"beta": ["term"]}),
    "init names 'gamma'": lambda: fit(regression, model_args=(X, Y), init={"gamma": 0.0}),
    r"init\['site'\] is outside": lambda: fit(one_site(dist.HalfNormal()), init={"site": -1.0}),
    "num_starts": lambda: fit(regression, num_starts=0),
    "divergence must be": lambda: fit(regression, divergence="kl"),
    "splits into": lambda: fit(one_site(dist.Normal()), divergence="ep"),
    "guides holds": lambda: compare(regression, ["AutoNormal"]),
    "report must be": lambda: klm.repair(KEY, PARAMS),
    "share no site": lambda: klm.variance_table({"a": np.zeros(9)}, {"b": np.zeros(9)}),
    "must be a Reference": lambda: klm.mode_table({"a": np.zeros(9)}, {"a": np.zeros(9)}),
}


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize("message", CASES)
def test_error(message):
    with pytest.raises((TypeError, ValueError), match=message):
        CASES[message]()
