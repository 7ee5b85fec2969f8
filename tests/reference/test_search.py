"""The reference on posteriors whose modes are hard to find or easy to invent."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import logsumexp
from numpyro.infer.autoguide import AutoNormal
from scipy import special, stats

from numpyro_klmodes import models

from ..helpers import assert_evidence, assert_moments, compare, density_model, reference


def forty_gaussians():
    grid = np.stack(np.meshgrid(np.arange(8), np.arange(5)), -1).reshape(-1, 2) * 12.0 - 30
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.full(40, 8.0))
    return models.gaussian_mixture(
        weights, grid + rng.uniform(-1, 1, (40, 2)), [np.eye(2)] * 40, 50.0
    )


EXACT = {
    "far apart": (lambda: models.two_component_mixture(0.9, 8), 0.01, 0.05),
    "1000 sds apart": (
        lambda: models.gaussian_mixture([0.7, 0.3], [[0.0], [1000.0]], [[[1.0]]] * 2, 1000.0),
        0.01,
        0.05,
    ),
    "narrow": (
        lambda: models.gaussian_mixture([0.7, 0.3], [[0.0], [4.0]], [[[1.0]], [[1e-4]]], 10.0),
        0.01,
        0.05,
    ),
    "10-d": (lambda: models.random_gaussian_mixture(0), 0.02, 0.05),
    "forty": (forty_gaussians, 0.01, 0.05),
    "eggbox": (models.eggbox, 0.01, 0.1),
    "shells": (lambda: models.gaussian_shells(5), 0.02, 0.15),
    "double well": (models.double_well, 0.01, 0.05),
    "eight schools": (models.eight_schools, 0.01, 0.05),
}


@pytest.mark.parametrize("name", EXACT)
def test_masses_and_evidence(name):
    make, mass_tolerance, evidence_tolerance = EXACT[name]
    model = make()
    found = reference(model)
    assert found.reliable
    np.testing.assert_allclose(
        found.modes["posterior_mass"], model.mode_masses, atol=mass_tolerance
    )
    assert (found.modes["copies"] == 1).all()
    assert found.log_evidence == pytest.approx(model.log_evidence, abs=evidence_tolerance)
    for site in model.mean:
        assert_moments(found.samples[site], model.mean[site], model.sd[site], kurtosis=9)


def test_student_t_modes():
    centres, weights = np.array([[-15.0] * 4, [15.0] * 4]), np.array([0.8, 0.2])
    scales = np.array([[1.0], [2.0]])
    parts = dist.StudentT(3, centres, scales).to_event(1)
    found = reference(density_model(lambda x: logsumexp(parts.log_prob(x) + np.log(weights)), (4,)))
    np.testing.assert_allclose(found.modes["posterior_mass"], weights, atol=0.02)
    assert found.log_evidence == pytest.approx(0, abs=0.05)


def test_period_of_a_sinusoid():
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, 60, 9))
    y = np.sin(2 * np.pi * times / 3.1) + rng.normal(0, 0.6, 9)

    def model():
        period = numpyro.sample("period", dist.Uniform(1, 10))
        numpyro.sample("y", dist.Normal(jnp.sin(2 * jnp.pi * times / period), 0.6), obs=y)

    grid = np.linspace(1, 10, 200_001)
    log_p = stats.norm.logpdf(y, np.sin(2 * np.pi * times / grid[:, None]), 0.6).sum(1)
    found = reference(model)
    assert len(found.modes) > 3
    assert found.log_evidence == pytest.approx(
        special.logsumexp(log_p) - np.log(len(grid)), abs=0.05
    )
    drawn = (
        np.searchsorted(np.sort(found.samples["period"].ravel()), grid)
        / found.samples["period"].size
    )
    assert np.abs(drawn - np.cumsum(special.softmax(log_p))).max() < 0.03


def test_banana_is_one_mode():
    def model():
        x = numpyro.sample("x", dist.Normal(0, 2))
        numpyro.sample("y", dist.Normal(x**2 / 2, 0.5))

    found = reference(model)
    assert len(found.modes) == 1
    assert found.reliable
    assert_moments(found.samples["y"], 2.0, np.sqrt(8.25), kurtosis=15)
    assert_evidence(found, 0.0)


@pytest.mark.parametrize(
    "model", [models.funnel(), models.eight_schools(centered=True)], ids=["funnel", "schools"]
)
def test_funnel_is_one_mode_and_a_plainly_wrong_guide_still_fails(model):
    report = compare(model, [AutoNormal])["AutoNormal"]
    assert len(report.modes) == 1
    assert report.verdict == "unreliable"
    assert report.reference.reliable
    assert_evidence(report.reference, model.log_evidence)


def test_a_spent_budget_is_reported():
    found = reference(models.eight_schools(), max_draws=400)
    assert not found.reliable
    assert "ESS" in found.problems[0]
