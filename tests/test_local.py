"""The reference that uses no MCMC."""

import os
import subprocess
import sys

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

import numpyro_klmodes as klm

from .helpers import audit, codes, compare, equicorrelated, fixed_guide, repair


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
target = report.reference._posterior.target
output = target.gradient_program._program.on_device(np.zeros((target.gradient_program._size, 50)))
assert len(output[0].sharding.device_set) == 2
short = reference(regression, model_args=(x, y), target_ess=300)
assert_moments(short.samples["beta"], regression_posterior(x, y)[0], exact, ess=300)
"""


def test_work_spreads_over_several_devices():
    forced = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    root = os.path.dirname(os.path.dirname(__file__))
    done = subprocess.run(
        [sys.executable, "-c", SHARDED],
        env=os.environ | forced,
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
