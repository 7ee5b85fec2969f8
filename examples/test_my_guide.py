"""The audit as a test in your own suite: `pytest examples/test_my_guide.py`."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_klmodes as klm


def model(counts):
    rate = numpyro.sample("rate", dist.Gamma(2.0, 0.5))
    numpyro.sample("counts", dist.Poisson(rate), obs=counts)


def test_the_guide_can_be_trusted():
    key, data = jax.random.key(0), (np.array([3, 5, 4, 7, 2, 6]),)
    fit = klm.fit(key, model, model_args=data, progress_bar=False)
    report = klm.audit(key, model, fit.guide, fit.params, model_args=data, progress_bar=False)
    assert report, str(report)  # true only if trustworthy
