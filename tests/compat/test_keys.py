"""The generator inside compiled programs."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import numpyro_klmodes as klm
from numpyro_klmodes.compat.keys import as_key
from numpyro_klmodes.model.job import generator_from

from ..helpers import SEED, audit, compare, density_model, fixed_guide


def test_bits_are_splitmix64():
    # The sequence that the authors' algorithm gives from a state of zero.
    with jax.enable_x64():
        bits = jax.random.bits(as_key(np.zeros(2, np.uint32)), (3,), np.uint64)
    assert bits.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_related_keys_give_independent_normal_draws():
    def family(data):
        key = as_key(data)
        first, second = jax.random.split(key)
        keys = [key, first, second, jax.random.split(first)[0], jax.random.fold_in(key, 0)]
        return [jax.random.normal(each, (2,)) for each in keys]

    count = 20_000
    words = (2 * count * SEED + np.arange(2 * count)).astype("u4")
    with jax.enable_x64():
        draws = np.hstack(jax.jit(jax.vmap(family))(words.reshape(-1, 2)))
    assert np.abs(np.corrcoef(draws.T) - np.eye(10)).max() < 4.5 / count**0.5
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-4


def test_a_model_may_use_the_poisson_sampler():
    def model():
        x = numpyro.sample("x", dist.Normal())
        if (key := numpyro.prng_key()) is not None:
            numpyro.deterministic("replicate", jax.random.poisson(key, jax.numpy.exp(x)))

    assert compare(model, [AutoNormal], var_names="x")["AutoNormal"].verdict == "trustworthy"


def test_a_guide_may_use_the_poisson_sampler():
    def guide():
        steps = numpyro.sample("steps", dist.Poisson(4.0))
        numpyro.sample("x", dist.Normal(0.3 * (steps - 4), 0.8))

    assert audit(density_model(lambda x: -(x**2) / 2), guide, {}).verdict == "trustworthy"


@pytest.mark.parametrize("seed", [0, -1, 2**40, np.int64(7), np.uint8(3)])
def test_an_integer_stands_for_its_key(seed):
    assert generator_from(seed).random() == generator_from(jax.random.key(seed)).random()


def test_rbg_as_the_default_generator():
    model = density_model(lambda x: -(x**2) / 2)
    with jax.default_prng_impl("rbg"):
        result = klm.compare(jax.random.PRNGKey(SEED + 1), model, [AutoNormal], progress_bar=False)
        guide = fixed_guide(x=dist.Normal(0, 2))
        report = klm.audit(SEED + 5, model, guide, {}, reference=result["AutoNormal"].reference)
    assert result["AutoNormal"]
    assert report.variance.loc["x", "sd_ratio"] == pytest.approx(2, rel=0.06)
