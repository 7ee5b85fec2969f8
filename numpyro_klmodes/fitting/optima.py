"""From wherever SVI stopped to the distinct optima of a Gaussian family."""

from dataclasses import dataclass, field
from functools import partial

from .. import effort
from ..gaussian import Gaussian
from ..gaussian.converge import converge
from ..gaussian.fit import GaussianFit, fit_gaussian, same_optimum
from ..gaussian.noise import FEW_DRAWS, matched_noise
from ..model.job import Job
from ..model.symmetry import Symmetry

_COSTLY = 2e6  # work times dimensions


@dataclass
class Basin:
    fit: GaussianFit
    landmarks: list[Gaussian]  # where the cheap objective ends for starts that lead here
    starts: list[int] = field(default_factory=list)


def distinct_optima(
    job: Job, starts: dict[int, Gaussian], rank: int | None, symmetry: Symmetry | None
) -> list[Basin]:
    """Converge every start on a cheap objective, and only each new end point precisely."""
    density, rng, dim, basins = job.density, job.rng, job.density.dim, list[Basin]()
    count = effort.ROUGH_DRAWS(density)
    noise = matched_noise(rng, count if count >= 2 * dim + 16 or count < 16 else FEW_DRAWS, dim)
    rough = len(noise) < 2 * dim
    slack = 0.7 if rough else 0.15  # few draws fix the sds poorly

    def basin_of(gaussian: Gaussian, *, fold: bool) -> Basin | None:
        for basin in basins:
            known, same = (
                basin.fit.gaussian,
                partial(same_optimum, metric=basin.fit.frame, slack=slack),
            )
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

    def settle(start: Gaussian) -> Basin:
        if not basins:
            return Basin(converge(density, rng, start, rank), [])
        best = max(basins, key=lambda basin: basin.fit.elbo).fit
        end = cheaply(start, best)
        if basin := basin_of(end.gaussian, fold=True):
            return basin
        # On a costly model, a far worse optimum gets less patience.
        minor = density.work * dim > _COSTLY and end.elbo < best.elbo - 30 - dim / 4
        fit = converge(density, rng, end.gaussian, rank, best.frame, max_rounds=6 if minor else 40)
        basin = basin_of(fit.gaussian, fold=True) or Basin(fit, [])
        basin.landmarks.append(end.gaussian)
        return basin

    with job.progress("Converging", "starts", len(starts)) as bar:
        for index, start in starts.items():
            basin = settle(start)
            if not basin.starts:
                basins.append(basin)
            basin.starts.append(index)
            bar.update()
    return basins
