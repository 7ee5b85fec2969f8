"""One mode as linear response sees it: a map from standard normal rows to draws."""

from dataclasses import dataclass

import numpy as np

from ..numerics.curvature import fit_low_rank
from ..numerics.gaussian import DENSE_LIMIT, Gaussian, matched_noise
from ..numerics.gaussian_fit import fit_gaussian
from ..numerics.linear_response import full_response, response_columns
from .target import Target

MAX_RESPONSES = 64  # coordinates solved for, above the dense limit
_GRADIENTS_PER_RESPONSE = 100


@dataclass(frozen=True)
class Response:
    """A Gaussian, which is all that linear response gives up to the dense limit."""

    gaussian: Gaussian

    def colour(self, white: np.ndarray) -> np.ndarray:
        return self.gaussian.colour(white)

    def log_det(self, white: np.ndarray) -> np.ndarray | float:
        return self.gaussian.log_det


@dataclass(frozen=True)
class _PartialResponse(Response):
    """Solved coordinates are Gaussian, and the means and log scales of the others follow them.

    Following in scale is what lets importance sampling work on a large hierarchy.
    """

    solved: np.ndarray  # a mask
    shifts: np.ndarray  # (solved, all), per unit of white noise
    log_scales: np.ndarray  # (solved, others)
    others: Gaussian  # given that the solved ones are at their means

    def colour(self, white: np.ndarray) -> np.ndarray:
        leading = white[:, self.solved]
        z = self.gaussian.loc + leading @ self.shifts
        spread = self.others.stretch(white[:, ~self.solved])
        spread *= np.exp(leading @ self.log_scales)
        z[:, ~self.solved] += spread
        return z

    def log_det(self, white: np.ndarray) -> np.ndarray:
        fixed = self.others.log_det + np.linalg.slogdet(self.shifts[:, self.solved])[1]
        return fixed + white[:, self.solved] @ self.log_scales.sum(axis=1)


def solvable(target: Target, wanted: np.ndarray) -> np.ndarray:
    """All coordinates; or in a large model the smallest sites, and a few entries of wanted ones."""
    if target.dim <= DENSE_LIMIT:
        return np.arange(target.dim)
    sites = [np.arange(site.span.start, site.span.stop) for site in target.model.latents.values()]
    sites.sort(key=lambda site: (not np.isin(site, wanted).any(), len(site)))
    spare = target.affordable(1e9 / _GRADIENTS_PER_RESPONSE, 8, MAX_RESPONSES)
    solved = np.zeros(0, int)
    for site in sites:
        if len(solved) + len(site) <= (MAX_RESPONSES if np.isin(site, wanted).any() else spare):
            solved = np.union1d(solved, site)
    left = np.setdiff1d(wanted, solved)
    count = np.clip(spare - len(solved), 0, len(left))
    return np.union1d(solved, left[np.linspace(0, len(left) - 1, count).astype(int)])


def respond(
    target: Target, rng: np.random.Generator, frame: Gaussian, solved: np.ndarray
) -> Response | None:
    """None if the mean-field fit near `frame` has no proper optimum."""
    dim, density = target.dim, target.with_gradients
    noise = matched_noise(rng, target.affordable(1e9 / dim, target.affordable(1e8, 4, 8), 256), dim)
    optimum = fit_gaussian(
        density,
        Gaussian(frame.loc, frame.conditional_sd),
        noise,
        frame=frame,
        tolerance=1e-4,
        max_rounds=target.affordable(2e8, 2, 20),
        evaluations_per_round=target.affordable(5e8, 4, 25),
    ).gaussian
    if frame.is_dense:
        gaussian = full_response(density, optimum, frame, noise)
        return Response(gaussian) if gaussian else None
    columns = response_columns(density, optimum, frame, noise, solved)
    if columns is None:
        return None
    block = (columns[:, solved] + columns[:, solved].T) / 2
    if np.any(np.linalg.eigvalsh(block) <= 0):
        return None
    shifts, log_scales = np.split(np.linalg.solve(np.linalg.cholesky(block), columns), 2, axis=1)
    held = np.isin(np.arange(dim), solved)
    others = _given(target, rng, Gaussian(optimum.loc, frame.bulk_sd), held)
    loc = optimum.loc.copy()
    loc[~held] = others.loc
    return _PartialResponse(Gaussian(loc, frame.root), held, shifts, log_scales[:, ~held], others)


def _given(target: Target, rng: np.random.Generator, start: Gaussian, held: np.ndarray) -> Gaussian:
    """The Gaussian fit of the other coordinates, with those `held` fixed at their start."""

    def density(others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = np.tile(start.loc, (len(others), 1))
        z[:, ~held] = others
        log_p, gradients = target.with_gradients(z)
        return log_p, gradients[:, ~held]

    others = Gaussian(start.loc[~held], start.root[~held])
    return fit_low_rank(
        density,
        others,
        matched_noise(rng, target.affordable(1e7, 8, 256), others.dim),
        rng,
        products=target.hessian_products,
        tolerance=1e-3,
        evaluations=25,
    ).gaussian
