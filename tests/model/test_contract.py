"""What a `Density` must do, however its model has to be run."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from ..toys import job_for


def plain(term):
    rate = numpyro.sample("rate", dist.Gamma(3.0, 1.0))
    numpyro.factor("data", term(numpyro.sample("x", dist.Normal(0, rate).expand([2]))))


def by_while_loop(x):
    return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + x[s[0]]), (0, 0.0))[1]


def by_mutable_array(x):
    total = jax.new_ref(0.0)
    total[...] += x.sum()
    return total[...]


# The three ways that a density runs: in batches, by forward mode, and row by row.
@pytest.mark.parametrize("term", [jnp.sum, by_while_loop, by_mutable_array])
def test_its_functions_agree_with_the_closed_form(term):
    job = job_for(lambda: plain(term))
    density, z = job.density, job.rng.normal(size=(70, 3))  # not a whole number of batches
    rate, x = np.exp(z[:, :1]), z[:, 1:]
    exact = stats.loggamma(3).logpdf(z[:, 0]) + (stats.norm(0, rate).logpdf(x) + x).sum(axis=1)
    by_rate = 1 - rate + np.sum(x**2, axis=1, keepdims=True) / rate**2
    log_p, gradients = density.with_gradients(z)
    np.testing.assert_allclose([log_p, density.log_density(z)], [exact, exact], atol=1e-5)
    np.testing.assert_allclose(gradients, np.hstack([by_rate, 1 - x / rate**2]), atol=1e-5)
    np.testing.assert_allclose(np.append(*density.at(z[0])), np.append(log_p[0], gradients[0]))
    np.testing.assert_allclose(density.constrain(z)["rate"], rate[:, 0])
    np.testing.assert_allclose(density.unconstrain(density.constrain(z)), z, atol=1e-9)
    assert stats.kstest(density.prior_draws(job.rng, 2000)[:, 0], "loggamma", (3,)).pvalue > 1e-5


def test_a_program_is_kept_while_its_key_is_the_same():
    kept = job_for(lambda: plain(jnp.sum)).density.kept
    first = kept("slot", 1, object)
    assert kept("slot", 1, object) is first
    assert kept("slot", 2, object) is not first
    assert kept("slot", None, object) is not kept("slot", None, object)
