"""Gaussian fits to densities and to draws, against closed forms and with nothing compiled."""

import numpy as np
import pytest

from numpyro_klmodes.effort import ELBO_DRAWS
from numpyro_klmodes.gaussian import from_factors, from_root, independent
from numpyro_klmodes.gaussian.contrasts import extreme_directions
from numpyro_klmodes.gaussian.converge import converge
from numpyro_klmodes.gaussian.curvature import whitening
from numpyro_klmodes.gaussian.fit import same_optimum
from numpyro_klmodes.gaussian.gains import StandIn, walk_gaussian
from numpyro_klmodes.gaussian.mixture import Mixture, fit_mixture
from numpyro_klmodes.gaussian.moments import refit
from numpyro_klmodes.gaussian.response import respond

from ..cases import BROAD
from ..helpers import SEED, equicorrelated

UNITS = np.geomspace(1e-3, 1e3, 5)
CORRELATION = equicorrelated(0.8, 5)
POSTERIOR = from_root(3 * UNITS, UNITS[:, None] * np.linalg.cholesky(CORRELATION))
CONDITIONAL_SD = UNITS / np.diag(np.linalg.inv(CORRELATION)) ** 0.5


@pytest.fixture
def rng():
    return np.random.default_rng(SEED)


def test_each_family_reaches_its_optimum_whatever_the_units(rng):
    start = independent(np.zeros(5))
    mean_field = converge(StandIn(POSTERIOR), rng, start).gaussian
    full = converge(StandIn(POSTERIOR), rng, start.correlated()).gaussian
    np.testing.assert_allclose([mean_field.sd, full.sd], [CONDITIONAL_SD, UNITS], 0.01)
    assert max(POSTERIOR.distance2(each.loc) for each in (mean_field, full)) < 1e-3


def test_a_large_fit_finds_a_shared_factor(rng):
    posterior = from_factors(np.ones(600), np.ones(600), np.full((600, 1), 0.3))
    found = converge(StandIn(posterior), rng, independent(np.zeros(600)).correlated()).gaussian
    along = np.ones(600) / np.sqrt(600)
    assert np.linalg.norm(found.pull(along)) == pytest.approx(np.sqrt(1 + 600 * 0.09), rel=0.02)


def test_the_walk_splits_the_kl(rng):
    guide = independent(POSTERIOR.colour(np.eye(5)[0]), CONDITIONAL_SD)
    gains = walk_gaussian(StandIn(POSTERIOR), rng, guide, None).gains
    factorization = POSTERIOR.log_det - np.log(CONDITIONAL_SD).sum()
    assert gains["optimization"].value == pytest.approx(0.5, abs=1e-3)
    assert gains["factorization"].value == pytest.approx(factorization, abs=1e-3)


def test_linear_response_and_whitening_are_exact_for_a_gaussian(rng):
    target = StandIn(POSTERIOR)
    response = respond(target, rng, POSTERIOR.scaled(0.5), np.arange(5)).gaussian
    frame = whitening(target.with_gradients, POSTERIOR.mean_field(), rng, 50)
    for found in (response, frame):
        np.testing.assert_allclose(POSTERIOR.log_stretches(found), 0, atol=0.01)


@pytest.mark.parametrize(
    ("loc", "sd", "same"),
    [([0.3, 0], [1.1, 0.9], True), ([3, 0], [1, 1], False), ([0, 0], [3, 1 / 3], False)],
)
def test_the_same_optimum(loc, sd, same):
    assert same_optimum(independent(np.array(loc), np.array(sd)), independent(np.zeros(2))) is same


def test_one_sd_among_many_makes_another_optimum():
    assert not same_optimum(
        independent(np.zeros(20), np.r_[3, np.ones(19)]), independent(np.zeros(20))
    )


def test_one_wild_draw_does_not_set_a_refit(rng):
    z = POSTERIOR.sample(rng, 4000)
    z[0] *= 1e6
    found = refit(POSTERIOR.mean_field().correlated(), z, len(z))
    np.testing.assert_allclose(found.sd, UNITS, rtol=4.5 / np.sqrt(2 * 4000))


def test_a_mixture_is_found_from_its_draws(rng):
    z = rng.normal(np.where(rng.random((6000, 1)) < 0.3, [6.0, 0], 0))
    mixture = fit_mixture(z, 2)
    assert mixture.weights.min() == pytest.approx(0.3, abs=4.5 * np.sqrt(0.21 / 6000))
    light = mixture.components[mixture.weights.argmin()]
    np.testing.assert_allclose(light.loc, [6, 0], atol=4.5 / np.sqrt(1800))


def test_the_narrowest_direction_between_two_clouds(rng):
    ours, theirs = rng.normal(size=(2, 4000, 8))
    axis = np.ones(8) / np.sqrt(8)
    ours -= 0.7 * np.outer(ours @ axis, axis)
    narrowest = extreme_directions(ours, theirs, lambda: np.empty((0, 8)))[0]
    assert abs(narrowest @ axis) / np.linalg.norm(narrowest) > 0.99


class TwoModes:
    """0.6 N(3.2, 1) + 0.4 N(−3.2, 1), whose broad optimum is in a very shallow basin."""

    dim, work = 1, 1000
    mixture = Mixture(np.array([0.6, 0.4]), tuple(independent(np.array([a])) for a in (3.2, -3.2)))

    def with_gradients(self, z):
        return self.mixture.log_density(z), self.mixture.score(z)


def test_a_fit_stays_at_a_shallow_optimum(rng):
    start = independent(np.array([BROAD.loc]), BROAD.scale)
    ends = [converge(TwoModes(), rng, start, draws=ELBO_DRAWS).gaussian for _ in range(40)]
    assert min(end.sd[0] for end in ends) > 2  # a fit to one mode has 1
