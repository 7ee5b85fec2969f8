"""A reference without MCMC: linear response in each mode, checked by importance sampling."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from ..numerics.chains import NUM_CHAINS
from ..numerics.gaussian import DENSE_LIMIT, Gaussian, matched_noise
from ..numerics.gaussian_fit import fit_gaussian
from ..numerics.importance import smoothed_weights
from ..numerics.linear_response import full_response, response_columns
from ..numerics.progress import progress
from .masses import Masses
from .modes import find_modes
from .partition import Partition, Shape
from .pooled import Budget, Posterior, pool, search_problems
from .sampler import Sampler
from .target import Target

MAX_RESPONSES = 64  # coordinates solved for, above the dense limit
_MAX_KHAT = 0.7
_AGREEMENT = 0.12  # in posterior sds for means, and in logarithms for sds
_MAX_ELEMENTS = 2**24  # draws times dimensions


@dataclass(frozen=True)
class _LocalMode:
    gaussian: Gaussian  # has the linear-response variance wherever that is known
    colour: Callable[[np.ndarray], np.ndarray]  # from standard normal rows to draws
    doubt: str | None = None
    log_mass: float = np.nan
    log_mass_se: float = np.inf


def local_posterior(
    target: Target,
    rng: np.random.Generator,
    wanted: np.ndarray,
    *,
    hints: np.ndarray | None,
    fold: bool,
    progress_bar: bool,
) -> Posterior:
    """`wanted` holds the coordinates whose variance is needed."""
    modes = find_modes(target, rng, hints, fold=fold, progress_bar=progress_bar, use_nuts=False)
    shapes, solved = modes.partition.shapes, _solvable(target, wanted)
    found = []
    with progress(progress_bar, "Linear response", "modes", len(shapes)) as bar:
        for index, shape in enumerate(shapes):
            mode = _LocalMode(shape.gaussian, shape.gaussian.colour, "the posterior is improper")
            if not modes.runaway_sites:
                mode = _respond(target, rng, shape.gaussian, solved)
                mode = _checked(target, rng, mode, modes.partition, index)
            found.append(replace(mode, log_mass=np.nan_to_num(mode.log_mass, nan=shape.log_mass)))
            bar.update()
    masses = Masses(*np.array([(mode.log_mass, mode.log_mass_se) for mode in found]).T)
    shapes = tuple(
        Shape(m.gaussian, m.log_mass, s.pivot) for m, s in zip(found, shapes, strict=True)
    )
    sampler = Sampler(
        target, rng, replace(modes, partition=Partition(shapes, modes.partition.symmetry))
    )
    size = int(np.clip(_MAX_ELEMENTS // target.dim, 64, 20_000))
    for index, (mode, share) in enumerate(zip(found, masses.shares, strict=True)):
        count = -(-int(share * size + 64) // (2 * NUM_CHAINS)) * 2 * NUM_CHAINS
        z = mode.colour(rng.permutation(matched_noise(rng, count, target.dim, exact=solved)))
        sampler.record(index, 0, z, np.full(count, np.nan), 0)
    doubts = {
        m.doubt: None
        for m, share in zip(found, masses.shares, strict=True)
        if m.doubt and share > 0.01
    }
    posterior = pool(sampler, masses, Budget(draws=size), measure_ess=False)
    return replace(
        posterior,
        method="local",
        exhausted=True,
        problems=search_problems(modes) or tuple(doubts),
        solved=None if len(solved) == target.dim else solved,
    )


def _solvable(target: Target, wanted: np.ndarray) -> np.ndarray:
    """All coordinates, or in a large model those of the smallest wanted sites."""
    if target.dim <= DENSE_LIMIT:
        return np.arange(target.dim)
    spans = [site.span for site in target.model.latents.values() if site.span.start in wanted]
    spans.sort(key=lambda span: span.stop - span.start)
    sizes = np.cumsum([span.stop - span.start for span in spans])
    kept = [
        np.arange(s.start, s.stop)
        for s, size in zip(spans, sizes, strict=True)
        if size <= MAX_RESPONSES
    ]
    return np.concatenate([np.zeros(0, int), *kept])


def _respond(
    target: Target, rng: np.random.Generator, frame: Gaussian, solved: np.ndarray
) -> _LocalMode:
    dim, density = target.dim, target.with_gradients
    noise = matched_noise(rng, target.affordable(1e9 / dim, target.affordable(1e8, 4, 8), 256), dim)
    start = Gaussian(frame.loc, frame.conditional_sd)
    optimum = fit_gaussian(
        density,
        start,
        noise,
        frame=frame,
        tolerance=1e-4,
        max_rounds=target.affordable(2e8, 2, 20),
        evaluations_per_round=target.affordable(5e8, 4, 25),
    ).gaussian
    failure = "linear response found no proper optimum"
    if frame.is_dense:
        gaussian = full_response(density, optimum, frame, noise)
        return (
            _LocalMode(gaussian, gaussian.colour)
            if gaussian
            else _LocalMode(frame, frame.colour, failure)
        )
    columns = response_columns(density, optimum, noise, solved)
    block = None if columns is None else (columns[solved] + columns[solved].T) / 2
    if columns is None or block is None or np.any(np.linalg.eigvalsh(block) <= 0):
        return _LocalMode(optimum, optimum.colour, failure)
    # The other coordinates follow the solved ones, with their mean-field spread around that.
    loadings = np.linalg.solve(np.linalg.cholesky(block), columns.T)
    rest = optimum.sd.copy()
    rest[solved] = 0
    marginal = Gaussian(optimum.loc, np.hypot(rest, np.linalg.norm(loadings, axis=0)))
    mode = _LocalMode(
        marginal, lambda white: optimum.loc + white[:, solved] @ loadings + white * rest
    )
    return replace(mode, doubt=f"importance sampling cannot check {dim:,} dimensions")


def _checked(
    target: Target, rng: np.random.Generator, mode: _LocalMode, partition: Partition, index: int
) -> _LocalMode:
    """Weigh the mode, and doubt it unless reweighting leaves its means and sds where they are."""
    gaussian = mode.gaussian
    if not gaussian.is_dense:
        return mode
    # A little wider, to reach tails that the Gaussian lacks.
    proposal = Gaussian(gaussian.loc, gaussian.root * (1 + 0.3 / np.sqrt(target.dim)))
    z = proposal.sample(rng, target.affordable(3e9, 400, 20_000))
    assignment = partition.assign(z)
    inside = (assignment.labels == index) & ~assignment.relabelled
    log_weights = np.where(inside, target.log_density(z) - proposal.log_density(z), -np.inf)
    weights, khat = smoothed_weights(log_weights)
    if not khat < _MAX_KHAT:
        return replace(mode, doubt=mode.doubt or f"importance sampling failed (k̂ {khat:.2f})")
    log_mass = special.logsumexp(log_weights) - np.log(len(z))
    error = np.sqrt(max(weights @ weights - 1 / len(z), 1e-12))
    expected = special.softmax(gaussian.log_density(z) - proposal.log_density(z))
    constrained = [value.reshape(len(z), -1) for value in target.constrain(z).values()]
    gap = _largest_gap(np.hstack([gaussian.whiten(z), z, *constrained]), expected, weights)
    doubt = f"importance sampling may move a mean or sd by {gap:.0%}" if gap > _AGREEMENT else None
    return replace(mode, doubt=mode.doubt or doubt, log_mass=log_mass, log_mass_se=error)


def _largest_gap(values: np.ndarray, expected: np.ndarray, weights: np.ndarray) -> float:
    """An upper bound on how far means and log sds differ between two weightings of the draws."""
    centred = values - expected @ values
    sd = np.sqrt(expected @ centred**2)
    varying = sd > 1e-12 * np.abs(values[0])
    standard, change = centred[:, varying] / sd[varying], weights - expected
    terms = np.hstack([standard, (standard**2 - 1) / 2])
    return float(np.max(np.abs(change @ terms) + 2 * np.sqrt(change**2 @ terms**2)))
