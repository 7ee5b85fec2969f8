"""Monte Carlo estimates, and the errors that they state."""

import numpy as np
import pytest
from scipy import signal, stats

from numpyro_klmodes.montecarlo import Design, bridge, khat_limit, smoothed_weights

from .helpers import SEED


@pytest.mark.parametrize("sd", [3, 100, 3000, 1e8])
def test_khat_grows_with_the_spread_of_the_log_weights(sd):
    # The weights are exactly Pareto, with this k.
    log_weights = np.random.default_rng(SEED).exponential(sd, 10_000)
    weights, khat = smoothed_weights(log_weights)
    # The fit uses the largest 300, with an error of (1 + k) / √300, and its prior counts as 10
    # more. Its grid of scales stops near their lower quartile, so for a large k it sees only the
    # 225 above that: 3/4 of k, with a relative error of 1 / √225.
    assert khat < sd + 4.5 * (1 + sd) / 300**0.5
    assert khat > 0.75 * sd * 300 / 310 * (1 - 4.5 / 225**0.5)
    assert weights.sum() == pytest.approx(1)


def test_fewer_draws_allow_a_smaller_khat():
    assert [round(khat_limit(count), 2) for count in (100, 1000, 10_000)] == [0.5, 0.67, 0.7]


def autoregression(rng, rho, shape):
    """Stationary, with unit variance."""
    noise = rng.standard_normal(shape)
    noise[..., 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], noise)


@pytest.mark.parametrize("rho", [0.0, 0.8])
def test_stated_errors_are_the_spread_of_the_means(rho):
    rows = autoregression(np.random.default_rng(SEED), rho, (400, 4000))
    errors, _ = Design().error_of_mean(rows)
    assert np.std(rows.mean(axis=1) / errors) == pytest.approx(1, abs=4.5 / np.sqrt(2 * 400))


def test_the_bridge_finds_a_normalising_constant():
    rng, target, proposal = np.random.default_rng(SEED), stats.norm(), stats.norm(0.5, 1.5)
    draws = autoregression(rng, 0.5, 4000), proposal.rvs(4000, rng)
    value, error = bridge(*(7 + target.logpdf(x) - proposal.logpdf(x) for x in draws))
    assert abs(value - 7) < 4.5 * error < 0.1
