"""A model fitted on minibatches, audited on all its data without MCMC."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm

ROWS, COLUMNS = 50_000, 10


def model(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([COLUMNS]).to_event(1))
    with numpyro.plate("rows", ROWS, subsample_size=500) as batch:
        numpyro.sample("y", dist.Bernoulli(logits=x[batch] @ beta), obs=y[batch])


rng = np.random.default_rng(0)
x = jnp.asarray(rng.normal(size=(ROWS, COLUMNS)).cumsum(axis=1) / 2)
y = jnp.asarray(x @ rng.normal(0, 0.3, COLUMNS) > rng.logistic(size=ROWS))
key = jax.random.key(0)

guide = AutoNormal(model)
svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
result = svi.run(key, 5000, x, y, progress_bar=False)

report = klm.audit(key, model, guide, result, model_args=(x, y), reference="local")
print(report)
