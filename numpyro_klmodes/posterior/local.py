"""A reference without MCMC: linear response in each mode, checked by importance sampling."""

from dataclasses import dataclass, replace

import numpy as np

from ..numerics.chains import NUM_CHAINS
from ..numerics.gaussian import matched_noise
from ..numerics.progress import progress
from .confirmation import AGREEMENT, Confirmation, Reweighting, confirm
from .masses import Masses
from .modes import find_modes
from .partition import Partition, Shape
from .pooled import Budget, Posterior, pool, search_problems
from .response import Response, respond, solvable
from .sampler import Sampler
from .target import Target

_MAX_ELEMENTS = 2**24  # draws times dimensions


@dataclass(frozen=True)
class _LocalMode:
    response: Response
    log_mass: float
    log_mass_se: float = np.inf
    doubt: str | None = None
    all_confirmed: bool = False  # and not only the solved coordinates
    reweighting: Reweighting | None = None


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
                count = min(target.affordable(3e9, 400, 20_000), size)
                checked = confirm(target, rng, mode.response, modes.partition, index, count)
                mode = _judged(mode, checked, solved)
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
    problems = search_problems(modes) or tuple({m.doubt: None for m in notable if m.doubt})
    return replace(
        pool(sampler, masses, Budget(draws=size), measure_ess=False),
        method="local",
        exhausted=True,
        problems=problems,
        reweightings=() if problems else tuple(m.reweighting for m in notable if m.reweighting),
        solved=None if whole else solved,
    )


def _judged(mode: _LocalMode, found: Confirmation, solved: np.ndarray) -> _LocalMode:
    if found.gaps is None:
        return replace(mode, doubt=mode.doubt or f"importance sampling failed (k̂ {found.khat:.2f})")
    gap = max(found.joint_gap, (found.gaps[solved] if len(solved) else found.gaps).max())
    doubt = f"importance sampling may move a mean or sd by {gap:.0%}" if gap > AGREEMENT else None
    return _LocalMode(
        mode.response,
        found.log_mass,
        found.log_mass_se,
        mode.doubt or doubt,
        found.gaps.max() <= AGREEMENT,
        found.reweighting,
    )
