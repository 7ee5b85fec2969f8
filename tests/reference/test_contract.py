"""What every reference method must do, on a posterior that all of them can get right."""

import dataclasses
import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_klmodes.reference import METHODS, method_for
from numpyro_klmodes.reference.kernel import first_step_size, kernel_for
from numpyro_klmodes.reference.posterior import Request

from .. import toys
from ..helpers import SEED, assert_moments, density_model, reference

MEAN, SD, LOG_EVIDENCE = 2.0, 3.0, 1.5


def model():
    numpyro.sample("x", dist.Normal(MEAN, SD))
    numpyro.factor("constant", LOG_EVIDENCE)


@pytest.fixture(scope="module")
def job():
    return toys.job_for(model)


@pytest.fixture(scope="module", params=[*(m.name for m in METHODS), "own draws", "stored", "toy"])
def posterior(request, job):
    if request.param == "toy":
        return toys.Grid().estimate(job, Request())
    given = {
        "own draws": lambda: {"x": np.random.default_rng(SEED).normal(MEAN, SD, (4, 2000))},
        "stored": lambda: reference(model),
    }.get(request.param, lambda: request.param)()
    return method_for(given, job.density).estimate(job, Request())


def assert_right(posterior):
    assert (posterior.problems, posterior.replaced, len(posterior.modes)) == ((), None, 1)
    assert_moments(posterior.values["x"][None], MEAN, SD)
    value, error = posterior.log_evidence
    assert abs(value - LOG_EVIDENCE) < 4.5 * error + 1e-3 < 0.05


def test_it_is_right(posterior, job):
    assert_right(posterior)
    assert posterior.density is job.density
    np.testing.assert_array_equal(posterior.assign(posterior.z).labels, posterior.labels)
    assert posterior.modes[0].frame.sd == pytest.approx(SD, rel=0.3)


def test_sampling_on_leaves_it_as_it_was(posterior, job):
    z, state = posterior.z.copy(), pickle.dumps(posterior.state)
    finer, fresh = (
        posterior.method.sample_on(job, posterior),
        posterior.method.redraw(job, posterior),
    )
    assert_right(fresh)
    if finer is not None:
        assert_right(finer)
        assert finer.ess > 2 * posterior.ess
        assert np.isin(fresh.z, z).mean() < 0.01  # a chain may stay a step where it ended
    np.testing.assert_array_equal(posterior.z, z)
    assert pickle.dumps(posterior.state) == state


def test_it_is_immutable(posterior):
    with pytest.raises(dataclasses.FrozenInstanceError):
        posterior.problems = ()
    with pytest.raises(ValueError, match="read-only"):
        posterior.z[0] = 0


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_problems_are_codes_with_one_message(method):
    posterior = method.estimate(toys.job_for(density_model(lambda x: 0 * x)), Request())
    assert [problem.code for problem in posterior.problems] == ["improper_posterior"]
    assert posterior.fatal.values == {"sites": "x"}
    assert "does not fall off along x" in str(posterior.fatal)
    assert np.isnan(posterior.log_evidence).all()


def test_nuts_runs_in_coordinates_that_are_not_affine():
    def funnel():
        numpyro.sample("x", dist.Normal(0, np.e ** (numpyro.sample("v", dist.Normal(0, 3)) / 2)))

    job, coordinates = toys.job_for(funnel), toys.NonCentred(3.0)
    kernel = kernel_for(job.density, coordinates)
    chain = kernel.run(job.rng, coordinates, np.zeros(2), first_step_size(2), 12_000)
    assert chain.divergences == 0
    assert_moments(coordinates.whiten(chain.z)[None], 0, 1)  # so it reaches the neck
    np.testing.assert_allclose(chain.log_p, job.density.log_density(chain.z), atol=1e-5)
