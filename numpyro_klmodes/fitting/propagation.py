"""Expectation propagation (Minka, 2001), with one Gaussian site for each group of observations.

The prior is a site too. Tilted moments come from importance sampling on one set of matched draws
from the current approximation, so a sweep costs one batch of model evaluations.
"""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from scipy import special

from ..numerics.gaussian import Gaussian, matched_noise
from ..posterior.search import Search
from .draws import write_gaussian
from .polish import converge
from .solutions import Fitter, Solution, start_at

MAX_DIM = 50
_MAX_SWEEPS = 150
_DAMPING = 0.5
_TOLERANCE = 1e-3  # of any natural parameter, in the approximation's own sds
_MIN_EFFECTIVE_SHARE = 0.05


def fit_by_propagation(fitter: Fitter, init: Mapping | None) -> Solution:
    target, model, layout = fitter.target, fitter.target.model, fitter.sampler.layout
    observations = jax.eval_shape(model.pointwise_log_likelihood, model.example).size
    if observations < 2 or model.summation:
        found = "it sums out discrete sites" if model.summation else f"it has {observations}"
        raise ValueError(
            f"divergence='ep' needs a likelihood that splits into a term for each observation, "
            f"but {found}. Use divergence='forward', which has the same aim."
        )
    if model.dim > MAX_DIM:
        raise ValueError(f"divergence='ep' takes up to {MAX_DIM} dimensions, not {model.dim}.")
    if layout is None or not fitter.sampler.shares_coordinates(fitter.rng):
        raise ValueError(
            "divergence='ep' needs a Gaussian autoguide, such as AutoMultivariateNormal, and "
            "bounds that do not depend on other latents."
        )
    count = min(observations, max(8, 2 * model.dim))
    groups = fitter.rng.permutation(observations) % count

    def site_terms(z: jax.Array) -> jax.Array:
        terms = jax.ops.segment_sum(model.pointwise_log_likelihood(z), groups, count)
        return jax.numpy.append(terms, model.log_density(z) - terms.sum())

    program = target.rows(site_terms, model.example)
    search = Search(target, fitter.rng, fold=False)
    search.next_round()
    start = search.best.gaussian
    if init is not None:
        start = Gaussian(start_at(target, start.loc, init), start.root / 10)
    start = converge(target, fitter.rng, start).gaussian
    noise = matched_noise(fitter.rng, target.affordable(3e8, 4096, 16_384), model.dim)
    gaussian, converged = propagate(program, start, noise, count + 1)
    return fitter.solution_at(write_gaussian(layout, gaussian, forward=True), converged)


def propagate(
    site_terms: Callable[[np.ndarray], np.ndarray], start: Gaussian, noise: np.ndarray, count: int
) -> tuple[Gaussian, bool]:
    """Parallel, damped sweeps. Sites are kept in the coordinates that `start` whitens."""
    dim = start.dim
    precisions, shifts = np.tile(np.eye(dim) / count, (count, 1, 1)), np.zeros((count, dim))
    damping, previous = _DAMPING, np.inf
    for _ in range(_MAX_SWEEPS):
        covariance = np.linalg.inv(precisions.sum(axis=0))
        current = Gaussian(covariance @ shifts.sum(axis=0), np.linalg.cholesky(covariance))
        result = Gaussian(start.colour(current.loc), start.root @ current.root)
        white = current.colour(noise)
        quadratic = np.array(
            [np.sum(white @ precision * white, axis=1) for precision in precisions]
        )
        log_weights = site_terms(start.colour(white)).T - shifts @ white.T + quadratic / 2
        weights = special.softmax(np.nan_to_num(log_weights, nan=-1e300), axis=1)
        means = weights @ noise
        scatter = [(noise - m).T * w @ (noise - m) for w, m in zip(weights, means, strict=True)]
        tilted = np.linalg.inv(np.array(scatter) + 1e-9 * np.eye(dim))
        # How each tilted distribution differs from the approximation, in its own sds.
        gap, pull = tilted - np.eye(dim), np.einsum("sij,sj->si", tilted, means)
        residual = max(np.abs(gap).max(), np.abs(pull).max()) * np.sqrt(count)
        if residual < _TOLERANCE:
            effective = 1 / np.sum(weights**2, axis=1).max()
            return result, bool(effective > _MIN_EFFECTIVE_SHARE * len(noise))
        damping, previous = damping * (0.8 if residual > previous else 1), residual
        # No sweep may halve or double the precision, which keeps it positive.
        step = min(damping, 0.5 / np.abs(np.linalg.eigvalsh(gap.sum(axis=0))).max())
        change = current.inverse_root.T @ gap @ current.inverse_root
        precisions += step * change
        shifts += step * (pull @ current.inverse_root + change @ current.loc)
    return result, False
