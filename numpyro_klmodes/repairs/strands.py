"""A large model's own coordinates, corrected by the reference's draws, as a candidate."""

from collections.abc import Iterator

import numpy as np

from .. import effort
from ..effort import BLOCK_ROWS
from ..gaussian import independent
from ..gaussian.mixture import single
from ..gaussian.moments import moments_of
from ..guides.fitted import FittedGuide
from ..guides.mixture import mixture_params
from ..guides.transported import AutoTransport
from ..model.job import Job
from ..montecarlo import spread_effective_size
from ..reference.posterior import Posterior
from ..transport.margins import Margins
from ..transport.stages import PulledBack, Stages, Transport
from .base import Ready, Task, sampler_of

_MEAN_NOISE = 0.15  # squared sds over all coordinates, next to the limit of 1 on the joint shift
_NOTABLE_SKEW = 0.02  # nats between a margin and a Gaussian
_SOME = 1000  # draws, from which skewed margins are picked


def following_strands(task: Task) -> Iterator[Ready]:
    job, posterior = task.job, task.judged
    if posterior.strands is None:
        return
    transport = Transport(posterior.strands.frame, posterior.strands.outer)
    for _ in range(effort.AUDIT_ROUNDS):
        mean, sd, noise = _white_moments(job, transport.stages, posterior)
        finer = (
            noise > _MEAN_NOISE
            and not posterior.problems
            and posterior.method.sample_on(job, posterior)
        )
        if not finer:
            break
        posterior = finer
    outer = _with_margins(job, transport.stages, mean, sd, posterior.z)
    guide = AutoTransport(
        job.density.model.continuous,
        Transport(transport.frame, transport.outer.then(outer)),
        1,
        "diagonal",
    )
    params = mixture_params(guide, single(independent(mean, sd)))
    yield Ready(FittedGuide(sampler_of(guide, job.density), params, "forward"), 2)


def _white_moments(job: Job, stages: Stages, posterior: Posterior) -> tuple:
    """Means and sds before the `stages`, and the summed squared error of those means.

    Plain means would be off by more than an sd in some direction. So each coordinate is regressed
    on three functions of it and its gradient that have mean zero (Stein's identity).
    """
    z, target = posterior.z, PulledBack(job.density, stages)
    white, slopes = np.empty((2, *z.shape), np.float32)
    for start in range(0, len(z), BLOCK_ROWS):
        rows = stages.whiten(z[some := slice(start, start + BLOCK_ROWS)])
        white[some], slopes[some] = rows, target.with_gradients(rows)[1]
    found = []
    for start in range(0, z.shape[1], BLOCK_ROWS):
        w, g = (each[:, start : start + BLOCK_ROWS].T.astype(float) for each in (white, slopes))
        controls = np.stack([np.ones_like(w), g, w * g + 1, w * (w * g + 2)], axis=1)
        goals = np.stack([w, w**2], axis=2)
        fit = np.linalg.pinv(controls @ controls.swapaxes(1, 2)) @ (controls @ goals)
        left = w - np.einsum("ck,ckd->cd", fit[..., 0], controls)
        found.append(np.c_[fit[:, 0], left.var(axis=1) / w.var(axis=1)])
    mean, square, left = np.concatenate(found).T
    sd = np.sqrt(np.maximum(square - mean**2, white.var(axis=0) / 4))
    ess = np.median(spread_effective_size(white[:, :: max(z.shape[1] // 64, 1)].T))
    return mean, sd, left.sum() / ess


def _with_margins(
    job: Job, stages: Stages, mean: np.ndarray, sd: np.ndarray, z: np.ndarray
) -> Stages:
    """Curves for the coordinates that are plainly skewed, which leave every mean where it is."""
    some = z[:: max(len(z) // _SOME, 1)]
    skew = np.mean(moments_of(some, correlated=False).whiten(some) ** 3, axis=0)
    among = np.sort(
        np.argsort(-np.abs(skew))[
            : min(np.sum(skew**2 / 12 > _NOTABLE_SKEW), effort.MAX_LOCAL_MARGINS)
        ]
    )
    margins = Margins.fitted(z, among, least_kl=_NOTABLE_SKEW, most=len(among))
    if margins is None:
        return Stages()
    count, own = effort.MARGIN_DRAWS(job.density), margins.columns
    centre = stages.image(mean[None]).z[0]
    noises = (job.rng.standard_normal((BLOCK_ROWS, len(mean))) for _ in range(count // BLOCK_ROWS))
    squares = [
        np.mean((stages.image(mean + sd * e).z - centre)[:, own] ** 2, axis=0) for e in noises
    ]
    unit, loc = np.ones(len(mean)), np.zeros(len(mean))
    unit[own] = np.mean(squares, axis=0) ** -0.5
    loc[own] = -centre[own] * unit[own]
    return Stages((independent(loc, unit), margins.with_means(centre[own])))
