"""Expectation propagation (Minka, 2001), with one Gaussian site for each group of observations.

The prior is a site too. Tilted moments come from importance sampling on one set of matched draws
from the current approximation, so a sweep costs one batch of model evaluations.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import numpy as np
from scipy import special

from .. import effort
from ..gaussian import Gaussian, from_root
from ..gaussian.converge import converge
from ..gaussian.noise import matched_noise
from ..reference.search.rounds import Search
from .fitter import Fitter, Solution, start_at

_MAX_DIM = 50  # as importance sampling gives the tilted moments
_MAX_SWEEPS = 150  # after which it counts as cycling
_DAMPING = 0.5  # since all sites move at once
_TOLERANCE = 1e-3  # of any natural parameter, in the approximation's own sds
_MIN_EFFECTIVE_SHARE = 0.05  # of the draws, under which the moments are noise


def fit_by_propagation(fitter: Fitter, init: Mapping | None) -> Solution:
    density, model, rng = fitter.job.density, fitter.flat.model, fitter.job.rng
    observations = jax.eval_shape(model.pointwise_log_likelihood, model.example).size
    if observations < 2 or model.summation:
        found = "it sums out discrete sites" if model.summation else f"it has {observations}"
        raise ValueError(
            f"divergence='ep' needs a likelihood that splits into a term for each observation, "
            f"but {found}. Use divergence='forward', which has the same aim."
        )
    if model.dim > _MAX_DIM:
        raise ValueError(f"divergence='ep' takes up to {_MAX_DIM} dimensions, not {model.dim}.")
    if (layout := fitter.sampler.shared_layout(rng)) is None:
        raise ValueError(
            "divergence='ep' needs a Gaussian autoguide, such as AutoMultivariateNormal, and "
            "bounds that do not depend on other latents."
        )
    count = min(observations, max(8, 2 * model.dim))
    groups = rng.permutation(observations) % count

    def site_terms(z: jax.Array) -> jax.Array:
        terms = jax.ops.segment_sum(model.pointwise_log_likelihood(z), groups, count)
        return jax.numpy.append(terms, model.log_density(z) - terms.sum())

    program = density.rows(site_terms, model.example)
    search = Search(replace(fitter.job, fold_relabellings=False))
    search.next_round()
    start = search.best.gaussian
    if init is not None:
        start = start.at(start_at(density, start.loc, init)).scaled(0.1)
    start = converge(density, rng, start).gaussian
    noise = matched_noise(rng, effort.PROPAGATION_DRAWS(density), model.dim)
    gaussian, converged = propagate(program, start, noise, count + 1)
    return fitter.solution_at(layout.write(gaussian, forward=True), converged)


def propagate(
    site_terms: Callable[[np.ndarray], np.ndarray], start: Gaussian, noise: np.ndarray, count: int
) -> tuple[Gaussian, bool]:
    """Parallel, damped sweeps. Sites are kept in the coordinates that `start` whitens."""
    dim = start.dim
    precisions, shifts = np.tile(np.eye(dim) / count, (count, 1, 1)), np.zeros((count, dim))
    damping, previous = _DAMPING, np.inf
    for _ in range(_MAX_SWEEPS):
        covariance = np.linalg.inv(precisions.sum(axis=0))
        root = np.linalg.cholesky(covariance)
        current = from_root(covariance @ shifts.sum(axis=0), root)
        result = from_root(start.colour(current.loc), start.stretch(root.T).T)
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
        inverse = current.weights(np.eye(dim))
        change = inverse.T @ gap @ inverse
        precisions += step * change
        shifts += step * (pull @ inverse + change @ current.loc)
    return result, False
