"""From wherever SVI stopped to the distinct optima of a Gaussian family."""

from dataclasses import dataclass, field

import numpy as np

from ..numerics.curvature import fit_low_rank, without_cross_terms
from ..numerics.gaussian import DENSE_LIMIT, Gaussian, matched_noise
from ..numerics.gaussian_fit import Density, GaussianFit, fit_gaussian
from ..numerics.low_rank import nearest_low_rank
from ..numerics.progress import progress
from ..posterior.symmetry import Symmetry
from ..posterior.target import Target

_COSTLY = 2e6  # work times dimensions


def converge(
    target: Target,
    rng: np.random.Generator,
    start: Gaussian,
    rank: int | None = None,
    frame: Gaussian | None = None,
    max_rounds: int = 40,
    *,
    for_elbo_only: bool = False,
) -> GaussianFit:
    """The nearest optimum: first on few draws, then on enough to pin it down.

    The ELBO is flat there, so its value needs fewer draws than its position does.
    """
    dim = target.dim
    density: Density = target.with_gradients
    least = 2 * dim + 16 if dim <= DENSE_LIMIT else 16
    work, most = (4e6, 1024) if for_elbo_only else (2e7, 4096)
    most = max(least, min(most, 2**21 // dim if dim <= DENSE_LIMIT else 2**19 // dim))
    rough, fine = (
        target.affordable(3e5, least, max(least, 256)),
        target.affordable(work, max(least, 64), max(most, 64)),
    )
    if start.is_low_rank:
        return _converge_low_rank(target, rng, start, rank, (rough, fine))
    stages = [(rough, 1e-3 * dim, 25)] * (rough < fine / 2)
    if dim > 32 and start.is_diagonal:
        stages.insert(0, (8, 0.1, 50))
    for count, tolerance, evaluations in [
        *stages,
        (fine, 2e-5 * dim, target.affordable(5e8 / fine, 8, 25)),
    ]:
        fit = fit_gaussian(
            density,
            start,
            matched_noise(rng, count, dim),
            rank=rank,
            frame=frame,
            tolerance=max(tolerance, 1e-4),
            max_rounds=4 if count == 8 else max_rounds,
            evaluations_per_round=evaluations,
        )
        if fit.elbo == -np.inf or fit.ran_away:
            break
        start = fit.gaussian
        if count == 8 and dim > DENSE_LIMIT:
            frame = _converge_low_rank(target, rng, start, None, (8,)).gaussian
            # So few draws blur the scales, and with them any tight axis.
            curvature = Gaussian(frame.loc, frame.root / frame.root.right)
            density = without_cross_terms(density, curvature)
            start = Gaussian(frame.loc, curvature.conditional_sd)
    return fit


def _converge_low_rank(
    target: Target,
    rng: np.random.Generator,
    start: Gaussian,
    rank: int | None,
    draw_counts: tuple[int, ...],
) -> GaussianFit:
    for count in draw_counts:
        noise = matched_noise(rng, count, target.dim)
        fit = fit_low_rank(
            target.with_gradients,
            start,
            noise,
            rng,
            products=target.hessian_products,
            tolerance=2e-5 * target.dim,
            evaluations=target.affordable(2e8 / count, 4, 25),
        )
        start = fit.gaussian
    if rank is None or fit.elbo == -np.inf or fit.ran_away:
        return fit
    nearest = nearest_low_rank(start, rank)
    return fit_gaussian(
        target.with_gradients, nearest, noise, frame=start, rigid=True, tolerance=1e-3, max_rounds=2
    )


@dataclass
class Basin:
    fit: GaussianFit
    landmarks: list[Gaussian]  # where the cheap objective ends for starts that lead here
    starts: list[int] = field(default_factory=list)


def distinct_optima(
    target: Target,
    rng: np.random.Generator,
    starts: dict[int, Gaussian],
    rank: int | None,
    symmetry: Symmetry | None,
    progress_bar: bool,
) -> list[Basin]:
    """Converge every start on a cheap objective, and only each new end point precisely."""
    dim, basins = target.dim, list[Basin]()
    count = target.affordable(3e5, 8, 256)
    noise = matched_noise(rng, count if count >= 2 * dim + 16 or count < 16 else 8, dim)

    slack = 0.15 if len(noise) >= 2 * dim else 0.7  # in log sds, which few draws fix poorly

    def basin_of(gaussian: Gaussian, *, fold: bool) -> Basin | None:
        for basin in basins:
            known = [*basin.landmarks, basin.fit.gaussian]
            if any(_coincide(gaussian, other, basin.fit.frame, slack) for other in known):
                return basin
            if fold and symmetry and _relabels(symmetry, gaussian, basin.fit, noise):
                return basin
        return None

    def cheaply(start: Gaussian, best: GaussianFit) -> GaussianFit:
        # Few draws cannot be trusted with the scales, so those of the best optimum are borrowed.
        rigid = len(noise) < 2 * dim
        return fit_gaussian(
            target.with_gradients,
            Gaussian(start.loc, best.gaussian.root) if rigid else start,
            noise,
            rank=None if rigid else rank,
            rigid=rigid,
            frame=best.frame,
            tolerance=1e-3,
            max_rounds=target.affordable(3e6, 8, 40),
            evaluations_per_round=60,
            stop=lambda gaussian: basin_of(gaussian, fold=False) is not None,
        )

    def settle(start: Gaussian) -> Basin:
        if not basins:
            return Basin(converge(target, rng, start, rank), [])
        best = max(basins, key=lambda basin: basin.fit.elbo).fit
        end = cheaply(start, best)
        if basin := basin_of(end.gaussian, fold=True):
            return basin
        # On a costly model, a far worse optimum gets less patience.
        minor = target.model.cost.work * dim > _COSTLY and end.elbo < best.elbo - 30 - dim / 4
        fit = converge(target, rng, end.gaussian, rank, best.frame, max_rounds=6 if minor else 40)
        basin = basin_of(fit.gaussian, fold=True) or Basin(fit, [])
        basin.landmarks.append(end.gaussian)
        return basin

    with progress(progress_bar, "Converging", "starts", len(starts)) as bar:
        for index, start in starts.items():
            basin = settle(start)
            if not basin.starts:
                basins.append(basin)
            basin.starts.append(index)
            bar.update()
    return basins


def _coincide(a: Gaussian, b: Gaussian, frame: Gaussian, slack: float) -> bool:
    apart = frame.distance2(frame.loc + a.loc - b.loc)
    return bool(apart < min(0.25 + a.dim / 50, 9) and np.abs(np.log(a.sd / b.sd)).mean() < slack)


def _relabels(
    symmetry: Symmetry, gaussian: Gaussian, known: GaussianFit, noise: np.ndarray
) -> bool:
    # Loosely, since a simplex's coordinates treat its components unequally.
    z = gaussian.loc[None]
    aligned = symmetry.apply(z, symmetry.orders(z, symmetry.pivot(known.gaussian.colour(noise))))
    frame = known.frame
    return bool(frame.distance2(frame.loc + aligned[0] - known.gaussian.loc) < 1 + frame.dim / 10)
