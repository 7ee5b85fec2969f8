"""The independent check of linear response: does reweighting leave its means and sds alone?"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from ..numerics.chains import BLOCK_ROWS
from ..numerics.curvature import unexplained_axes
from ..numerics.importance import khat_limit, smoothed_weights
from .partition import Partition
from .response import Response
from .target import Target

AGREEMENT = 0.12  # in posterior sds for means, and in logarithms for sds
_DIRECTIONS = 4


@dataclass(frozen=True)
class Reweighting:
    """Draws with two sets of weights: under the local estimate, and under the posterior."""

    values: dict[str, np.ndarray]
    expected: np.ndarray
    weights: np.ndarray

    def gaps(self, quantity: np.ndarray) -> np.ndarray:
        """For each entry of a (draw, ...) array, a bound on how far its mean or log sd moves."""
        columns = quantity.reshape(len(quantity), -1)
        starts = range(0, columns.shape[1], BLOCK_ROWS)
        with np.errstate(all="ignore"):
            return np.concatenate(
                [[], *(self._gaps(columns[:, i : i + BLOCK_ROWS]) for i in starts)]
            )

    def _gaps(self, columns: np.ndarray) -> np.ndarray:
        centred = columns - self.expected @ columns
        sd = np.sqrt(self.expected @ centred**2)
        standard, change = centred / sd, self.weights - self.expected
        bounds = [
            np.abs(change @ terms) + 2 * np.sqrt(change**2 @ terms**2)
            for terms in (standard, (standard**2 - 1) / 2)
        ]
        constant = sd <= 1e-12 * np.abs(columns[0])
        return np.where(constant, 0, np.nan_to_num(np.maximum(*bounds), nan=np.inf))


@dataclass(frozen=True)
class Confirmation:
    khat: float
    log_mass: float = np.nan
    log_mass_se: float = np.inf
    joint_gap: float = np.inf  # along the directions in which the weights change most
    gaps: np.ndarray | None = None  # for each coordinate
    reweighting: Reweighting | None = None


def confirm(
    target: Target,
    rng: np.random.Generator,
    response: Response,
    partition: Partition,
    mode: int,
    count: int,
) -> Confirmation:
    dim = target.dim
    widening = 1 + 0.3 / np.sqrt(dim)  # to reach tails that the Gaussian lacks
    white = rng.standard_normal((count, dim))
    radius2 = np.einsum("ij,ij->i", white, white)
    white *= widening
    z = response.colour(white)
    log_q = -(radius2 + dim * np.log(2 * np.pi * widening**2)) / 2 - response.log_det(white)
    assignment = partition.assign(z)
    inside = (assignment.labels == mode) & ~assignment.relabelled
    log_weights = np.where(inside, target.log_density(z) - log_q, -np.inf)
    weights, khat = smoothed_weights(log_weights)
    if not khat < khat_limit(count):
        return Confirmation(khat)
    expected = special.softmax((1 - widening**2) * radius2 / 2)
    reweighting = Reweighting(target.constrain(z), expected, weights)
    gaps = np.maximum(reweighting.gaps(white), reweighting.gaps(z))
    # A fault along a sum of many coordinates hardly shows in any one of them.
    fresh = response.colour(rng.standard_normal((target.affordable(3e7, 32, 256), dim)))
    some = fresh[partition.assign(fresh).labels == mode]
    axes = unexplained_axes(target.with_gradients, response.gaussian, some, _DIRECTIONS)
    return Confirmation(
        khat,
        special.logsumexp(log_weights) - np.log(count),
        np.sqrt(max(weights @ weights - 1 / count, 1e-12)),
        reweighting.gaps((z - response.gaussian.loc) @ axes.T).max(initial=0),
        np.maximum(gaps, _constrained_gaps(target, reweighting)),
        reweighting,
    )


def _constrained_gaps(target: Target, reweighting: Reweighting) -> np.ndarray:
    gaps = np.zeros(target.dim)
    for name, site in target.model.latents.items():
        own = reweighting.gaps(reweighting.values[name])
        gaps[site.span] = own if site.is_elementwise else own.max(initial=0)
    return gaps
