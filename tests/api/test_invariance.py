"""A report depends on the posterior, not on its names, order, location or units."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from ..cases import two_sites, two_sites_guide
from ..helpers import SEED, audit, codes

COV = np.array([[1.0, 0.8], [0.8, 1.0]])


def report_for(names=("pair", "modes", "rate"), order=(0, 1, 2), shifts=(0, 0), scales=(1, 1, 1)):
    def sites(exact):
        pair = dist.MultivariateNormal(
            np.full(2, shifts[0]), scales[0] ** 2 * (COV if exact else 0.36 * np.eye(2))
        )
        parts = dist.Normal(shifts[1] + scales[1] * np.array([-5.0, 5.0]), scales[1])
        weights = dist.Categorical(np.array([0.3, 0.7] if exact else [0.6, 0.4]))
        rate = dist.Gamma(6.0, 2 / scales[2])
        return pair, dist.MixtureSameFamily(weights, parts), rate

    def program(exact):
        return lambda: [numpyro.sample(names[i], sites(exact)[i]) for i in order]

    report = audit(program(True), program(False), {})
    return report, report.variance.loc[[f"{names[0]}[0]", f"{names[0]}[1]", *names[1:]]]


@pytest.fixture(scope="module")
def plain():
    return report_for()


@pytest.mark.parametrize("seed", range(3 * SEED, 3 * SEED + 3))
def test_report_is_invariant(plain, seed):
    rng = np.random.default_rng(seed)
    scales = 10.0 ** rng.choice([-3, 3, rng.uniform(-3, 3)], 3)
    names = tuple(rng.permutation(["z last", "a/first", "<b>$x_1$"]).tolist())
    report, rows = report_for(names, rng.permutation(3), rng.normal(0, 100, 2) * scales[:2], scales)
    expected, expected_rows = plain
    assert report.verdict == expected.verdict
    assert set(codes(report)) == set(codes(expected))
    assert report.missed_mass == pytest.approx(0.3, abs=0.02)
    assert list(rows["verdict"]) == list(expected_rows["verdict"])
    for column in ("sd_ratio", "mean_shift"):
        error = np.hypot(rows[f"{column}_se"].values, expected_rows[f"{column}_se"].values)
        assert np.all(np.abs(rows[column].values - expected_rows[column].values) < 4.5 * error)
    assert abs(report.kl.total - expected.kl.total) < 4.5 * np.hypot(
        report.kl.total_se, expected.kl.total_se
    )


def test_same_key_same_report():
    params = {"m": np.array([1.0, -1, 0.5]), "s": np.array([0.3, 0.5, 0.2])}
    first, second = (audit(two_sites, two_sites_guide, params).to_dict() for _ in range(2))
    assert first == second
