"""A large model's own coordinates, corrected by the reference's draws, as a candidate."""

from collections.abc import Iterator

import numpy as np

from ..effort import BLOCK_ROWS
from ..gaussian import independent
from ..gaussian.mixture import single
from ..guides.fitted import FittedGuide
from ..guides.mixture import mixture_params
from ..guides.transported import AutoTransport
from ..model.job import Job
from ..montecarlo import spread_effective_size
from ..transport.skews import Skews
from ..transport.stages import PulledBack, Stages
from .base import Ready, Task, sampler_of

_MEAN_NOISE = 0.3  # squared sds over all coordinates, next to the limit of 1 on the joint shift


def following_strands(task: Task) -> Iterator[Ready]:
    job, posterior = task.job, task.judged
    if (transport := posterior.strands) is None:
        return
    skews, noise = _skews(job, transport.stages, posterior.z)
    is_worth_more = noise > _MEAN_NOISE and not posterior.problems
    if is_worth_more and (finer := posterior.method.sample_on(job, posterior)):
        skews = _skews(job, transport.stages, finer.z)[0]
    model = job.density.model.continuous
    guide = AutoTransport(model, transport._replace(margins=skews), 1, "diagonal")
    params = mixture_params(guide, single(independent(np.zeros(job.density.dim))))
    yield Ready(FittedGuide(sampler_of(guide, job.density), params, "forward"), 2)


def _skews(job: Job, stages: Stages, z: np.ndarray) -> tuple[Skews, float]:
    """With the draws' moments before the `stages`; and the summed squared error of its means.

    Plain means would be off by more than an sd in some direction. So each power is regressed on
    functions of the coordinate and its gradient that have mean zero (Stein's identity).
    """
    target, (white, slopes) = PulledBack(job.density, stages), np.empty((2, *z.shape), np.float32)
    with job.progress("Fitting the guide", "draws", len(z)) as bar:
        for start in range(0, len(z), BLOCK_ROWS):
            rows = stages.whiten(z[some := slice(start, start + BLOCK_ROWS)])
            white[some], slopes[some] = rows, target.with_gradients(rows)[1]
            bar.update(len(rows))
    found = []
    for start in range(0, z.shape[1], BLOCK_ROWS):
        w, g = (each[:, start : start + BLOCK_ROWS].T.astype(float) for each in (white, slopes))
        controls = np.stack([np.ones_like(w), g, w * g + 1, w * (w * g + 2)], axis=1)
        powers = np.stack([w, w * w, w * w * w], axis=2)
        fit = np.linalg.pinv(controls @ controls.swapaxes(1, 2)) @ (controls @ powers)
        left = w - np.einsum("ck,ckd->cd", fit[..., 0], controls)
        found.append(np.c_[fit[:, 0], w.var(axis=1), left.var(axis=1)])
    mean, square, cube, plain, left = np.concatenate(found).T
    variance = np.maximum(square - mean**2, plain / 4)
    skew = (cube - 3 * mean * variance - mean**3) / variance**1.5
    ess = np.median(spread_effective_size(white[:, :: max(z.shape[1] // 64, 1)].T))
    return Skews.with_moments(mean, variance**0.5, skew), float(np.sum(left / plain) / ess)
