"""What every check must do: pass the posterior itself, and fail and explain a guide made for it.

Both sides are exact draws, so nothing is sampled or fitted.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_klmodes import Tolerances, checks
from numpyro_klmodes.checks.base import Context, Judgement
from numpyro_klmodes.checks.pairing import Pairing
from numpyro_klmodes.effort import Budget
from numpyro_klmodes.gaussian import independent
from numpyro_klmodes.gaussian.mixture import Mixture
from numpyro_klmodes.guides.sampler import GuideDraws
from numpyro_klmodes.model.quantities import Quantities
from numpyro_klmodes.reference.partition import Masses, Shape
from numpyro_klmodes.reference.posterior import Mode, pool
from numpyro_klmodes.reference.problems import SEARCH_UNFINISHED

from .. import toys
from ..helpers import SEED

DIM, COUNT = 12, 10_000  # enough dimensions for the closer looks
CENTRES = np.outer([5, -5], np.arange(DIM) == DIM - 1)
TRUTH = Mixture(np.array([0.6, 0.4]), tuple(independent(1.0 * centre) for centre in CENTRES))
LIMITS = Tolerances(kolmogorov=0.1)  # no guide with the right moments is much emptier than that
SUM = np.r_[np.ones(DIM - 1), 0] / np.sqrt(DIM - 1)
# The check on rows beyond the table needs a model with such rows: test_rows_at_scale.py.
ALL = [*(c for each in checks.CHECKS for c in each if c.name != "other_rows"), toys.SKEW]


def model():
    parts = dist.Normal(jnp.asarray(CENTRES, float)).to_event(1)
    numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(TRUTH.weights), parts))


@cache
def exact_posterior():
    job = toys.job_for(model)
    modes = [
        Mode(Shape(each, np.log(weight)), each, each.sample(job.rng, COUNT))
        for weight, each in zip(TRUTH.weights, TRUTH.components, strict=True)
    ]
    masses = Masses(np.log(TRUTH.weights), np.full(2, 1e-3))
    return pool(job, toys.Grid(), modes, masses, independent=True, budget=Budget())


def pairing(spoil=lambda z: z, posterior=None, kl=0.5):
    """Its log weights show this KL, whatever is done to the draws."""
    rng, posterior = np.random.default_rng(SEED + 1), posterior or exact_posterior()
    z = spoil(TRUTH.sample(rng, COUNT))
    inside = ~np.isnan(z).any(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        log_q = TRUTH.log_density(z) + kl
    draws = GuideDraws({"x": z}, np.where(np.isfinite(z), z, np.nan), log_q, inside, lambda: None)
    return Pairing(draws, posterior, Quantities(posterior.density), LIMITS, rng)


def first(change):
    return lambda z: np.column_stack([change(z), z[:, 1:]])


def in_some_draws(value):
    return first(lambda z: np.where(np.arange(len(z)) % 20, z[:, 0], value))


def some_far_out(z):
    """With about the same covariance."""
    scale = np.where(np.arange(len(z)) % 4, 0.1, 2)[:, None]
    return np.column_stack([scale * z[:, :-1], z[:, -1]])


SPOILERS = {
    "sd_ratio": first(lambda z: 0.6 * z[:, 0]),
    "mean_shift": first(lambda z: z[:, 0] + 0.5),
    "kolmogorov": first(lambda z: np.sign(z[:, 0])),
    "outside_support": in_some_draws(np.nan),
    "overflow": in_some_draws(np.inf),
    "between_modes": lambda z: np.column_stack([z[:, :-1], 0.4 * z[:, -1]]),
    "missed_mass": lambda z: np.column_stack([z[:, :-1], np.abs(z[:, -1])]),
    "joint_sd_ratio": lambda z: z - 0.5 * np.outer(z @ SUM, SUM),
    "joint_shift": lambda z: z + 1.5 * SUM,
    "empty_space": some_far_out,
    "joint_shape": first(lambda z: np.sign(z[:, 0]) * np.abs(z[:, 1])),
    "kl": lambda z: z,
    "skew": first(lambda z: z[:, 0] + 0.15 * z[:, 0] ** 2),
}
each_check = pytest.mark.parametrize("check", ALL, ids=lambda check: check.name)


@pytest.fixture(scope="module")
def good():
    return pairing()


@pytest.fixture(scope="module")
def doubtful():
    return pairing(posterior=exact_posterior().with_problems([SEARCH_UNFINISHED]))


@each_check
def test_it_passes_the_posterior_itself(check, good):
    found = check.run(good)
    if check.name == "overflow":  # which is listed only if there is any
        assert found is None
    else:
        assert found.passed.all()
        assert len(found.value) == len(found.se) == len(found.where)
        assert np.all(found.se >= 0)


@each_check
def test_it_fails_and_explains_a_guide_made_for_it(check):
    pair = pairing(SPOILERS[check.name], kl=5.0)
    others = [(each, each.run(pair)) for each in checks.ROW_CHECKS]
    judgement = Judgement([*others, (check, check.run(pair))])
    assert judgement.table().loc[check.name, "verdict"] == "unreliable"
    faults = list(check.explain(judgement[check.name], Context(pair, judgement, "Mend it.")))
    assert faults
    assert all(fault.code.isidentifier() and fault.message.endswith(".") for fault in faults)


@each_check
def test_it_does_not_pass_on_the_word_of_a_doubtful_reference(check, doubtful):
    found = check.run(doubtful)
    if check.name in ("outside_support", "overflow"):  # which do not read the reference
        assert found is None or found.passed.all()
    else:
        assert not (found.passed | found.failed).any()
