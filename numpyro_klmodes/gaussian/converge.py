"""From a start to the nearest optimum of the ELBO, in stages of rising precision."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .. import effort
from ..effort import DENSE_LIMIT
from .curvature import low_rank_curvature, without_cross_terms
from .fit import GaussianFit, Slopes, Target, fit_gaussian
from .low_rank import nearest_low_rank
from .noise import FEW_DRAWS, enough_draws, matched_noise
from .storage import Diagonal, Gaussian, LowRank

_FAR_MOVE, _MAX_MOVES = 25.0, 5  # the squared distance, in sds, that outdates the curvature


def fit_stage(
    target: Target, rng: np.random.Generator, start: Gaussian, noise: np.ndarray, **options: Any
) -> GaussianFit:
    """`fit_gaussian`, in which a low-rank start also finds its axes anew."""
    slopes = options.pop("slopes", target.with_gradients)
    options.setdefault("evaluations", effort.EVALUATIONS(target, len(noise)))
    if not isinstance(start, LowRank):
        return fit_gaussian(slopes, start, noise, **options)
    trial = matched_noise(rng, 16, start.dim)

    def elbo(gaussian: Gaussian) -> float:
        value = slopes(gaussian.colour(trial))[0].mean() + gaussian.entropy
        return value if np.isfinite(value) else -np.inf

    options.setdefault("max_rounds", 4)
    for _ in range(_MAX_MOVES):
        with np.errstate(all="ignore"):
            found = low_rank_curvature(slopes, start, rng, effort.HESSIAN_PRODUCTS(target))
            # Far from a Gaussian, as in a funnel, the curvature overstates an axis's reach.
            shorter = replace(found, factors=np.minimum(found.factors, found.factors**0.5))
            best = max([found, shorter, start], key=elbo)
        fit = fit_gaussian(slopes, best, noise, **options)
        if fit.failed or fit.gaussian.distance2(start.loc) < _FAR_MOVE:
            break
        start = fit.gaussian
    return fit


def explore(
    target: Target,
    rng: np.random.Generator,
    seed: Gaussian,
    noise: tuple[np.ndarray, np.ndarray],
    stop: Callable[[Gaussian], bool],
) -> GaussianFit:
    """A rough, correlated fit, on `few` and then on `enough` draws, unless `stop` comes to hold."""
    (few, enough), is_large = noise, seed.dim > DENSE_LIMIT
    options: dict[str, Any] = {"tolerance": 0.01 + seed.dim / 200, "stop": stop}
    evaluations = effort.FIRST_EVALUATIONS(target)
    if is_large or (seed.dim > 16 and isinstance(seed, Diagonal)):
        rounds = 10 if is_large else min(evaluations, 10)
        fit = fit_gaussian(
            target.with_gradients, seed, few, evaluations=evaluations, max_rounds=rounds, **options
        )
        seed = fit.gaussian
        if fit.ran_away or (is_large and (fit.failed or stop(seed))):
            return fit
    if is_large:
        return fit_stage(target, rng, seed.low_rank(), few, tolerance=0.1, evaluations=evaluations)
    return fit_stage(target, rng, seed.dense(), enough, **options)


def converge(
    target: Target,
    rng: np.random.Generator,
    start: Gaussian,
    rank: int | None = None,
    frame: Gaussian | None = None,
    max_rounds: int = effort.FIT_ROUNDS,
    draws: effort.Allowance = effort.FINE_DRAWS,
) -> GaussianFit:
    """The nearest optimum in the family of `start`, or among the Gaussians of `rank`."""
    dim, least = target.dim, enough_draws(target.dim)
    most = 2**21 // dim if dim <= DENSE_LIMIT else max(2**19 // dim, 64)  # for memory
    rough, fine = max(effort.ROUGH_DRAWS(target), least), max(min(draws(target), most), least)
    if isinstance(start, LowRank):
        return _converge_low_rank(target, rng, start, rank, (rough, fine))
    stages = [(FEW_DRAWS, 0.1, 50)] * (dim > 32 and isinstance(start, Diagonal))
    # A rough stage only gets near: chasing its own noise could take it out of a shallow basin.
    stages += [(rough, 0.1 + 1e-3 * dim, 25)] * (rough < fine / 2)
    stages += [(fine, max(2e-5 * dim, 1e-4), effort.EVALUATIONS(target, fine))]
    slopes: Slopes = target.with_gradients
    for count, tolerance, evaluations in stages:
        fit = fit_gaussian(
            slopes,
            start,
            matched_noise(rng, count, dim),
            rank=rank,
            frame=frame,
            tolerance=tolerance,
            max_rounds=4 if count == FEW_DRAWS else max_rounds,
            evaluations=evaluations,
        )
        if fit.failed:
            break
        start = fit.gaussian
        if count == FEW_DRAWS and dim > DENSE_LIMIT:
            frame = _converge_low_rank(target, rng, start, None, (count,)).gaussian.low_rank()
            # So few draws blur the scales, and with them any tight axis.
            curvature = frame.scaled(1 / frame.right)
            slopes, start = without_cross_terms(slopes, curvature), curvature.mean_field()
    return fit


def _converge_low_rank(
    target: Target, rng: np.random.Generator, start: Gaussian, rank: int | None, counts: tuple
) -> GaussianFit:
    for count in counts:
        noise = matched_noise(rng, count, target.dim)
        fit = fit_stage(target, rng, start.low_rank(), noise, tolerance=2e-5 * start.dim)
        start = fit.gaussian
    if rank is None or fit.failed:
        return fit
    nearest = nearest_low_rank(start, rank)
    return fit_gaussian(
        target.with_gradients, nearest, noise, frame=start, rigid=True, tolerance=1e-3, max_rounds=2
    )


def converge_at_rank(
    target: Target, rng: np.random.Generator, optimum: Gaussian, rank: int
) -> Gaussian:
    """The best Gaussian of a lower rank, near the `optimum` among correlated ones."""
    nearest = nearest_low_rank(optimum, rank)
    if isinstance(nearest, LowRank):  # too large to climb at a given rank
        return nearest
    return converge(target, rng, nearest, rank).gaussian
