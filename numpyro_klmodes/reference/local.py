"""A reference without MCMC: linear response in each mode, confirmed by importance sampling."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from .. import effort
from ..effort import BLOCK_ROWS, NUM_CHAINS, Budget
from ..gaussian.curvature import unexplained_axes
from ..gaussian.fit import same_optimum
from ..gaussian.noise import matched_noise
from ..gaussian.response import Response, respond, solvable
from ..model.density import Density
from ..model.job import Job
from ..model.quantities import Quantities
from ..montecarlo import khat_limit, smoothed_weights
from .partition import NOTABLE_SHARE, Masses, Partition, Shape
from .posterior import Mode, Posterior, ReferenceMethod, Request, pool
from .problems import Problem
from .search import Modes, find_modes
from .tails import FAR_TAIL, NOTABLE_VARIANCE, variance_along, variance_around

NO_OPTIMUM = Problem("no_optimum", "linear response found no proper optimum")
HEAVY_WEIGHTS = Problem("heavy_weights", "importance sampling failed (k̂ {khat:.2f})")
MOVED = Problem("moved_by_reweighting", "importance sampling may move a mean or sd by {gap:.0%}")

AGREEMENT = 0.12  # in posterior sds for means, and in logarithms for sds
_MIN_DRAWS = 64  # of a mode, whatever the memory: fewer give no k̂
_DIRECTIONS = 4  # checked besides the coordinates


class _Optimum(NamedTuple):
    response: Response
    shape: Shape
    problem: Problem | None


class Local(ReferenceMethod):
    """Its `Posterior.state` holds the reweightings that confirmed the modes."""

    name, title, is_approximate = "local", "local (no MCMC)", True

    def doubt(self, posterior: Posterior) -> str:
        return (
            f"The local estimates are unconfirmed: {posterior.reasons}. They share a guide's "
            "blind spots, so leave reference= out to have MCMC settle this one."
        )

    def prepare(self, density: Density) -> None:
        density.start_compiling("gradient", "prior", "point", "density")

    def estimate(self, job: Job, request: Request) -> Posterior:
        density, found = job.density, find_modes(job, request.hints, use_nuts=False)
        wanted = np.arange(density.dim) if request.wanted is None else request.wanted
        solved = solvable(density, [site.span for site in density.model.latents.values()], wanted)
        optima = _optima(job, found, solved)
        partition = replace(found.partition, shapes=tuple(each.shape for each in optima))
        checks = [
            Confirmation(each.shape.log_mass)
            if found.is_improper
            else confirm(job, each.response, partition, index, solved)
            for index, each in enumerate(optima)
        ]
        masses = Masses(*np.array([(check.log_mass, check.log_mass_se) for check in checks]).T)
        pairs, size = zip(partition.shapes, masses.log_z, strict=True), _size(density)
        partition = replace(partition, shapes=tuple(replace(s, log_mass=m) for s, m in pairs))
        modes = [
            _draw(job, each.response, partition, index, int(share * size), solved)
            for index, (each, share) in enumerate(zip(optima, masses.shares, strict=True))
        ]
        notable = np.flatnonzero(masses.shares > NOTABLE_SHARE)
        doubts = filter(None, (optima[i].problem or checks[i].problem for i in notable))
        is_whole = len(solved) == density.dim or all(checks[i].is_whole for i in notable)
        posterior = pool(
            job,
            self,
            modes,
            masses,
            independent=True,
            budget=Budget(draws=size),
            symmetry=partition.symmetry,
            searched=found.searched,
            ambiguous=found.ambiguous,
            poor=found.poor,
            solved=None if is_whole else solved,
            state=(),
        ).with_problems(found.problems or {str(doubt): doubt for doubt in doubts}.values())
        if posterior.problems:
            return posterior
        coordinates, gaussian = optima[masses.shares.argmax()].response
        is_gaussian = len(posterior.modes) == 1 and coordinates is gaussian
        reweightings = tuple(checks[i].reweighting for i in notable)
        return replace(posterior, gaussian=gaussian if is_gaussian else None, state=reweightings)

    def unknown_rows(self, posterior: Posterior, quantities: Quantities) -> np.ndarray | bool:
        """Those that move with an unsolved coordinate, and computed ones that reweighting moves."""
        unknown: np.ndarray | bool = False
        if (solved := posterior.solved) is not None:
            z, held = posterior.z[:4], posterior.z[4:8].copy()
            held[:, solved] = z[:, solved]
            unknown = quantities.differ(*map(posterior.density.constrain, (z, held)))
        for reweighting in posterior.state:
            gaps = (
                np.zeros(value[0].size) if name in reweighting.values else reweighting.gaps(value)
                for name, value in quantities(reweighting.values).items()
            )
            unknown = unknown | (np.concatenate(list(gaps)) > AGREEMENT)
        return unknown


def _size(density: Density) -> int:
    return max(effort.PLAIN_DRAWS(density), _MIN_DRAWS)


def _optima(job: Job, found: Modes, solved: np.ndarray) -> list[_Optimum]:
    """Heaviest first, without candidates that turn out to lead to an earlier one's optimum."""
    shapes, optima = sorted(found.partition.shapes, key=lambda s: -s.log_mass), list[_Optimum]()
    solve = partial(respond, job.density, job.rng, solved=solved)
    with job.progress("Linear response", "modes", len(shapes)) as bar:
        for shape in shapes:
            start = Response(shape.gaussian, shape.gaussian)
            response = None if found.is_improper else solve(shape.gaussian)
            shape = replace(shape, gaussian=(response or start).gaussian)
            if not any(same_optimum(shape.gaussian, other.shape.gaussian) for other in optima):
                optima.append(_Optimum(response or start, shape, None if response else NO_OPTIMUM))
            bar.update()
    return optima


def _draw(
    job: Job, response: Response, partition: Partition, mode: int, count: int, solved: np.ndarray
) -> Mode:
    count, dim = -(-(count + _MIN_DRAWS) // (2 * NUM_CHAINS)) * 2 * NUM_CHAINS, job.density.dim
    # Mirror images stay together, or what is found on half the draws would show in the rest.
    pairs = np.stack(np.split(matched_noise(job.rng, count, dim, exact=solved), 2), axis=1)
    z = response.coordinates.colour(job.rng.permutation(pairs).reshape(count, dim))
    labels, z, _ = assignment = partition.assign(z)
    z = z if np.all(labels == mode) else z[labels == mode]
    return Mode(partition.shapes[mode], response.gaussian, z, assignment.switches / count)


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
            gaps = [self._gaps(columns[:, start : start + BLOCK_ROWS]) for start in starts]
        return np.concatenate([[], *gaps])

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
    count = min(effort.CONFIRMING_DRAWS(density), _size(density))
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
    fresh = coordinates.colour(rng.standard_normal((effort.PROBES(density), dim)))
    some = fresh[partition.assign(fresh).labels == mode]
    axes = unexplained_axes(density.with_gradients, response.gaussian, some, _DIRECTIONS)
    joint = reweighting.gaps((z - response.gaussian.loc) @ axes.T).max(initial=0)
    gaps = np.maximum(gaps, _constrained_gaps(density, reweighting))
    gap = max(joint, (gaps[solved] if len(solved) else gaps).max())
    return Confirmation(
        special.logsumexp(log_weights) - np.log(count),
        np.sqrt(max(weights @ weights - 1 / count, 1e-12)),
        MOVED(gap=gap) if gap > AGREEMENT else _far_tail(job, response, partition, mode, solved),
        gaps.max() <= AGREEMENT,
        reweighting,
    )


def _far_tail(
    job: Job, response: Response, partition: Partition, mode: int, solved: np.ndarray
) -> Problem | None:
    """Importance sampling cannot see what its proposal never visits."""
    density, gaussian = job.density, response.gaussian

    def log_density(z: np.ndarray) -> np.ndarray:
        return np.where(partition.assign(z).is_in(mode), density.log_density(z), -np.inf)

    probed = solved if len(solved) else np.arange(min(density.dim, effort.MAX_SLID))
    axes = gaussian.stretch(gaussian.pull(1.0 * (probed[:, None] == np.arange(density.dim))))
    axes /= (sds := gaussian.sd[probed, None])
    draw = response.coordinates.colour(job.rng.standard_normal((1, density.dim)))[0]
    centres = draw - axes * (draw - gaussian.loc)[probed, None] / sds
    variances = variance_along(log_density, centres, axes)
    if variances.max() > NOTABLE_VARIANCE:
        return FAR_TAIL(site=density.model.site_at(int(probed[variances.argmax()])))
    around = variance_around(
        lambda white: log_density(gaussian.colour(white)), job.rng, density.dim
    )
    return FAR_TAIL(site="the posterior") if around > NOTABLE_VARIANCE else None


def _constrained_gaps(density: Density, reweighting: Reweighting) -> np.ndarray:
    gaps = np.zeros(density.dim)
    for name, site in density.model.latents.items():
        own = reweighting.gaps(reweighting.values[name])
        gaps[site.span] = own if site.is_elementwise else own.max(initial=0)
    return gaps
