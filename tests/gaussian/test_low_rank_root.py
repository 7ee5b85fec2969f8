"""A low-rank root, against the matrix that it stands for."""

import numpy as np

from numpyro_klmodes.numerics.gaussian import Gaussian
from numpyro_klmodes.numerics.low_rank_root import LowRankRoot

from ..helpers import SEED


def test_a_low_rank_root_acts_as_its_matrix():
    rng = np.random.default_rng(SEED)
    left, right, loc = np.exp(rng.normal(size=(3, 6)))
    axes, factors = np.linalg.qr(rng.normal(size=(6, 2)))[0].T, np.array([5.0, 0.01])
    matrix = left[:, None] * (np.eye(6) + axes.T * (factors - 1) @ axes) * right
    ours, dense = Gaussian(loc, LowRankRoot(left, axes, factors, right)), Gaussian(loc, matrix)
    for name in ("sd", "conditional_sd", "log_det"):
        np.testing.assert_allclose(getattr(ours, name), getattr(dense, name))
    rows = rng.normal(size=(3, 6))
    for name in ("colour", "whiten", "pull"):
        np.testing.assert_allclose(getattr(ours, name)(rows), getattr(dense, name)(rows))
    np.testing.assert_allclose(ours.dense().root, matrix)
