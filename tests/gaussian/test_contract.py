"""What every storage of a Gaussian, and every kind of coordinates, must do."""

import jax
import numpy as np
import pytest
from scipy import stats

from numpyro_klmodes.gaussian import from_root, independent
from numpyro_klmodes.gaussian.response import FollowingScales
from numpyro_klmodes.gaussian.storage import LowRank

from ..helpers import SEED
from ..toys import NonCentred

DIM = 6


def examples():
    """Each Gaussian with its root, written out."""
    rng = np.random.default_rng(SEED)
    loc, (left, right) = rng.normal(size=DIM), rng.lognormal(size=(2, DIM))
    axes, factors = np.linalg.qr(rng.normal(size=(DIM, 2)))[0].T, np.array([5.0, 0.1])
    root = left[:, None] * (np.eye(DIM) + axes.T * (factors - 1) @ axes) * right
    return {
        "diagonal": (independent(loc, left), np.diag(left)),
        "dense": (from_root(loc, root), root),
        "low rank": (LowRank(loc, left, axes, factors, right), root),
    }


GAUSSIANS = examples()
SMOOTH = {name: (each, DIM) for name, (each, _) in GAUSSIANS.items()} | {
    "toy": (NonCentred(3.0), 2)
}
SOLVED = np.arange(DIM) < 2
FOLLOWING = FollowingScales(
    np.ones(DIM),
    SOLVED,
    np.triu(np.ones((2, DIM))) / 2,
    np.array([[0.3], [-0.2]]) * np.arange(1, DIM - 1),
    independent(np.zeros(DIM - 2), 0.7),
)
COORDINATES = SMOOTH | {"following scales": (FOLLOWING, DIM)}


def white_rows(dim):
    return np.random.default_rng(SEED + 1).normal(size=(3, dim))


def derivative(function, point, step=1e-5):
    """By central differences, with one row for each coordinate."""
    steps = step * np.eye(len(point))
    return (function(point + steps) - function(point - steps)) / (2 * step)


@pytest.mark.parametrize("name", GAUSSIANS)
def test_a_gaussian_is_that_of_its_covariance(name):
    gaussian, root = GAUSSIANS[name]
    covariance, z = root @ root.T, gaussian.colour(white_rows(DIM))
    exact, precision = (
        stats.multivariate_normal(gaussian.loc, covariance),
        np.linalg.inv(covariance),
    )
    close = np.testing.assert_allclose
    close(z, gaussian.loc + white_rows(DIM) @ root.T)
    close(gaussian.log_density(z), exact.logpdf(z), 1e-6)
    close(gaussian.entropy, exact.entropy(), 1e-6)
    close(gaussian.score(z), (gaussian.loc - z) @ precision, 1e-6)
    close(gaussian.sd, np.diag(covariance) ** 0.5)
    close(gaussian.mean_field().sd, np.diag(precision) ** -0.5, 1e-6)
    close(gaussian.marginal(np.array([4, 1])).sd, gaussian.sd[[4, 1]])
    close(gaussian.correlated().cholesky(), np.linalg.cholesky(covariance), 1e-6, 1e-9)
    close(gaussian.weights(np.eye(DIM)) @ (z - gaussian.loc).T, white_rows(DIM).T, 1e-6)


@pytest.mark.parametrize("name", GAUSSIANS)
def test_the_way_to_a_rescaled_gaussian(name):
    gaussian = GAUSSIANS[name][0]
    other = gaussian.scaled(4).at(gaussian.loc + 2)
    halfway, end = gaussian.toward(other, np.array([0.5, 1]))
    np.testing.assert_allclose([halfway.loc, halfway.sd], [gaussian.loc + 1, 2 * gaussian.sd])
    np.testing.assert_allclose(end.log_density(z := white_rows(DIM)), other.log_density(z), 1e-6)
    assert gaussian.log_stretches(other).max() == pytest.approx(np.log(4))


@pytest.mark.parametrize("name", COORDINATES)
def test_coordinates_are_a_bijection_with_its_jacobian(name):
    coordinates, dim = COORDINATES[name]
    white = white_rows(dim)
    np.testing.assert_allclose(coordinates.whiten(coordinates.colour(white)), white, 1e-6)
    exact = [np.linalg.slogdet(derivative(coordinates.colour, row))[1] for row in white]
    np.testing.assert_allclose(coordinates.log_jacobian(white), exact, atol=1e-4)


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_coordinates_pull_gradients_back(name):
    coordinates, dim = SMOOTH[name]
    white, gradient, _ = white_rows(dim)

    def log_p(rows):
        return coordinates.colour(rows) @ gradient + coordinates.log_jacobian(rows)

    exact = derivative(log_p, white)
    np.testing.assert_allclose(coordinates.image(white).pull_back(gradient), exact, 1e-5, 1e-6)


@pytest.mark.parametrize("dim", [DIM, 600])  # on both sides of the dense limit
def test_a_gaussian_is_the_same_in_compiled_code(dim):
    rng = np.random.default_rng(SEED)
    left, right, white, gradient = rng.lognormal(size=(4, dim))
    axes = np.linalg.qr(rng.normal(size=(dim, 2)))[0].T
    gaussian = LowRank(-left, left, axes, np.array([5.0, 0.1]), right)

    def all_three(each):
        z, log_jacobian, pull_back = each.image(white)
        return z, log_jacobian, pull_back(gradient)

    with jax.enable_x64():
        compiled = jax.jit(all_three)(gaussian.as_argument())
    for ours, theirs in zip(compiled, all_three(gaussian), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-9)
