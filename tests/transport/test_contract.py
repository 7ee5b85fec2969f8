"""What every stage of a transport must do, in NumPy and in JAX."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

from numpyro_klmodes.transport.bounds import SoftEdges, SoftFloors
from numpyro_klmodes.transport.centring import Centring
from numpyro_klmodes.transport.hierarchy import PseudoData, hierarchy_of
from numpyro_klmodes.transport.hinges import places_of
from numpyro_klmodes.transport.margins import Margins
from numpyro_klmodes.transport.spreads import Basis, Curves, Spreads
from numpyro_klmodes.transport.stages import Stages

from ..gaussian.test_contract import derivative
from ..helpers import SEED
from ..toys import job_for


def every_prior():
    sample, sd = numpyro.sample, numpyro.sample("sd", dist.HalfNormal())
    with numpyro.plate("group", 2):
        top = sample("top", dist.StudentT(4, sample("shift", dist.Normal()), sd))
        sample("nested", dist.LogNormal(top, sd))
        sample("slopes", dist.MultivariateNormal(top[:, None], scale_tril=sd * np.tri(2)))
    sample("shares", dist.Dirichlet(sd * np.ones(3)))
    sample("rate", dist.InverseGamma(1 + sd, 2))
    sample("walk", dist.GaussianRandomWalk(sd, 3))
    scan(lambda x, _: (sample("state", dist.Normal(x / 2, sd)), None), sd, None, 2, reverse=True)
    product = sd * sample("raw", dist.Normal().expand([2])) / jnp.exp(sd)
    mixed = (np.eye(2) + sd) @ sample("mixed", dist.Normal().expand([2]))
    sample("y", dist.Normal(product + mixed), obs=np.ones(2))


def centring(thorough):
    hierarchy, rng = (
        hierarchy_of(job_for(every_prior).density, thorough),
        np.random.default_rng(SEED),
    )
    assert set(hierarchy.density.model.latents) - set(hierarchy.sites) == (
        {"sd", "shift"} if thorough else {"sd", "shift", "raw", "mixed"}
    )

    def filled(precision, loadings):
        root = rng.normal(size=precision.shape)
        return PseudoData(
            root @ root.T if root.ndim == 2 else root**2, rng.normal(0, 0.2, loadings.shape)
        )

    data = {name: filled(*empty) for name, empty in hierarchy.no_data.items()}
    return Centring(hierarchy, data), hierarchy.density.dim


def spreads(basis):
    rng = np.random.default_rng(SEED)
    z, moves = rng.normal(size=(200, 5)), np.array([1, 1]) if basis else np.array([0, 0, 1, 1, 1])
    parts = (rng.normal(0, 0.2, (*shape, len(moves))) * moves for shape in ((), (2,), (10,), (10,)))
    return Spreads(Curves.spanning(z, z, np.arange(2)), basis, *parts), 5


def margins():
    z = np.random.default_rng(SEED).gamma([0.5, 1e4, 2], size=(4000, 3))
    return Margins.fitted(np.log(z), np.arange(3)), 3


OBLIQUE = Basis(
    np.array([[0, 0, 1, 1, 0], [0, 0, 0, 1, 2.0]]), np.array([[0, 0, 1, 0, 0], [0, 0, 0, 0, 0.5]])
)
STAGES = {
    "centring": lambda: centring(False),
    "thorough centring": lambda: centring(True),
    "spreads": lambda: spreads(None),
    "spreads in a basis": lambda: spreads(OBLIQUE),
    "margins": margins,
    "soft edges": lambda: (SoftEdges(*places_of(np.array([0, 2]), 3), np.array([0.05, 0.25])), 3),
    "soft floors": lambda: (SoftFloors(*places_of(np.array([0, 2]), 3), np.array([0.05, 2.0])), 3),
    "two stages": lambda: (Stages((spreads(None)[0], spreads(OBLIQUE)[0])), 5),
}


@cache
def example(name):
    stage, dim = STAGES[name]()
    return stage, *np.random.default_rng(SEED + 1).normal(0, 0.7, (2, 3, dim))


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_is_a_bijection_with_its_jacobian(name):
    stage, white, _ = example(name)
    z, log_jacobian, _ = stage.image(white)
    np.testing.assert_allclose(stage.whiten(z), white, atol=1e-5)
    slopes = [derivative(lambda rows: stage.image(rows).z, row) for row in white]
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(slopes)[1], atol=1e-4)


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_pulls_gradients_back(name):
    stage, (white, *_), (gradient, *_) = example(name)

    def log_p(rows):
        z, log_jacobian, _ = stage.image(rows)
        return z @ gradient + log_jacobian

    np.testing.assert_allclose(
        stage.image(white).pull_back(gradient), derivative(log_p, white), 1e-4, 1e-5
    )


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_is_the_same_in_compiled_code(name):
    stage, (white, *_), (gradient, *_) = example(name)

    def all_four(stage, white, gradient):
        z, log_jacobian, pull_back = stage.image(white)
        return z, log_jacobian, pull_back(gradient), stage.whiten(z)

    for ours, theirs in zip(
        jax.jit(all_four)(stage.as_argument(), white, gradient),
        all_four(stage, white, gradient),
        strict=True,
    ):
        np.testing.assert_allclose(ours, theirs, 5e-3, 5e-3)  # in float32
