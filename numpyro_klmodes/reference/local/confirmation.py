"""The independent check of linear response: does reweighting leave its means and sds alone?"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from ... import effort
from ...effort import BLOCK_ROWS
from ...gaussian.curvature import unexplained_axes
from ...gaussian.response import Response
from ...model.density import Density
from ...model.job import Job
from ...montecarlo import khat_limit, smoothed_weights
from ..partition import Partition
from ..problems import Problem

HEAVY_WEIGHTS = Problem("heavy_weights", "importance sampling failed (k̂ {khat:.2f})")
MOVED = Problem("moved_by_reweighting", "importance sampling may move a mean or sd by {gap:.0%}")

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
    log_mass: float
    log_mass_se: float = np.inf
    problem: Problem | None = None
    is_whole: bool = False  # every coordinate is confirmed, and not only the solved ones
    reweighting: Reweighting | None = None


def confirm(
    job: Job, response: Response, partition: Partition, mode: int, solved: np.ndarray
) -> Confirmation:
    density, rng, dim, coordinates = job.density, job.rng, job.density.dim, response.coordinates
    count = min(effort.CONFIRMING_DRAWS(density), effort.PLAIN_DRAWS(density))
    widening = 1 + 0.3 / np.sqrt(dim)  # to reach tails that the Gaussian lacks
    white = rng.standard_normal((count, dim))
    radius2 = np.einsum("ij,ij->i", white, white)
    white *= widening
    z = coordinates.colour(white)
    log_q = -(radius2 + dim * np.log(2 * np.pi * widening**2)) / 2 - coordinates.log_jacobian(white)
    inside = partition.assign(z).is_in(mode)
    log_weights = np.where(inside, density.log_density(z) - log_q, -np.inf)
    weights, khat = smoothed_weights(log_weights)
    if not khat < khat_limit(count):
        return Confirmation(partition.shapes[mode].log_mass, problem=HEAVY_WEIGHTS(khat=khat))
    expected = special.softmax((1 - widening**2) * radius2 / 2)
    reweighting = Reweighting(density.constrain(z), expected, weights)
    gaps = np.maximum(reweighting.gaps(white), reweighting.gaps(z))
    # A fault along a sum of many coordinates hardly shows in any one of them.
    fresh = coordinates.colour(rng.standard_normal((min(effort.PROBES(density), 256), dim)))
    some = fresh[partition.assign(fresh).labels == mode]
    axes = unexplained_axes(density.with_gradients, response.gaussian, some, _DIRECTIONS)
    joint = reweighting.gaps((z - response.gaussian.loc) @ axes.T).max(initial=0)
    gaps = np.maximum(gaps, _constrained_gaps(density, reweighting))
    gap = max(joint, (gaps[solved] if len(solved) else gaps).max())
    return Confirmation(
        special.logsumexp(log_weights) - np.log(count),
        np.sqrt(max(weights @ weights - 1 / count, 1e-12)),
        MOVED(gap=gap) if gap > AGREEMENT else None,
        gaps.max() <= AGREEMENT,
        reweighting,
    )


def _constrained_gaps(density: Density, reweighting: Reweighting) -> np.ndarray:
    gaps = np.zeros(density.dim)
    for name, site in density.model.latents.items():
        own = reweighting.gaps(reweighting.values[name])
        gaps[site.span] = own if site.is_elementwise else own.max(initial=0)
    return gaps
