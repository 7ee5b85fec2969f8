"""Which symmetries only rename units, and which are different answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import numpyro_klmodes as klm
from numpyro_klmodes.model.identified import focus, unseen_by
from numpyro_klmodes.model.predictions import Predictions
from numpyro_klmodes.model.quantities import Quantities
from numpyro_klmodes.model.symmetry import inverse
from numpyro_klmodes.model.symmetry_search import find_symmetry

from .. import toys
from ..factors import INPUTS, TABLE, TARGETS, block, components, network, normals

COUNTS = np.arange(20).reshape(5, 4)


def observe(mean):
    numpyro.sample("y", dist.Normal(mean, 1), obs=np.linspace(0, 1, mean.size).reshape(mean.shape))


def layers():
    hidden = jnp.tanh(INPUTS[:, None] @ normals("w1", 1, 3))
    observe(jax.nn.relu(hidden @ normals("w2", 3, 3)) @ normals("w3", 3))


def topics():
    mix = block("theta", dist.Dirichlet(np.ones(2)), 5) @ block(
        "phi", dist.Dirichlet(np.ones(4)), 2
    )
    numpyro.sample("y", dist.Multinomial(COUNTS.sum(axis=1), mix), obs=COUNTS)


def counts(*rank):
    u, w = block("U", dist.Gamma(1, 1), 5, *rank), block("W", dist.Gamma(1, 1), *rank, 4)
    numpyro.sample("y", dist.Poisson(u @ w if rank else jnp.outer(u, w)), obs=COUNTS)


def sensors():
    on_the_diagonal = np.linspace([0, 0], [3, 3], 5)
    observe(jnp.sum((normals("place", 2) - on_the_diagonal) ** 2, axis=1))


def unused():
    numpyro.sample("future", dist.GaussianRandomWalk(1.0, 4))
    observe(normals("level") + INPUTS)


def non_centred():
    observe(block("tau", dist.HalfNormal(), 3) * normals("z", 4, 3))


def searched(model, *args):
    job = toys.job_for(model, *args)
    z = job.rng.normal(size=(16, job.density.dim))
    return find_symmetry(job.density, z, job.density.log_density(z)), z


@pytest.mark.parametrize(
    ("model", "args", "sites", "copies", "turns", "trades"),
    [
        (network, (INPUTS, TARGETS), "w1 b1 w2", 6 * 8, False, False),
        (layers, (), "w1 w2 w3", 6 * 8 * 6, False, True),
        (components, (TABLE,), "z W", 2 * 4, True, True),
        (topics, (), "theta phi", 2, False, False),
        (counts, (2,), "U W", 2, False, True),
        (counts, (), "U W", 1, False, True),
        (lambda: observe(normals("z", 5)[:, None] * normals("w", 4)), (), "z w", 2, False, True),
    ],
)
def test_found_and_exact(model, args, sites, copies, turns, trades):
    symmetry, z = searched(model, *args)
    density, groups = symmetry.density, symmetry.groups
    assert (symmetry.sites, symmetry.copies) == (sites.split(), copies)
    assert (any(g.turns for g in groups), any(g.traded for g in groups)) == (turns, trades)
    moved = symmetry.copies_of(z, len(z))
    np.testing.assert_allclose(density.log_density(moved), density.log_density(z), rtol=1e-9)
    assert np.allclose(moved, z) == (copies == 1)
    if symmetry.has_labels:
        pivot = tuple((mean, 1 + sd) for mean, sd in symmetry.pivot(z[:1]))
        order = symmetry.orders(moved[:1], pivot)
        np.testing.assert_allclose(symmetry.apply(moved[:1], order), z[:1], atol=1e-6)
        np.testing.assert_allclose(
            symmetry.apply(z[:1], inverse(order[0])[None]), moved[:1], atol=1e-6
        )


@pytest.mark.parametrize(
    "model",
    [
        klm.models.eggbox(),
        klm.models.correlated_gaussian(np.eye(3) + 1),
        lambda: observe(normals("a") ** 2 + 0 * INPUTS),
        lambda: observe(np.tile(INPUTS, (2, 1)).T @ normals("beta", 2)),
        sensors,
        unused,
        non_centred,
    ],
)
def test_answers_that_mirror_each_other_are_not_folded(model):
    assert searched(model)[0] is None


def test_copies_that_predict_differently_are_not_folded():
    def model(switch, y=None):
        signal = np.vander(INPUTS, 3) @ normals("w", 3)
        numpyro.sample("y", dist.Normal(signal**2 + switch * signal, 1), obs=y)

    symmetry, z = searched(model, 0.0, TARGETS)
    for switch, is_kept in ((0.0, True), (1.0, False)):
        predictions = Predictions(symmetry.density.model, (switch,), None)
        asked = Quantities(symmetry.density, predictions=predictions)
        assert (unseen_by(asked, symmetry, z[:4]) is not None) == is_kept


def test_nothing_is_left_out_unless_the_likelihood_can_stand_in():
    def model():
        fitted, noise = normals("z", 3, 2) @ normals("W", 2, 3), block("noise", dist.HalfNormal())
        numpyro.factor("y", dist.Normal(fitted, noise).log_prob(TABLE).sum())

    symmetry, z = searched(model)
    quantities, excused = focus(Quantities(symmetry.density), symmetry, z)
    assert (quantities.names, excused.tolist()) == (["z", "W", "noise"], [True] * 12 + [False])


def signed_signal(is_new):
    signal = np.vander(INPUTS, 3) @ normals("w", 3)
    observe(signal**2)
    if is_new:
        numpyro.deterministic("signal", signal)


def mixture(is_new, asks_for_one=False):
    means = normals("means", 2)
    both = dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), dist.Normal(means, 0.1))
    numpyro.sample("y", both, obs=TARGETS)
    if is_new:
        numpyro.sample("new", dist.Normal(means[0], 0.1) if asks_for_one else both)


@pytest.mark.parametrize(
    ("model", "new", "is_kept"),
    [(signed_signal, (True,), False), (mixture, (True, True), False), (mixture, (True,), True)],
)
def test_predictions_that_depend_on_a_sign_or_a_label_undo_the_fold(model, new, is_kept):
    symmetry, z = searched(model, False)
    predictions = Predictions(symmetry.density.model, new, None)
    asked = Quantities(symmetry.density, predictions=predictions)
    assert (unseen_by(asked, symmetry, z[:4]) is not None) == is_kept


def test_a_derived_quantity_is_never_left_out():
    symmetry, z = searched(components, TABLE)
    asked = Quantities(symmetry.density, derived=lambda draw: {"first": draw["W"][0, 0]})
    quantities, excused = focus(asked, symmetry, z)
    assert (quantities.names, excused.tolist()) == (["first", "y.loc"], [True] + [False] * 9)
    assert Quantities(symmetry.density, "y.loc").names == ["y.loc"]


@pytest.mark.parametrize(("spread", "is_traded"), [(0.1, False), (0.5, True)])
def test_a_scale_that_the_prior_fixes_is_not_traded(spread, is_traded):
    scale = np.random.default_rng(0).lognormal(0, spread, (500, 1))
    values = {"U": np.ones(5) * scale, "W": np.ones(4) / scale}
    assert searched(counts)[0].is_mostly_traded(values) == is_traded
