"""A guide for a mixture covers one of the 3! labellings, which is not held against it."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm


def model(y):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(3)))
    with numpyro.plate("component", 3):
        centre = numpyro.sample("centre", dist.Normal(0, 10))
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(centre, 1))
    numpyro.sample("y", mixture, obs=y)


y = np.random.default_rng(0).normal(np.repeat([-6.0, 0.0, 7.0], [30, 50, 40]))
report = klm.compare(jax.random.key(0), model, [AutoNormal], model_args=(y,))["AutoNormal"]
print(report, report.modes, sep="\n\n")
