"""`AutoHierarchical`, trained by SVI, as a candidate for a repair."""

from collections.abc import Iterator

import numpy as np

from ..fitting.svi import trained
from ..guides.fitted import FittedGuide
from ..guides.hierarchical import AutoHierarchical
from ..guides.layouts import location_params
from ..transport.hierarchy import hierarchy_of
from .base import Ready, Task, sampler_of


def hierarchical(task: Task) -> Iterator[Ready]:
    density = task.job.density
    if hierarchy_of(density).sites and not density.model.inert.any():
        autoguide = AutoHierarchical(density.model.continuous)
        sampler = sampler_of(autoguide, density)
        centre, initial = np.median(task.posterior.z, axis=0)[None], sampler.flat.initial_params
        located = location_params(sampler.flat, centre, {}) or {}
        guide = FittedGuide(
            sampler, initial | {n: rows[0] for n, rows in located.items()}, "reverse"
        )
        yield Ready(FittedGuide(sampler, trained(task.job, guide), "reverse"), size=2)
