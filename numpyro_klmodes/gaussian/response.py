"""Linear response (Giordano, Ingram and Broderick, 2024).

Tilting a posterior by t·f moves the mean of g by t·Cov(f, g). A mean-field fit gets means about
right, so the way its optimum moves, which the ELBO's Hessian gives, yields the covariance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from .. import effort
from .converge import fit_stage
from .coordinates import Coordinates
from .curvature import Product, finite_differences, in_any_length
from .fit import Slopes, Target, elbo_gradient, fit_gaussian, moved
from .noise import matched_noise
from .storage import Dense, Diagonal, Gaussian

_STEP = 1e-3  # of finite differences, in sds
_MAX_ITERATIONS = 150  # of a solve, which in a good frame takes a few


class Response(NamedTuple):
    """One mode: coordinates in which it is about standard normal."""

    coordinates: Coordinates
    gaussian: Gaussian  # the nearest to them


@dataclass(frozen=True)
class FollowingScales:
    """Solved coordinates are Gaussian, and the means and log scales of the others follow them.

    Following in scale is what lets importance sampling work on a large hierarchy.
    """

    loc: np.ndarray
    solved: np.ndarray  # a mask
    shifts: np.ndarray  # (solved, all), per unit of white noise
    log_scales: np.ndarray  # (solved, others)
    others: Gaussian  # given that the solved ones are at their means

    def colour(self, white: np.ndarray) -> np.ndarray:
        leading = white[:, self.solved]
        z = self.loc + leading @ self.shifts
        spread = self.others.stretch(white[:, ~self.solved])
        spread *= np.exp(leading @ self.log_scales)
        z[:, ~self.solved] += spread
        return z

    def whiten(self, z: np.ndarray) -> np.ndarray:
        white = z - self.loc
        leading = np.linalg.solve(self.shifts[:, self.solved].T, white[:, self.solved].T).T
        spread = (white - leading @ self.shifts)[:, ~self.solved]
        spread /= np.exp(leading @ self.log_scales)
        white[:, self.solved], white[:, ~self.solved] = leading, self.others.inverse.stretch(spread)
        return white

    def log_jacobian(self, white: np.ndarray) -> np.ndarray:
        fixed = self.others.log_det + np.linalg.slogdet(self.shifts[:, self.solved])[1]
        return fixed + white[:, self.solved] @ self.log_scales.sum(axis=1)


def solvable(target: Target, spans: list[slice], wanted: np.ndarray) -> np.ndarray:
    """All coordinates; or in a large model the smallest sites, and a few entries of wanted ones."""
    if target.dim <= effort.DENSE_LIMIT:
        return np.arange(target.dim)
    sites = [np.arange(span.start, span.stop) for span in spans]
    sites.sort(key=lambda site: (not np.isin(site, wanted).any(), len(site)))
    most, spare, solved = effort.RESPONSES.most, effort.RESPONSES(target), np.zeros(0, int)
    for site in sites:
        if len(solved) + len(site) <= (most if np.isin(site, wanted).any() else spare):
            solved = np.union1d(solved, site)
    left = np.setdiff1d(wanted, solved)
    count = np.clip(spare - len(solved), 0, len(left))
    return np.union1d(solved, left[np.linspace(0, len(left) - 1, count).astype(int)])


def respond(
    target: Target, rng: np.random.Generator, frame: Gaussian, solved: np.ndarray
) -> Response | None:
    """None if the mean-field fit near `frame` has no proper optimum."""
    dim, density = target.dim, target.with_gradients
    noise = matched_noise(rng, effort.RESPONSE_DRAWS(target, dim), dim)
    optimum = fit_gaussian(
        density,
        frame.mean_field(),
        noise,
        frame=frame,
        tolerance=1e-4,
        max_rounds=effort.RESPONSE_ROUNDS(target),
        evaluations=effort.EVALUATIONS(target),
    ).gaussian
    product = _hessian_product(density, optimum, frame, noise)
    if isinstance(frame, Dense):
        hessian = np.vstack([product(pair) for pair in np.split(np.eye(2 * dim), dim)])
        if np.linalg.eigvalsh(hessian + hessian.T)[0] <= 0:
            return None
        covariance = np.linalg.inv((hessian + hessian.T) / 2)[:dim, :dim]
        gaussian = Dense(optimum.loc, frame.root @ np.linalg.cholesky(covariance))
        return Response(gaussian, gaussian)
    if (columns := _columns(product, frame, solved)) is None:
        return None
    block = (columns[:, solved] + columns[:, solved].T) / 2
    if np.any(np.linalg.eigvalsh(block) <= 0):
        return None
    shifts, log_scales = np.split(np.linalg.solve(np.linalg.cholesky(block), columns), 2, axis=1)
    held = np.isin(np.arange(dim), solved)
    others = _given(target, rng, Diagonal(optimum.loc, frame.bulk_sd), held)
    loc = optimum.loc.copy()
    loc[~held] = others.loc
    return Response(FollowingScales(loc, held, shifts, log_scales[:, ~held], others), frame.at(loc))


def _hessian_product(
    density: Slopes, optimum: Gaussian, frame: Gaussian, noise: np.ndarray
) -> Product:
    """Of minus the ELBO, in the mean (whitened by `frame`) and the log scales, with each row."""

    def gradients(changes: np.ndarray) -> np.ndarray:
        gaussians = [moved(optimum, frame, change) for change in changes]
        slopes = density(np.concatenate([gaussian.colour(noise) for gaussian in gaussians]))[1]
        pairs = zip(gaussians, np.split(slopes, len(changes)), strict=True)
        return np.array([elbo_gradient(gaussian, frame, noise, each) for gaussian, each in pairs])

    return in_any_length(finite_differences(gradients, 2 * optimum.dim, _STEP), np.inf)


def _columns(product: Product, frame: Gaussian, coordinates: np.ndarray) -> np.ndarray | None:
    """For a tilt along each coordinate, how all means and then all log scales move.

    The means' part is a row of the covariance. Each takes one solve by conjugate gradients.
    """
    dim = frame.dim
    hessian = LinearOperator((2 * dim, 2 * dim), lambda v: product(v[None])[0], dtype=float)
    responses = np.empty((len(coordinates), 2 * dim))
    for response, coordinate in zip(responses, coordinates, strict=True):
        tilt = np.append(frame.pull(1.0 * (np.arange(dim) == coordinate)), np.zeros(dim))
        response[:], failed = cg(hessian, tilt, rtol=2e-3, maxiter=_MAX_ITERATIONS)
        response[:dim] = frame.stretch(response[:dim])
        if failed or not response[coordinate] > 0:
            return None
    return responses


def _given(target: Target, rng: np.random.Generator, start: Gaussian, held: np.ndarray) -> Gaussian:
    """The Gaussian fit of the other coordinates, with those `held` fixed at their start."""

    def density(others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = np.tile(start.loc, (len(others), 1))
        z[:, ~held] = others
        log_p, gradients = target.with_gradients(z)
        return log_p, gradients[:, ~held]

    others = start.marginal(np.flatnonzero(~held)).low_rank()
    noise = matched_noise(rng, effort.CONDITIONAL_DRAWS(target), others.dim)
    return fit_stage(target, rng, others, noise, slopes=density, tolerance=1e-3).gaussian
