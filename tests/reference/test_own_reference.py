"""The user's own run as a reference: used if sound, corrected if not."""

import pickle

import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.infer import MCMC, NUTS

import numpyro_klmodes as klm

from ..helpers import (
    KEY,
    SEED,
    audit,
    codes,
    fixed_guide,
    reference,
    regression,
    regression_data,
    regression_posterior,
)

MIXTURE = klm.models.two_component_mixture(0.8, 8.0)
DATA = regression_data()
MEAN, COV = regression_posterior(*DATA)
EXACT = fixed_guide(beta=dist.MultivariateNormal(MEAN, COV))


@pytest.mark.parametrize("centres", [[8, 8, -8, -8], [-8, -8, -8, -8]])
def test_stuck_chains_are_corrected(centres):
    chains = np.random.default_rng(SEED).normal(np.array(centres)[:, None], 1, (4, 1000))
    report = audit(MIXTURE, fixed_guide(x=dist.Normal(-8, 1)), {}, reference={"x": chains})
    assert report.missed_mass == pytest.approx(0.8, abs=0.01)
    assert "reference_corrected" in codes(report)


def test_a_sound_run_is_used():
    mcmc = MCMC(NUTS(regression), num_warmup=300, num_samples=4000, progress_bar=False)
    mcmc.run(KEY, *DATA)
    report = audit(regression, EXACT, {}, model_args=DATA, reference=mcmc)
    assert report.verdict == "trustworthy"
    assert "reference_corrected" not in codes(report)
    assert np.isin(mcmc.get_samples()["beta"][:, 0], report.reference.samples["beta"]).mean() > 0.9


def test_draws_from_another_distribution_are_not_believed():
    draws = np.random.default_rng(SEED).multivariate_normal(MEAN, COV / 4, 4000)
    narrow = fixed_guide(beta=dist.MultivariateNormal(MEAN, COV / 4))
    report = audit(regression, narrow, {}, model_args=DATA, reference={"beta": draws})
    assert {"too_narrow", "reference_corrected"} <= set(codes(report))


def test_a_stored_reference_serves_again(tmp_path):
    labels = {"coords": {"term": ["a", "b", "c"]}, "dims": {"beta": ["term"]}}
    made = reference(regression, model_args=DATA, **labels)
    made.to_datatree().to_netcdf(tmp_path / "reference.nc", engine="h5netcdf")
    opened = xr.load_datatree(tmp_path / "reference.nc", engine="h5netcdf")
    for stored in (opened, pickle.loads(pickle.dumps(made))):
        report = audit(regression, EXACT, {}, model_args=DATA, reference=stored)
        assert report.verdict == "trustworthy"
        assert list(report.variance.index) == ["beta[a]", "beta[b]", "beta[c]"]
        np.testing.assert_allclose(report.reference.samples["beta"], made.samples["beta"])
    with pytest.raises(ValueError, match="other data"):
        audit(regression, EXACT, {}, model_args=(DATA[0], DATA[1] + 0.1), reference=made)


def test_a_guide_in_an_unknown_mode_renews_the_reference():
    hidden = klm.models.gaussian_mixture(
        [0.5, 0.5], [[0.0] * 6, [40.0] * 6], [np.eye(6), 1e-6 * np.eye(6)], 100.0
    )
    blind = reference(hidden)
    guide = fixed_guide(x=dist.Normal(hidden.mode_means["x"][1], 1e-3).to_event(1))
    report = audit(hidden, guide, {}, reference=blind)
    np.testing.assert_allclose(report.modes["posterior_mass"], hidden.mode_masses, atol=0.01)


def test_draws_that_are_shifted_a_little_in_every_coordinate_are_not_believed():
    shift = np.full(400, 1.5 / 400**0.5)
    draws = np.random.default_rng(SEED).normal(shift, 1, (600, 400))
    model, guide = (fixed_guide(x=dist.Normal(loc, 1).to_event(1)) for loc in (0 * shift, shift))
    report = audit(model, guide, {}, reference={"x": draws})
    assert {"shifted_jointly", "reference_corrected"} <= set(codes(report))
