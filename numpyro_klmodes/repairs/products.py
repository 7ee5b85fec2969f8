"""A product of each ambiguous unit's own mixture, as a candidate for a repair."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..gaussian.converge import converge
from ..gaussian.low_rank import rank_needed
from ..gaussian.mixture import single
from ..gaussian.moments import moments_of, refit
from ..guides.fitted import FittedGuide
from ..guides.mixture import mixture_params
from ..guides.product import AutoProduct
from ..reference.ambiguous import Unit
from .base import Ready, Task, sampler_of

_ENOUGH = 30  # draws, from which a mode's own moments improve on Laplace's


def product(task: Task) -> Iterator[Ready]:
    if not task.judged.is_product:
        return
    job, z, ambiguous = task.job, task.judged.z, task.judged.ambiguous
    groups = defaultdict[tuple[int, int], list[Unit]](list)
    for unit in ambiguous.units:
        groups[len(unit.coordinates), len(unit.shapes)].append(unit)
    layout = [(np.array([u.coordinates for u in units]), n) for (_, n), units in groups.items()]

    # The ELBO's optimum at one combination has correlations that so few draws would only blur.
    start = moments_of(ambiguous.gathered(z), correlated=False).correlated()
    optimum = converge(job.density, job.rng, start).gaussian
    rank, params = rank_needed(optimum), {}
    covariance = "low_rank" if rank else "full"
    guide = AutoProduct(job.density.model.continuous, layout, covariance=covariance, rank=rank)
    taken = np.concatenate([unit.coordinates for unit in ambiguous.units])
    if len(rest := np.setdiff1d(np.arange(optimum.dim), taken)):
        params = mixture_params(guide, single(refit(optimum.marginal(rest), z[:, rest])))
    for group, units in enumerate(groups.values()):
        fits = [_mixture(unit, z[:, unit.coordinates]) for unit in units]
        for name in fits[0]:
            params[f"{guide.prefix}_units{group}_{name}"] = np.array([fit[name] for fit in fits])
    yield Ready(FittedGuide(sampler_of(guide, job.density), params, "forward"), len(taken))


def _mixture(unit: Unit, z: np.ndarray) -> dict[str, np.ndarray]:
    members = unit.labels(z) == np.arange(len(unit.shapes))[:, None]
    modes = [
        refit(shape.gaussian, z[own]) if own.sum() >= _ENOUGH else shape.gaussian
        for shape, own in zip(unit.shapes, members, strict=True)
    ]
    return {
        "locs": np.array([mode.loc for mode in modes]),
        "scale_trils": np.array([mode.cholesky() for mode in modes]),
        "weights": (members.sum(axis=1) + unit.shares) / (len(z) + 1),
    }
