"""Fit a guide by SVI from many starts, and sort the results into distinct optima."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer.initialization import init_to_uniform

from .. import effort
from ..gaussian import Gaussian, independent
from ..gaussian.converge import converge
from ..gaussian.fit import GaussianFit, fit_gaussian, same_optimum
from ..gaussian.gains import elbos_of
from ..gaussian.noise import FEW_DRAWS, matched_noise, noise_batches
from ..guides.layouts import GaussianLayout
from ..guides.sampler import GuideDraws
from ..guides.set_up import parts_of
from ..model.job import Job
from ..model.starts import Starts
from ..model.symmetry import Symmetry
from ..model.symmetry_search import find_symmetry
from ..montecarlo import mean_of
from .fitter import Fitter, Solution, start_at
from .settle import settle
from .svi import ManyStarts, elbo_loss, stacked

_GAUSSIAN_STARTS, _OTHER_STARTS = 32, 8  # the others must each run SVI to the end
_SUMMARY_DRAWS = 2000  # by which two fits are compared
_COSTLY = 2e6  # work times dimensions
_ALIKE = 0.6  # sds between the quantiles of two runs that SVI's noise can explain
_FAR_WORSE = 30.0  # nats under the best optimum, at which a costly model's gets fewer rounds


def fit_by_svi(
    fitter: Fitter, init: Mapping | None, count: int | None, loss: Any
) -> list[Solution]:
    """Best first. `loss` is None for the ELBO."""
    job, density = fitter.job, fitter.job.density
    gaussian = loss is None and fitter.sampler.layout and not density.model.own_params
    count = 1 if init is not None else count or (_GAUSSIAN_STARTS if gaussian else _OTHER_STARTS)
    runner = fitter.runner(loss or elbo_loss(fitter.flat, density, 4 if gaussian else 8), count)
    density.start_compiling("prior", "gradient", "constrain", "density")  # SVI takes longest
    # Only then does the Gaussian optimiser solve the same problem as SVI.
    layout = fitter.sampler.shared_layout(job.rng) if gaussian else None
    z, symmetry = _starts(job, count, init)
    # One start is the guide's own, and if the user chose that one, it comes first.
    parts = parts_of(fitter.flat.guide)
    chosen = any(getattr(part, "init_loc_fn", None) is not init_to_uniform for part in parts)
    params = fitter.params_at(z, last_is_own=init is None and (count > 1 or chosen))
    if layout:
        params = _some_wide(layout, params, z)
        solutions = _by_gaussian_optimiser(job, layout, runner, params, symmetry)
    else:
        solutions = _by_svi_alone(fitter, runner, params, symmetry, loss is None)
    return solutions if loss else sorted(solutions, key=lambda solution: -solution.elbo.value)


def _starts(job: Job, count: int, init: Mapping | None) -> tuple[np.ndarray, Symmetry | None]:
    """Start points, the densest first, and the relabellings to fold."""
    density = job.density
    pool = int(np.clip(effort.START_POOL(density), 2 * count, 32 * count))
    z, log_p = Starts(density, job.rng).usable(pool)
    symmetry = find_symmetry(density, z, log_p) if job.fold_relabellings else None
    if init is not None:
        return start_at(density, z[log_p.argmax()], init)[None], symmetry
    # The lowest are so far out that they would spend all their steps coming back.
    near = z[log_p >= np.quantile(log_p, 0.25 if density.dim <= 10 else 0.6)]
    return np.vstack([z[log_p.argmax()], np.resize(near, (count - 1, density.dim))]), symmetry


def _some_wide(layout: GaussianLayout, params: dict, z: np.ndarray) -> dict:
    """A narrow start slides off to one side, and never finds an optimum that spans modes."""
    low, middle, high = np.quantile(z, [0.25, 0.5, 0.75], axis=0)
    spread = np.where(layout.model.is_real, (high - low).clip(1, 30), 1)
    for start, share in zip(range(7, len(z) - 1, 8), itertools.cycle([0.5, 0.25, 1])):
        for name, value in layout.write(independent(middle, share * spread)).items():
            params[name][start] = value
    return params


def _by_gaussian_optimiser(
    job: Job, layout: GaussianLayout, runner: ManyStarts, params: dict, symmetry: Symmetry | None
) -> list[Solution]:
    """SVI picks each start's basin; the Gaussian optimiser then finds its optimum."""
    density, count = job.density, len(jax.tree.leaves(params)[0])
    runs = runner.run(params, effort.BASIN_STEPS(density, count), (0.05,), patience=1)
    ends = {i: layout.read(runs.params_of(i)) for i in np.argsort(runs.final_losses())}
    basins = _distinct_optima(job, ends, layout.rank, symmetry)
    batches = noise_batches(density, job.rng)

    def solution(basin: Basin) -> Solution:
        gaussian = basin.fit.gaussian
        values = density.constrain(gaussian.colour(batches[0]))
        return Solution(
            layout.write(gaussian),
            mean_of(elbos_of(density, gaussian, batches)),
            {name: value.mean(axis=0) for name, value in values.items()},
            runs.losses[basin.starts[0]],
            basin.fit.converged,
            len(basin.starts),
        )

    return list(map(solution, basins))


def _by_svi_alone(
    fitter: Fitter, runner: ManyStarts, params: dict, symmetry: Symmetry | None, loss_is_elbo: bool
) -> list[Solution]:
    """Run SVI to the end, group the starts whose draws agree, and settle each group."""
    objective, layout = runner.objective, fitter.sampler.layout  # which compiles while SVI runs
    runs = runner.run(params)
    order = np.argsort([-each.value for each in runner.minus_losses(runs.params)]).tolist()
    # Where params are identified, the starts that share an optimum average out their noise.
    identified, ends = layout is not None and layout.rank is None and symmetry is None, []
    for best, *others in _grouped(fitter, {i: runs.params_of(i) for i in order}, symmetry):
        pooled = [best, *(start for start in others if identified and runs.converged[start])]
        params = jax.tree.map(lambda leaf, rows=pooled: leaf[rows].mean(axis=0), runs.params)
        params, converged = settle(objective, fitter.job.rng, params, bool(runs.converged[best]))
        ends.append((params, converged, runs.losses[best], 1 + len(others)))
    solutions = []
    for group in _grouped(fitter, {i: end[0] for i, end in enumerate(ends)}, symmetry):
        solution = fitter.solution_at(*ends[group[0]][:3])
        if loss_is_elbo and np.isnan(solution.elbo.value):
            solution = replace(solution, elbo=runner.minus_losses(stacked(ends[group[0]][0], 1))[0])
        solutions.append(replace(solution, starts=sum(ends[i][3] for i in group)))
    return solutions


def _grouped(fitter: Fitter, params: dict[int, dict], symmetry: Symmetry | None) -> list[list[int]]:
    if len(params) == 1:
        return [list(params)]
    groups: list[tuple[GuideDraws, list[int]]] = []
    for index, each in params.items():
        draws = fitter.sampler.draw(fitter.job.rng, each, _SUMMARY_DRAWS)
        members = next((group for seen, group in groups if _alike(draws, seen, symmetry)), None)
        if members is None:
            groups.append((draws, members := []))
        members.append(index)
    return [members for _, members in groups]


def _alike(a: GuideDraws, b: GuideDraws, symmetry: Symmetry | None) -> bool:
    """By quantiles, as these guides may be skewed, or points."""
    ours, theirs = (draws.z[np.isfinite(draws.z).all(axis=1)] for draws in (a, b))
    if not len(ours) or not len(theirs):
        return len(ours) == len(theirs)
    if symmetry:
        ours = symmetry.align(ours, symmetry.pivot(theirs))
    first, second = (np.quantile(z, [0.16, 0.5, 0.84], axis=0) for z in (ours, theirs))
    unit = np.maximum(first[2] - first[0], second[2] - second[0]) / 2
    unit = np.where(unit > 0, unit, 0.05 * (1 + np.abs(second[1])))  # a point mass
    return bool(np.all(np.abs(first - second) < _ALIKE * unit))


@dataclass
class Basin:
    fit: GaussianFit
    landmarks: list[Gaussian]  # where the cheap objective ends for starts that lead here
    starts: list[int] = field(default_factory=list)


def _distinct_optima(
    job: Job, starts: dict[int, Gaussian], rank: int | None, symmetry: Symmetry | None
) -> list[Basin]:
    """Converge every start on a cheap objective, and only each new end point precisely."""
    density, rng, dim, basins = job.density, job.rng, job.density.dim, list[Basin]()
    count = effort.ROUGH_DRAWS(density)
    noise = matched_noise(rng, count if count >= 2 * dim + 16 else FEW_DRAWS, dim)
    rough = len(noise) < 2 * dim
    slack = 0.7 if rough else 0.15  # few draws fix the sds poorly

    def basin_of(gaussian: Gaussian, *, fold: bool) -> Basin | None:
        for basin in basins:
            known = basin.fit.gaussian
            same = partial(same_optimum, metric=basin.fit.frame, slack=slack)
            if any(same(gaussian, other) for other in (*basin.landmarks, known)):
                return basin
            if fold and symmetry:
                aligned = symmetry.align(gaussian.loc[None], symmetry.pivot(known.colour(noise)))
                # Loosely, since a simplex's coordinates treat its components unequally.
                if same(known.at(aligned[0]), known, reach=1 + dim / 12):
                    return basin
        return None

    def cheaply(start: Gaussian, best: GaussianFit) -> GaussianFit:
        # Few draws cannot be trusted with the scales, so those of the best optimum are borrowed.
        return fit_gaussian(
            density.with_gradients,
            best.gaussian.at(start.loc) if rough else start,
            noise,
            rank=None if rough else rank,
            rigid=rough,
            frame=best.frame,
            tolerance=1e-3,
            max_rounds=effort.BASIN_ROUNDS(density),
            evaluations=60,
            stop=lambda gaussian: basin_of(gaussian, fold=False) is not None,
        )

    def basin_for(start: Gaussian) -> Basin:
        if not basins:
            return Basin(converge(density, rng, start, rank), [])
        best = max(basins, key=lambda basin: basin.fit.elbo).fit
        end = cheaply(start, best)
        if basin := basin_of(end.gaussian, fold=True):
            return basin
        minor = density.work * dim > _COSTLY and end.elbo < best.elbo - _FAR_WORSE - dim / 4
        rounds = effort.MINOR_ROUNDS if minor else effort.FIT_ROUNDS
        fit = converge(density, rng, end.gaussian, rank, best.frame, rounds)
        basin = basin_of(fit.gaussian, fold=True) or Basin(fit, [])
        basin.landmarks.append(end.gaussian)
        return basin

    with job.progress("Converging", "starts", len(starts)) as bar:
        for index, start in starts.items():
            basin = basin_for(start)
            if not basin.starts:
                basins.append(basin)
            basin.starts.append(index)
            bar.update()
    return basins
