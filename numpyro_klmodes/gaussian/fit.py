"""The one Gaussian optimiser: it maximises the ELBO on fixed draws, whatever the scaling.

Each round measures the target's curvature under the current Gaussian by Stein's identity, jumps
to the scales that are best for that curvature, and runs L-BFGS in the coordinates it whitens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..effort import DENSE_LIMIT, FIT_ROUNDS, Costed
from .climb import climb
from .low_rank import nearest_low_rank
from .storage import Dense, Diagonal, Gaussian

Slopes = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # rows -> log p, gradients

_MAX_GROWTH = 100.0  # of a scale in one jump
_TANGLED = 1e7  # marginal over conditional sd
_STUCK = 0.5  # a slope, per sd, at which no progress is not convergence
_FAR = 10.0  # sds
_RUNAWAY_SCALE = 1e18  # an sd that no proper model has
_RUNAWAY_RIDGE = 1e10  # marginal over conditional sd; rounding stops a flat ridge soon after


class Target(Costed, Protocol):
    """What a fit needs of a density."""

    def log_density(self, z: np.ndarray) -> np.ndarray: ...

    def with_gradients(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class GaussianFit:
    gaussian: Gaussian
    elbo: float
    converged: bool
    frame: Gaussian  # whitens the curvature, which a diagonal fit itself does not

    @property
    def ran_away(self) -> bool:
        """The ELBO rose without limit, as it does only for an improper target."""
        return bool(self.runaway_axes.any())

    @property
    def failed(self) -> bool:
        return self.elbo == -np.inf or self.ran_away

    @property
    def runaway_axes(self) -> np.ndarray:
        gaussian = self.gaussian
        wide = ~(gaussian.sd < _RUNAWAY_SCALE)
        if wide.any() or not isinstance(gaussian, Dense):
            return wide
        with np.errstate(all="ignore"):
            return gaussian.sd / gaussian.conditional_sd > _RUNAWAY_RIDGE


def same_optimum(
    a: Gaussian, b: Gaussian, metric: Gaussian | None = None, slack: float = 0.15, reach: float = 1
) -> bool:
    """Whether two fits have one centre, to `reach` squared sds of `metric` or `b`, and one size.

    `slack` bounds the gaps between their log sds: their mean, and the largest in proportion. The
    limits grow with the dimension, as a fit's noise does.
    """
    if not (metric or b).apart2(a.loc, b.loc) < min(reach + a.dim / 50, 9 * reach):
        return False
    gaps, as_large = np.abs(np.log(a.sd / b.sd)), abs(a.log_det - b.log_det) < 1 + a.dim / 20
    return bool(as_large and gaps.mean() < slack and gaps.max() < slack * (2 + np.log(a.dim)))


def fit_gaussian(
    density: Slopes,
    start: Gaussian,
    noise: np.ndarray,
    *,
    rank: int | None = None,
    frame: Gaussian | None = None,
    rigid: bool = False,
    tolerance: float = 1e-5,
    max_rounds: int = FIT_ROUNDS,
    evaluations: int = 25,
    stop: Callable[[Gaussian], bool] | None = None,
) -> GaussianFit:
    """Climb to the nearest optimum in the family of `start`: diagonal, dense, or dense of `rank`.

    With too few draws to measure correlations, only the length of each axis changes, and the
    mean moves in `frame`. If `rigid`, only the mean moves. `evaluations` are those of one round.
    """

    def evaluate(gaussian: Gaussian) -> tuple[float, np.ndarray]:
        log_p, gradients = density(gaussian.colour(noise))
        elbo = log_p.mean() + gaussian.entropy
        finite = np.isfinite(elbo) and np.abs(gradients).max() < 1e100
        return (elbo if finite else -np.inf), gradients

    with np.errstate(all="ignore"):
        current = newton = start
        elbo, gradients = evaluate(current)
        tilted = isinstance(start, Dense) and np.count_nonzero(start.root) > start.dim
        if tilted and len(noise) >= 2 * start.dim:
            # SVI's noise can leave a triangular factor nearly singular.
            diagonal = Diagonal(start.loc, start.sd).dense()
            untangled = evaluate(diagonal)
            if untangled[0] > elbo or not np.max(start.sd / start.conditional_sd) < _TANGLED:
                current, (elbo, gradients) = diagonal, untangled
        for _ in range(12):
            if elbo == -np.inf:
                current = current.scaled(1 / 4)
                elbo, gradients = evaluate(current)
        for round_ in range(max_rounds):
            result = GaussianFit(current, elbo, False, newton)
            if result.failed or (stop and stop(current)):
                return result
            newton, growing, proposals = _jumps(current, gradients, noise, rank, frame)
            if rigid:
                newton, proposals = frame or current, []
            slope = newton.pull(gradients.mean(axis=0))
            if not rigid and slope @ slope / 2 + _distance2(current, proposals[0]) < tolerance / 10:
                return GaussianFit(current, elbo, True, newton)  # with no further evaluation
            for proposal in proposals:
                proposed = evaluate(proposal)
                if proposed[0] > elbo:
                    current, (elbo, gradients) = proposal, proposed
                    break
            if growing and round_ < 3 and elbo > result.elbo + 1:
                continue  # a needle-thin Gaussian would follow the density into any funnel
            current, elbo, gradients = _slide(
                evaluate,
                (current, elbo, gradients),
                newton,
                noise,
                free_scale=rank is None and not rigid,
                flat=np.sqrt(tolerance / max(9, start.dim / 50)),  # many small slopes add up
                max_evaluations=evaluations,
            )
            if elbo - result.elbo < tolerance:
                slope = elbo_gradient(current, newton, noise, gradients)[: current.dim]
                return GaussianFit(current, elbo, bool(np.abs(slope).max() < _STUCK), newton)
    return GaussianFit(current, elbo, False, newton)


def _distance2(a: Gaussian, b: Gaussian) -> float:
    """About the KL between two Gaussians with one mean, if it is small."""
    if not isinstance(a, Dense):
        return float(np.sum(a.log_stretches(b) ** 2))
    relative = a.inverse.root @ b.dense().root
    return float(np.sum((relative @ relative.T - np.eye(a.dim)) ** 2) / 4)


def _jumps(
    current: Gaussian,
    gradients: np.ndarray,
    noise: np.ndarray,
    rank: int | None,
    frame: Gaussian | None,
) -> tuple[Gaussian, bool, list[Gaussian]]:
    """A frame that whitens the curvature, whether scales must grow a lot, and rescalings to try."""
    pulled = -current.pull(gradients)
    diagonal = np.abs(np.mean(pulled * noise, axis=0))
    growth = diagonal.clip(_MAX_GROWTH**-2) ** -0.5
    newton = frame.at(current.loc) if frame else current.scaled(growth)
    sees_correlations = len(noise) >= 2 * current.dim and current.dim <= DENSE_LIMIT
    if sees_correlations:
        # Equilibrated, since an eigensolver loses whatever is tiny next to the largest entry.
        curvature = pulled.T @ noise / len(noise) * np.outer(growth, growth)
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        limit = _MAX_GROWTH if isinstance(current, Dense) else _MAX_GROWTH**3
        stretch = np.abs(values).clip(limit**-2) ** -0.5

    def reshaped(power: float) -> Gaussian:
        root = current.dense().root * growth**power @ (vectors * stretch**power) @ vectors.T
        return Dense(current.loc, root)

    def rescaled(power: float) -> Gaussian:
        if not (isinstance(current, Dense) and sees_correlations):
            return current.scaled(growth**power)
        return reshaped(power) if rank is None else nearest_low_rank(reshaped(power), rank)

    newton = reshaped(1) if sees_correlations else newton
    return newton, growth.max() > _MAX_GROWTH / 2, [rescaled(power) for power in (1, 0.5, 0.15)]


def _slide(
    evaluate: Callable[[Gaussian], tuple[float, np.ndarray]],
    state: tuple[Gaussian, float, np.ndarray],
    newton: Gaussian,
    noise: np.ndarray,
    *,
    free_scale: bool,
    flat: float,
    max_evaluations: int,
) -> tuple[Gaussian, float, np.ndarray]:
    """L-BFGS over the mean, in the `newton` frame, and the log scale of each axis."""
    start, best = state[0], state

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        gaussian, elbo, gradients = state
        if point.any():
            gaussian = moved(start, newton, point)
            elbo, gradients = evaluate(gaussian)
        if elbo > best[1]:
            best = gaussian, elbo, gradients
        return elbo, elbo_gradient(gaussian, newton, noise, gradients) * free

    free = np.repeat([True, free_scale], start.dim)
    origin = np.zeros(2 * start.dim)
    slope = objective(origin)[1]
    leap = slope * np.repeat([1, 0], start.dim)
    if leap @ leap > _FAR**2 + 4 * start.dim:
        # Next to what the mean has to gain, a line search would let the scales go anywhere.
        free[start.dim :] = False
        # L-BFGS begins with a step of one sd, so Newton's own step is tried first.
        origin = leap if objective(leap)[0] > state[1] + leap @ leap / 4 else origin
    # Near an optimum that first step could leave a shallow basin, so it is cut to Newton's.
    unit = np.clip(np.linalg.norm(slope), flat, 1)

    def in_units(point: np.ndarray) -> tuple[float, np.ndarray]:
        elbo, gradient = objective(unit * point)
        return elbo, unit * gradient

    climb(in_units, origin / unit, max_evaluations=max_evaluations, flat=unit * flat)
    return best


def moved(gaussian: Gaussian, frame: Gaussian, change: np.ndarray) -> Gaussian:
    """`change` holds a shift of the mean in `frame`, and then a log factor for each axis."""
    shift, log_scale = np.split(change, 2)
    return gaussian.scaled(np.exp(log_scale)).at(gaussian.loc + frame.stretch(shift))


def elbo_gradient(
    gaussian: Gaussian, frame: Gaussian, noise: np.ndarray, gradients: np.ndarray
) -> np.ndarray:
    """In the coordinates of `moved`, from the density's gradients at the coloured noise."""
    by_scale = 1 + np.mean(gaussian.pull(gradients) * noise, axis=0)
    return np.concatenate([frame.pull(gradients.mean(axis=0)), by_scale])
