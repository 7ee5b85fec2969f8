"""A reference without MCMC: linear response in each mode, checked by importance sampling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from ..numerics.chains import BLOCK_ROWS, NUM_CHAINS
from ..numerics.gaussian import matched_noise
from ..numerics.importance import smoothed_weights
from ..numerics.progress import progress
from .masses import Masses
from .modes import find_modes
from .partition import Partition, Shape
from .pooled import Budget, Posterior, pool, search_problems
from .response import Response, respond, solvable
from .sampler import Sampler
from .target import Target

_MAX_KHAT = 0.7
_AGREEMENT = 0.12  # in posterior sds for means, and in logarithms for sds
_MAX_ELEMENTS = 2**24  # draws times dimensions


@dataclass(frozen=True)
class _LocalMode:
    response: Response
    log_mass: float
    log_mass_se: float = np.inf
    doubt: str | None = None
    all_confirmed: bool = False  # and not only the solved coordinates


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
    shapes, solved = modes.partition.shapes, solvable(target, wanted)
    size = int(np.clip(_MAX_ELEMENTS // target.dim, 64, 20_000))
    found = []
    with progress(progress_bar, "Linear response", "modes", len(shapes)) as bar:
        for index, shape in enumerate(shapes):
            mode = _LocalMode(Response(shape.gaussian), shape.log_mass)
            if not modes.runaway_sites:
                response = respond(target, rng, shape.gaussian, solved)
                failure = None if response else "linear response found no proper optimum"
                mode = replace(mode, response=response or mode.response, doubt=failure)
                mode = _checked(target, rng, mode, solved, modes.partition, index, size)
            found.append(mode)
            bar.update()
    masses = Masses(*np.array([(mode.log_mass, mode.log_mass_se) for mode in found]).T)
    shapes = tuple(
        Shape(m.response.gaussian, m.log_mass, s.pivot) for m, s in zip(found, shapes, strict=True)
    )
    sampler = Sampler(
        target, rng, replace(modes, partition=Partition(shapes, modes.partition.symmetry))
    )
    for index, (mode, share) in enumerate(zip(found, masses.shares, strict=True)):
        count = -(-int(share * size + 64) // (2 * NUM_CHAINS)) * 2 * NUM_CHAINS
        white = rng.permutation(matched_noise(rng, count, target.dim, exact=solved))
        sampler.record(index, 0, mode.response.colour(white), np.full(count, np.nan), 0)
    notable = [mode for mode, share in zip(found, masses.shares, strict=True) if share > 0.01]
    whole = len(solved) == target.dim or all(mode.all_confirmed for mode in notable)
    return replace(
        pool(sampler, masses, Budget(draws=size), measure_ess=False),
        method="local",
        exhausted=True,
        problems=search_problems(modes) or tuple({m.doubt: None for m in notable if m.doubt}),
        solved=None if whole else solved,
    )


def _checked(
    target: Target,
    rng: np.random.Generator,
    mode: _LocalMode,
    solved: np.ndarray,
    partition: Partition,
    index: int,
    most_draws: int,
) -> _LocalMode:
    """Weigh the mode, and doubt it unless reweighting leaves its means and sds where they are."""
    dim, count = target.dim, min(target.affordable(3e9, 400, 20_000), most_draws)
    widening = 1 + 0.3 / np.sqrt(dim)  # to reach tails that the Gaussian lacks
    white = rng.standard_normal((count, dim))
    radius2 = np.einsum("ij,ij->i", white, white)
    white *= widening
    z = mode.response.colour(white)
    log_q = -(radius2 + dim * np.log(2 * np.pi * widening**2)) / 2 - mode.response.log_det(white)
    assignment = partition.assign(z)
    inside = (assignment.labels == index) & ~assignment.relabelled
    log_weights = np.where(inside, target.log_density(z) - log_q, -np.inf)
    weights, khat = smoothed_weights(log_weights)
    if not khat < _MAX_KHAT:
        return replace(mode, doubt=mode.doubt or f"importance sampling failed (k̂ {khat:.2f})")
    expected = special.softmax((1 - widening**2) * radius2 / 2)
    gaps = np.zeros(dim)
    for coordinates, values in _quantities(target, white, z):
        np.maximum.at(gaps, coordinates, _gaps(values, expected, weights))
    gap = gaps[solved].max() if len(solved) else gaps.max()
    doubt = f"importance sampling may move a mean or sd by {gap:.0%}" if gap > _AGREEMENT else None
    return _LocalMode(
        mode.response,
        special.logsumexp(log_weights) - np.log(count),
        np.sqrt(max(weights @ weights - 1 / count, 1e-12)),
        mode.doubt or doubt,
        gaps.max() <= _AGREEMENT,
    )


def _quantities(
    target: Target, white: np.ndarray, z: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of values to check, each with the coordinate that answers for each column."""
    everything = np.arange(target.dim)
    sets = [(everything, white), (everything, z)]
    for name, value in target.constrain(z).items():
        site, columns = target.model.latents[name], value.reshape(len(z), -1)
        own = everything[site.span]
        if len(own):
            sets.append((np.resize(own, columns.shape[1]), columns))
    for coordinates, values in sets:
        for start in range(0, len(coordinates), BLOCK_ROWS):
            yield coordinates[start : start + BLOCK_ROWS], values[:, start : start + BLOCK_ROWS]


def _gaps(values: np.ndarray, expected: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Upper bounds on how far each mean or log sd differs between two weightings of the draws."""
    centred = values - expected @ values
    sd = np.sqrt(expected @ centred**2)
    varying = sd > 1e-12 * np.abs(values[0])
    standard, change = centred / np.where(varying, sd, np.inf), weights - expected
    bounds = [
        np.abs(change @ terms) + 2 * np.sqrt(change**2 @ terms**2)
        for terms in (standard, (standard**2 - 1) / 2)
    ]
    return np.where(np.isfinite(sd), np.maximum(*bounds) * varying, np.inf)
