"""Fitted maps, on posteriors that they can straighten exactly."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_klmodes.transport.centring import Centring
from numpyro_klmodes.transport.choose import best_survey, blank_transport
from numpyro_klmodes.transport.clouds import Cloud, misfit
from numpyro_klmodes.transport.hierarchy import hierarchy_of
from numpyro_klmodes.transport.margins import Margins
from numpyro_klmodes.transport.stages import Stages

from .. import funnels
from ..helpers import SEED, regression, regression_data
from ..toys import job_for

Y = np.array([2.0, -1.0, 0.5, 3.0, 1.0])


def process():
    length, x = numpyro.sample("length", dist.LogNormal(0, 0.3)), np.arange(5.0)
    root = jnp.linalg.cholesky(jnp.exp(-np.abs(x - x[:, None]) / length))
    numpyro.sample(
        "y", dist.Normal(root @ numpyro.sample("z", dist.Normal().expand([5])), 0.5), obs=Y
    )


GAUSSIAN_GIVEN_THE_PARENTS = {
    "centred": (funnels.schools(Y, 0.5, dist.HalfNormal()).model, False),
    "non-centred": (funnels.schools(Y, 0.5, dist.HalfNormal(), "non-centred").model, True),
    "a sum of steps": (funnels.walk(Y, 0.5, "non-centred").model, True),
    "a Gaussian process": (process, True),
}


@pytest.mark.parametrize("name", GAUSSIAN_GIVEN_THE_PARENTS)
def test_gaussian_data_are_centred_exactly_from_any_draws(name):
    model, thorough = GAUSSIAN_GIVEN_THE_PARENTS[name]
    job = job_for(model)
    near, far = (
        Cloud.of(job.density, job.rng.normal(0, sd, (200, job.density.dim))) for sd in (0.3, 1.5)
    )
    inside = far.inside(Stages((Centring.fitted(hierarchy_of(job.density, thorough), *near),)))
    np.testing.assert_allclose(inside.gradients[:, -5:], -inside.z[:, -5:], 1e-4, 1e-4)


def test_an_easy_model_gets_no_stage():
    assert blank_transport(job_for(regression, *regression_data()).density).outer.maps == ()


def test_a_funnel_written_with_factor_is_straightened_beyond_the_draws():
    job = job_for(funnels.funnel(6, 3.0, "factor").model)
    white = job.rng.normal(size=(4000, 7))
    z = np.column_stack([3 * white[:, 0], np.exp(1.5 * white[:, :1]) * white[:, 1:]])
    seen = Cloud.of(job.density, z[np.abs(z[:, 0]) < 3])
    survey = best_survey(job.density, job.rng, seen, lambda z: np.ones(len(z)))
    assert survey.marginal.drivers.tolist() == [0]
    (profile,) = survey.profiles(lambda: np.nan)
    assert profile.masses[profile.values < -3].sum() == pytest.approx(stats.norm.cdf(-1), abs=0.03)
    assert (profile.unvisited(seen.z) > 0.1, profile.unvisited(z)) == (True, 0)
    layers = survey.layers(job.rng)
    assert misfit(seen.inside(layers), Cloud.of(job.density, z).inside(layers), np.array([0])) < 0.1


@pytest.mark.parametrize("exact", [stats.loggamma(0.3), stats.t(2)], ids=["skewed", "heavy"])
def test_margins_follow_the_quantiles(exact):
    rng, white = np.random.default_rng(SEED), np.linspace(-2, 2, 9)
    z = np.column_stack([rng.normal(3, 2, 20_000), exact.rvs(20_000, rng)])
    margins = Margins.fitted(z, np.arange(2))
    assert margins.columns.tolist() == [1]
    levels = exact.cdf(margins.image(np.column_stack([white, white])).z[:, 1])
    np.testing.assert_allclose(levels, stats.norm.cdf(white), atol=4.5 * 0.5 / np.sqrt(20_000))
