"""A reference without MCMC: linear response in each mode, checked by importance sampling."""

from dataclasses import dataclass, replace

import numpy as np

from ..numerics.chains import NUM_CHAINS
from ..numerics.gaussian import Gaussian, matched_noise
from ..numerics.progress import progress
from .confirmation import AGREEMENT, Confirmation, Reweighting, confirm
from .masses import Masses
from .modes import Modes, find_modes
from .partition import Partition, Shape
from .pooled import Budget, Posterior, pool, search_problems, wall_problems
from .response import Response, respond, solvable
from .sampler import Sampler
from .symmetry import Pivot, Symmetry
from .target import Target

_MAX_ELEMENTS = 2**24  # draws times dimensions


@dataclass(frozen=True)
class _LocalMode:
    response: Response
    pivot: Pivot | None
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
    solved, symmetry = solvable(target, wanted), modes.partition.symmetry
    size = int(np.clip(_MAX_ELEMENTS // target.dim, 64, 20_000))
    found = _responses(target, rng, modes, solved, progress_bar)
    if not modes.runaway_sites:
        partition, count = (
            _partition(found, symmetry),
            min(target.affordable(3e9, 400, 20_000), size),
        )
        found = [
            _judged(mode, confirm(target, rng, mode.response, partition, index, count), solved)
            for index, mode in enumerate(found)
        ]
    masses = Masses(*np.array([(mode.log_mass, mode.log_mass_se) for mode in found]).T)
    partition = _partition(found, symmetry)
    sampler = Sampler(target, rng, replace(modes, partition=partition, starts=(None,) * len(found)))
    for index, (mode, share) in enumerate(zip(found, masses.shares, strict=True)):
        count = -(-int(share * size + 64) // (2 * NUM_CHAINS)) * 2 * NUM_CHAINS
        # Mirror images stay together, or what is found on half the draws would show in the rest.
        pairs = np.stack(np.split(matched_noise(rng, count, target.dim, exact=solved), 2), axis=1)
        white = rng.permutation(pairs).reshape(count, target.dim)
        z = mode.response.colour(white)
        z = z[partition.assign(z).labels == index] if len(found) > 1 else z
        sampler.record(index, 0, z, np.full(len(z), np.nan), 0)
    notable = [mode for mode, share in zip(found, masses.shares, strict=True) if share > 0.01]
    whole = len(solved) == target.dim or all(mode.all_confirmed for mode in notable)
    problems = search_problems(modes) or tuple({m.doubt: None for m in notable if m.doubt})
    posterior = pool(sampler, masses, Budget(draws=size), measure_ess=False)
    problems = problems if posterior.improper else (*wall_problems(posterior), *problems)
    return replace(
        posterior,
        method="local",
        exhausted=True,
        problems=problems,
        reweightings=() if problems else tuple(m.reweighting for m in notable if m.reweighting),
        solved=None if whole else solved,
    )


def _responses(
    target: Target, rng: np.random.Generator, modes: Modes, solved: np.ndarray, progress_bar: bool
) -> list[_LocalMode]:
    """Heaviest first, without candidates that turn out to lead to an earlier one's optimum."""
    shapes, found = sorted(modes.partition.shapes, key=lambda s: -s.log_mass), list[_LocalMode]()
    with progress(progress_bar, "Linear response", "modes", len(shapes)) as bar:
        for shape in shapes:
            response = None if modes.runaway_sites else respond(target, rng, shape.gaussian, solved)
            doubt = None if response else "linear response found no proper optimum"
            response = response or Response(shape.gaussian)
            if not any(_coincide(response.gaussian, other.response.gaussian) for other in found):
                found.append(_LocalMode(response, shape.pivot, shape.log_mass, doubt=doubt))
            bar.update()
    return found


def _coincide(a: Gaussian, b: Gaussian) -> bool:
    return bool(b.distance2(a.loc) < 1 and np.abs(np.log(a.sd / b.sd)).max() < 0.3)


def _partition(found: list[_LocalMode], symmetry: Symmetry | None) -> Partition:
    return Partition(
        tuple(Shape(m.response.gaussian, m.log_mass, m.pivot) for m in found), symmetry
    )


def _judged(mode: _LocalMode, found: Confirmation, solved: np.ndarray) -> _LocalMode:
    if found.gaps is None:
        return replace(mode, doubt=mode.doubt or f"importance sampling failed (k̂ {found.khat:.2f})")
    gap = max(found.joint_gap, (found.gaps[solved] if len(solved) else found.gaps).max())
    doubt = f"importance sampling may move a mean or sd by {gap:.0%}" if gap > AGREEMENT else None
    return _LocalMode(
        mode.response,
        mode.pivot,
        found.log_mass,
        found.log_mass_se,
        mode.doubt or doubt,
        found.gaps.max() <= AGREEMENT,
        found.reweighting,
    )
