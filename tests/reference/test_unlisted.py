"""Networks and factor models: no list of modes, and a reference that is sound where it is asked."""

import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive

import numpyro_klmodes as klm
from numpyro_klmodes.reference.agreement import classes_of

from .. import factors
from ..factors import INPUTS, NEW_INPUTS, TABLE, TARGETS, components, network, normals
from ..helpers import KEY, SEED, audit, codes, fixed_guide, repair

DATA = {"model_args": (INPUTS, TARGETS)}


def near(value, *shape):
    return dist.Normal(np.full(shape, value), 0.1).to_event(len(shape))


WEIGHTS = fixed_guide(w1=near(1.0, 3), b1=near(0.0, 3), w2=near(0.45, 3))
FACTORS = {"z": near(0.5, 3, 2), "W": near(0.5, 2, 3)}


def assert_rows(rows, truth):
    """At the least ESS of a sound reference, and a kurtosis of up to 5."""
    (mean, sd), error = truth, 4.5 / np.sqrt(1000)
    assert np.all(np.abs(rows["posterior_mean"] - mean) < error * sd)
    np.testing.assert_allclose(rows["posterior_sd"], sd, rtol=error)


@pytest.fixture(scope="module")
def predicted():
    return audit(network, WEIGHTS, {}, predict_args=(NEW_INPUTS,), **DATA)


def test_a_network_is_judged_on_its_predictions(predicted):
    assert (predicted.verdict, predicted.reference.problems) == ("unreliable", ())
    assert (predicted.unidentified, predicted.reference.sound_for) == (
        ("w1", "b1", "w2"),
        ("f", "y"),
    )
    assert (len(predicted.modes), predicted.missed_mass) == (1, 0)
    assert_rows(predicted.variance[:3], factors.network_truth())
    assert codes(predicted)[0] == "overconfident"
    assert "f[2], at x = 3:" in predicted.findings[0].message
    assert set(predicted.reference.samples) == {"w1", "b1", "w2"}


def test_repair_aims_at_the_predictions(predicted):
    better = repair(pickle.loads(pickle.dumps(predicted)))
    assert better.report.verdict == "trustworthy"
    draws = Predictive(network, guide=better.guide, params=better.params, num_samples=4000)
    f, (mean, sd) = draws(KEY, NEW_INPUTS)["f"], factors.network_truth()
    assert np.all(np.abs(f.mean(axis=0) - mean) < 0.2 * sd)
    assert np.all((f.std(axis=0) > 0.85 * sd) & (f.std(axis=0) < 1.25 * sd))


def test_a_stored_reference_is_judged_again_on_a_new_question(predicted):
    again = audit(network, WEIGHTS, {}, reference=predicted.reference, **DATA)
    assert (again.reference.sound_for, again.reference.problems) == (("f",), ())
    assert list(again.variance.index) == [f"f[{row}]" for row in range(6)]
    assert "not identify w1, b1, w2: 3 units can swap places and change sign" in str(again)
    named = audit(network, WEIGHTS, {}, reference=predicted.reference, var_names="w2", **DATA)
    assert (named.verdict, "missed_mode" in codes(named)) == ("inconclusive", False)
    draws = {"w2": np.random.default_rng(SEED).normal(size=(400, 3))}
    assert set(klm.variance_table(draws, predicted.reference)["verdict"]) == {"inconclusive"}


@pytest.fixture(scope="module")
def rotated():
    return audit(components, fixed_guide(**FACTORS), {}, model_args=(TABLE,))


def test_with_no_question_the_likelihood_stands_in_for_the_factors(rotated):
    assert (rotated.verdict, rotated.unidentified) == ("unreliable", ("z", "W"))
    assert rotated.variance.index[0] == "y.loc[0, 0]"
    assert_rows(rotated.variance, factors.components_truth())
    assert "not_identified" in codes(rotated)
    assert "missed_mode" not in codes(rotated)


def test_a_run_whose_chains_hold_different_rotations_is_used_as_it_stands(rotated):
    z, w = (rotated.reference.samples[name] for name in "zW")
    # Each chain is turned so that its first row of z points its own way.
    angle = np.arctan2(z[..., 0, 1], z[..., 0, 0]) + np.arange(4)[:, None]
    turn = np.moveaxis(
        [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]], (0, 1), (2, 3)
    )
    own = {"z": z @ turn, "W": turn.swapaxes(2, 3) @ w}
    report = audit(components, fixed_guide(**FACTORS), {}, model_args=(TABLE,), reference=own)
    assert "reference_corrected" not in codes(report)
    np.testing.assert_allclose(report.reference.samples["W"], own["W"], atol=1e-5)


def test_a_run_that_misses_an_answer_is_replaced_and_the_mode_is_weighed(rotated):
    own = dict(rotated.reference.samples)
    own["a"] = np.random.default_rng(SEED).normal(2.995, 0.5 / 6, own["z"].shape[:2])
    guide = fixed_guide(a=dist.Normal(2.995, 0.5 / 6), **FACTORS)
    report = audit(
        factors.two_answers, guide, {}, model_args=(TABLE,), reference=own, var_names="a"
    )
    assert codes(report)[0] == "missed_mode"
    assert "another start disagrees with it on a" in report.findings[-1].message
    assert abs(report.missed_mass - factors.LIGHTER_ANSWER) < 4.5 * report.missed_mass_se < 0.2
    points = {name: value[0, :2] for name, value in own.items()} | {"a": np.array([3.0, -3.0])}
    assert pickle.loads(pickle.dumps(report.reference)).assign(points).tolist() == [0, 1]


def test_a_run_that_suits_one_question_is_probed_again_for_the_next(rotated):
    own = dict(rotated.reference.samples)
    own["a"] = np.random.default_rng(SEED).normal(2.995, 0.5 / 6, own["z"].shape[:2])
    guide, data = fixed_guide(a=dist.Normal(2.995, 0.5 / 6), **FACTORS), {"model_args": (TABLE,)}
    first = audit(factors.two_answers, guide, {}, reference=own, var_names="y.loc", **data)
    assert "reference_corrected" not in codes(first)
    again = audit(factors.two_answers, guide, {}, reference=first.reference, var_names="a", **data)
    assert codes(again)[0] == "missed_mode"


def test_a_run_is_replaced_if_a_listed_mode_differs_by_under_half_an_sd():
    def model():
        a = numpyro.sample("a", dist.Normal(0, 3))
        numpyro.sample("square", dist.Normal(a**2, 0.5), obs=9.0)
        numpyro.sample("b", dist.Normal(0.45 * (a < 0), 1))

    rng = np.random.default_rng(SEED)
    own = {"a": rng.normal(2.995, 0.5 / 6, (4, 1000)), "b": rng.normal(size=(4, 1000))}
    guide = fixed_guide(a=dist.Normal(2.995, 0.5 / 6), b=dist.Normal())
    report = audit(model, guide, {}, reference=own, var_names="b")
    assert "reference_corrected" in codes(report)
    assert_rows(report.variance, (0.225, np.hypot(1, 0.225)))


def signs(count):
    square = numpyro.deterministic("square", (3 * normals("a", count)) ** 2)
    numpyro.sample("y", dist.Normal(square, 0.3), obs=np.full(count, 9.0))


@pytest.mark.parametrize("count", [2, 10])
def test_modes_count_only_where_they_differ_in_the_asked_rows(count):
    guide = fixed_guide(a=dist.Normal(np.ones(count), 0.3 / 18).to_event(1))
    agreeing = audit(signs, guide, {}, model_args=(count,), var_names="square")
    assert (agreeing.verdict, agreeing.missed_mass) == ("trustworthy", 0)
    differing = audit(
        signs, guide, {}, model_args=(count,), var_names="a", reference=agreeing.reference
    )
    assert differing.verdict == "unreliable"
    exact = 1 - 0.5**count
    assert differing.missed_mass == pytest.approx(exact, abs=4.5 * differing.missed_mass_se)


def test_chains_are_classed_by_centre_and_spread():
    rng, scales = np.random.default_rng(SEED), [1, 1, 1, 2, 1]
    sets = [scale * rng.standard_t(3, (2000, 200)) for scale in scales]
    sets[3][:, 1:], sets[4][:, 7] = sets[3][:, 1:] / 2, sets[4][:, 7] + 1
    assert classes_of(sets).tolist() == [0, 0, 0, 1, 2]
