"""The Pareto shape of the importance weights."""

import numpy as np
import pytest

from numpyro_klmodes.numerics.importance import khat_limit, smoothed_weights

from ..helpers import SEED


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
