"""The reference that uses no MCMC."""

import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

import numpyro_klmodes as klm

from ..helpers import audit, codes, compare, density_model, equicorrelated, fixed_guide, repair


def test_linear_response_is_exact_for_a_gaussian():
    model = klm.models.correlated_gaussian(equicorrelated(0.9, 20))
    result = compare(model, [AutoNormal, AutoMultivariateNormal], reference="local")
    report = result["AutoNormal"]
    assert report.method == "local"
    np.testing.assert_allclose(report.variance["posterior_sd"], 1, rtol=0.02)
    assert report.verdict == "unreliable"
    assert result["AutoMultivariateNormal"].verdict == "trustworthy"
    assert repair(report).report.verdict == "trustworthy"


def test_masses_by_importance_sampling():
    model = klm.models.two_component_mixture(0.8, 6.0)
    report = audit(model, fixed_guide(x=dist.Normal(-6, 1)), {}, reference="local")
    assert report.missed_mass == pytest.approx(0.8, abs=0.01)
    assert report.log_evidence == pytest.approx(0, abs=0.02)


def test_unconfirmed_numbers_are_not_the_posteriors():
    report = compare(klm.models.eight_schools(), [AutoNormal], reference="local")["AutoNormal"]
    assert report.verdict != "trustworthy"
    assert "reference_unreliable" in codes(report)
    assert report.variance["posterior_sd"].isna().all()
    assert report.variance["local_sd"].notna().all()
    assert "posterior_sd" not in str(report)
    assert len(report.plot().axes) > 1


@pytest.mark.parametrize("dim", [100, 520])
def test_a_fault_that_no_coordinate_shows_is_not_confirmed(dim):
    model = density_model(lambda x: -x @ x / 2 - abs(x.sum()) / dim**0.5 / 0.3, (dim,))
    prior = fixed_guide(x=dist.Normal(0, np.ones(dim)).to_event(1))
    report = audit(model, prior, {}, reference="local")  # the sum's sd is 0.36 of the prior's
    assert report.verdict != "trustworthy"
    assert not report.reference.reliable


def test_a_derived_row_is_confirmed_on_its_own():
    def log_density(x):  # the squared radius has 0.73 of the sd that the Gaussian gives it
        return -x @ x / 2 - (x @ x - 100) ** 2 / 450

    guide = fixed_guide(x=dist.Normal(0, np.ones(100)).to_event(1))
    rows = audit(
        density_model(log_density, (100,)),
        guide,
        {},
        reference="local",
        derived=lambda draw: {"radius": draw["x"] @ draw["x"], "double": 2 * draw["x"][0]},
    ).variance
    assert rows["confirmed"].drop("radius").all()
    assert not rows.loc["radius", "confirmed"]
    assert rows.loc["radius", "verdict"] == "inconclusive"


SHARDED = """
import numpy as np, numpyro_klmodes as klm
from tests.helpers import *
x, y = regression_data(rows=20_000, columns=50)
report = compare(regression, [numpyro.infer.autoguide.AutoNormal], model_args=(x, y),
                 reference="local")["AutoNormal"]
exact = np.sqrt(np.diag(regression_posterior(x, y)[1]))
np.testing.assert_allclose(report.variance["posterior_sd"], exact, rtol=0.02)
theory = klm.theory.mean_field_kl(regression_posterior(x, y)[1])
np.testing.assert_allclose([report.kl.factorization, report.kl.total], [theory] * 2, atol=0.03)
target = report.reference._posterior.density
output = target.gradient_program._program.on_device(np.zeros((target.gradient_program._size, 50)))
assert len(output[0].sharding.device_set) == 2
short = reference(regression, model_args=(x, y), target_ess=300)
assert_moments(short.samples["beta"], regression_posterior(x, y)[0], exact, ess=300)
"""


ON_A_MESH = """
from tests.helpers import *
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["rows"]), jax.P("rows"))
x, y = regression_data()
def model(x, y):
    regression(jax.lax.with_sharding_constraint(x, rows), y)
guide = fixed_guide(beta=dist.MultivariateNormal(*regression_posterior(x, y)))
report = audit(model, guide, {}, model_args=jax.device_put((x, y), rows))
assert report.verdict == "trustworthy"
placed = report.reference._posterior.density.compiler._placed.values()
assert {array.sharding for _, array in placed} == {rows}
"""


@pytest.mark.parametrize("program", [SHARDED, ON_A_MESH], ids=["work", "data"])
def test_several_devices(program):
    # This replaces the suite's XLA flags, so a costly model is also compiled as a user's would be.
    forced = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | forced,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize(("dim", "is_joint"), [(1, False), (8, False), (8, True)])
def test_a_wide_contamination_is_never_confirmed(dim, is_joint):
    """3% of the mass is 30 times as wide, in one coordinate or in all, so that an sd is 5.3."""
    wide = np.where((np.arange(dim) == 0) | is_joint, 30.0, 1.0)

    def log_density(x):
        narrow, broad = (dist.Normal(0, sd).log_prob(x).sum() for sd in (1.0, wide))
        return jnp.logaddexp(np.log(0.97) + narrow, np.log(0.03) + broad)

    guide = fixed_guide(x=dist.Normal(np.zeros(dim), 1.01).to_event(1))
    report = audit(density_model(log_density, (dim,)), guide, {}, reference="local")
    assert report.verdict != "trustworthy"
    assert not abs(report.variance["posterior_sd"].iloc[0] / 5.29 - 1) > 0.25
    assert report.variance["local_sd"].notna().all()
