"""The test posteriors' answers, against known figures and their own NumPyro densities."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats
from scipy.special import logsumexp, softmax

from numpyro_klmodes import models

from ..helpers import SEED

COV = np.array([[2.0, -1.2], [-1.2, 1.0]])
MIXTURE = {
    "weights": [0.2, 0.5, 0.3],
    "means": [[-6.0, 0.0], [5.0, 5.0], [4.0, -6.0]],
    "covs": [0.5 * np.eye(2), COV, [[1.0, 0.3], [0.3, 0.4]]],
}
# Each model, with the bounds and the points per axis of a grid that covers it.
ON_A_GRID = {
    "two_components": (models.two_component_mixture(0.3, 4.0), (-14, 14), 500),
    "correlated": (models.correlated_gaussian(COV, [1.0, -2.0]), (-12, 12), 120),
    "mixture": (models.gaussian_mixture(**MIXTURE), (-16, 16), 120),
    "mixture_under_prior": (models.gaussian_mixture(**MIXTURE, prior_scale=3.0), (-16, 16), 120),
    "random_mixture": (models.random_gaussian_mixture(0, dim=2), (-40, 40), 400),
    "eggbox": (models.eggbox(), (0, 10 * np.pi), 600),
    "shells": (models.gaussian_shells(), (-6, 6), 200),
    "double_well": (models.double_well(), (-5, 5), 5000),
}
ALL = {name: model for name, (model, *_) in ON_A_GRID.items()} | {
    "schools": models.eight_schools(),
    "schools_centered": models.eight_schools(centered=True),
    "funnel": models.funnel(),
}


def log_joint(model, draws):
    with jax.enable_x64():
        return np.asarray(jax.jit(jax.vmap(lambda d: log_density(model, (), {}, d)[0]))(draws))


def weighted_moments(log_weights, values):
    weights = softmax(log_weights)
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


@pytest.mark.parametrize("name", ON_A_GRID)
def test_answers_match_the_numpyro_density_on_a_grid(name):
    model, (low, high), count = ON_A_GRID[name]
    shape, step = model.mean["x"].shape, (high - low) / count
    dim = int(np.prod(shape))
    axis = low + step * (np.arange(count) + 0.5)
    x = np.stack(np.meshgrid(*[axis] * dim), axis=-1).reshape(-1, dim)
    log_mass = log_joint(model, {"x": x.reshape(-1, *shape)}) + dim * np.log(step)

    mean, sd = weighted_moments(log_mass, x)
    assert logsumexp(log_mass) == pytest.approx(model.log_evidence, abs=1e-6)
    assert_allclose(model.mean["x"], mean, atol=1e-6)
    assert_allclose(model.sd["x"], sd, rtol=1e-4)  # the grid is only second order at a cut peak

    # These modes are far enough apart for the nearest mean to tell them apart.
    centers = model.mode_means["x"].reshape(-1, dim)
    nearest = np.argmin(np.linalg.norm(x[:, None] - centers, axis=-1), axis=1)
    assert_allclose(np.bincount(nearest, softmax(log_mass)), model.mode_masses, atol=1e-3)
    for mode, center in enumerate(centers):
        inside = nearest == mode
        assert_allclose(weighted_moments(log_mass[inside], x[inside])[0], center, atol=0.01)


@pytest.mark.parametrize("name", ALL)
def test_answers_cover_every_site_with_its_shape(name):
    model = ALL[name]
    # The double well's flat prior cannot be sampled.
    runnable = handlers.substitute(model, {"x": 0.0}) if name == "double_well" else model

    def sites():
        trace = handlers.trace(handlers.seed(runnable, 0)).get_trace()
        return {
            name: site["value"]
            for name, site in trace.items()
            if site["type"] != "plate" and not site.get("is_observed")
        }

    shapes = {site: value.shape for site, value in jax.eval_shape(sites).items()}
    masses = model.mode_masses
    assert {site: value.shape for site, value in model.mean.items()} == shapes
    assert {site: value.shape for site, value in model.sd.items()} == shapes
    assert {site: value.shape for site, value in model.mode_means.items()} == {
        site: (len(masses), *shape) for site, shape in shapes.items()
    }
    assert masses.sum() == pytest.approx(1)
    assert np.all(np.diff(masses) <= 0)


@pytest.mark.parametrize("name", ALL)
def test_one_model_runs_in_both_precisions(name):
    model = ALL[name]
    point = {site: means[0] + 0.01 for site, means in model.mode_means.items()}
    density = jax.jit(jax.value_and_grad(lambda point: log_density(model, (), {}, point)[0]))
    single, gradient = density(point)
    with jax.enable_x64():
        double = np.asarray(density(point)[0])
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    assert_allclose(single, double, rtol=1e-4)
    assert all(np.all(np.isfinite(value)) for value in gradient.values())


def test_two_component_mixture():
    model = models.two_component_mixture(weight=0.4, separation=3.2)
    assert_allclose(model.mode_masses, [0.6, 0.4])
    assert_allclose(model.mode_means["x"], [-3.2, 3.2])
    assert_allclose(model.mean["x"], -0.2 * 3.2)
    assert_allclose(model.sd["x"] ** 2, 1 + 4 * 0.24 * 3.2**2)
    assert model.log_evidence == pytest.approx(0)


@pytest.mark.parametrize("weight", [0.5, 0.7, 0.99])
@pytest.mark.parametrize("separation", [0.0, 0.9, 1.1, 1.5, 2.5, 50.0])
def test_components_are_separate_modes_only_if_the_density_has_two_peaks(weight, separation):
    x = np.linspace(-separation - 1, separation + 1, 2001)
    log_p = np.logaddexp(
        np.log(weight) + stats.norm.logpdf(x, separation),
        np.log(1 - weight) + stats.norm.logpdf(x, -separation),
    )
    peaks = np.sum((log_p[1:-1] > log_p[:-2]) & (log_p[1:-1] >= log_p[2:]))
    assert len(models.two_component_mixture(weight, separation).mode_masses) == peaks


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("dim", "count"), [(10, 4), (1, 3), (30, 8)])
def test_random_mixtures_are_separated_and_keep_their_lightest_mass(seed, dim, count):
    model = models.random_gaussian_mixture(seed, dim, count)
    assert model.mode_means["x"].shape == (count, dim)
    assert model.mode_masses[-1] == pytest.approx(0.03)
    for i, j in zip(*np.triu_indices(count, 1), strict=True):
        gap = model.means[i] - model.means[j]
        assert gap @ np.linalg.solve((model.covs[i] + model.covs[j]) / 2, gap) >= 100
    assert_allclose(models.random_gaussian_mixture(seed, dim, count).means, model.means)


def test_random_mixture_of_one_component():
    assert_allclose(models.random_gaussian_mixture(0, num_components=1).mode_masses, [1])


def test_prior_draws_do_not_reveal_a_hidden_mixture():
    first, second = (
        handlers.trace(handlers.seed(models.random_gaussian_mixture(seed), 0)).get_trace()["x"]
        for seed in (0, 1)
    )
    assert_allclose(first["value"], second["value"])


@pytest.mark.parametrize("centered", [False, True])
def test_eight_schools_known_figures(centered):
    model = models.eight_schools(centered)
    assert model.log_evidence == pytest.approx(-31.3113, abs=5e-5)
    assert model.sd["tau"] == pytest.approx(3.220, abs=5e-4)
    assert_allclose(model.mode_masses, [1])


def test_eight_schools_answers_match_importance_sampling_of_both_forms():
    rng, size = np.random.default_rng(SEED), 400_000
    priors = {"mu": stats.norm(0, 5), "tau": stats.halfcauchy(0, 5), "z": stats.norm(np.zeros(8))}
    shapes = {"mu": size, "tau": size, "z": (size, 8)}
    draws = {site: prior.rvs(shapes[site], random_state=rng) for site, prior in priors.items()}
    log_prior = sum(priors[s].logpdf(draws[s]).reshape(size, -1).sum(axis=1) for s in priors)
    theta = draws["mu"][:, None] + draws["tau"][:, None] * draws["z"]

    model = models.eight_schools()
    log_p = log_joint(model, draws)
    centered = log_joint(models.eight_schools(centered=True), draws | {"theta": theta})
    assert_allclose(centered + 8 * np.log(draws["tau"]), log_p, rtol=1e-6)

    log_weights = log_p - log_prior
    error = np.sqrt(np.sum(softmax(log_weights) ** 2))  # of a mean, in sds
    assert logsumexp(log_weights) - np.log(size) == pytest.approx(model.log_evidence, abs=5 * error)
    for site, values in (draws | {"theta": theta}).items():
        mean, sd = weighted_moments(log_weights, values)
        assert np.all(np.abs(mean - model.mean[site]) < 5 * error * sd)
        assert_allclose(sd, model.sd[site], rtol=10 * error)  # twice as much for tau's long tail


def test_eggbox_known_figures():
    model = models.eggbox()
    assert model.log_evidence == pytest.approx(235.856, abs=5e-4)
    assert_allclose(model.mode_masses, [0.08] * 8 + [0.04] * 8 + [0.02] * 2)


@pytest.mark.parametrize(("dim", "log_evidence"), [(2, -1.75), (5, -5.67)])
def test_gaussian_shells_known_figures(dim, log_evidence):
    model = models.gaussian_shells(dim)
    assert model.log_evidence == pytest.approx(log_evidence, abs=5e-3)
    assert_allclose(model.mode_masses, [0.5, 0.5])
    radius = stats.norm(2, 0.1)
    variance = radius.moment(dim + 1) / radius.moment(dim - 1) / dim
    assert_allclose(model.sd["x"] ** 2, variance + 3.5**2 * np.eye(dim)[0])


def test_double_well_known_figures():
    model = models.double_well()
    assert np.exp(model.log_evidence) == pytest.approx(11784.509, abs=5e-4)
    assert model.mode_masses[0] == pytest.approx(0.8443, abs=5e-5)


def test_funnel():
    model, rng = models.funnel(), np.random.default_rng(SEED)
    v, x = rng.normal(size=5), rng.normal(size=(5, 9))
    expected = stats.norm.logpdf(v, 0, 3) + stats.norm.logpdf(x.T, 0, np.exp(v / 2)).sum(axis=0)
    assert_allclose(log_joint(model, {"v": v, "x": x}), expected)
    assert model.log_evidence == 0
    assert_allclose(model.sd["v"], 3)
    assert_allclose(model.sd["x"] ** 2, stats.lognorm(3).mean())


def test_models_behave_as_immutable_functions():
    cov = COV.copy()
    model = models.correlated_gaussian(cov)
    cov[:] = 0
    model.mode_means["x"][:] = 1
    assert_allclose(model.sd["x"] ** 2, [2, 1])
    assert_allclose(model.mean["x"], 0)
    assert len({model, model, models.correlated_gaussian(COV)}) == 2
    assert_allclose(pickle.loads(pickle.dumps(model)).cov, COV)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.cov = COV


@pytest.mark.parametrize(
    ("factory", "valid", "argument", "values"),
    [
        (models.two_component_mixture, {}, "weight", [0, 1, np.nan, "half", [0.5, 0.5]]),
        (models.two_component_mixture, {}, "separation", [-1, np.inf, None]),
        (
            models.correlated_gaussian,
            {},
            "cov",
            [1.0, np.ones((2, 3)), [[1, 2], [2, 1]], [[1, 0.5], [0, 1]], np.empty((0, 0))],
        ),
        (models.correlated_gaussian, {"cov": COV}, "mean", [[0.0], [0, np.nan]]),
        (models.gaussian_mixture, MIXTURE, "weights", [[1, 1, 1], [1, 0, 0], [], 1.0]),
        (models.gaussian_mixture, MIXTURE, "means", [[0, 1, 2], np.zeros((2, 2))]),
        (models.gaussian_mixture, MIXTURE, "covs", [COV, np.zeros((3, 2, 2))]),
        (models.gaussian_mixture, MIXTURE, "prior_scale", [0, np.inf]),
        (models.random_gaussian_mixture, {}, "seed", [-1, 0.5, None]),
        (models.random_gaussian_mixture, {"seed": 0}, "dim", [0, 2.0]),
        (models.random_gaussian_mixture, {"seed": 0}, "num_components", [0, True]),
        (models.random_gaussian_mixture, {"seed": 0}, "min_mass", [0, 0.3]),
        (models.random_gaussian_mixture, {"seed": 0}, "spread", [0]),
        (models.random_gaussian_mixture, {"seed": 0}, "min_distance", [-1]),
        (models.random_gaussian_mixture, {"seed": 0, "spread": 1e3}, "prior_scale", [0, 1]),
        (models.eight_schools, {}, "centered", ["no"]),
        (models.gaussian_shells, {}, "dim", [1, 2.5]),
    ],
)
def test_bad_arguments_are_named(factory, valid, argument, values):
    for value in values:
        with pytest.raises(ValueError, match=f"`{argument}`"):
            factory(**valid | {argument: value})
