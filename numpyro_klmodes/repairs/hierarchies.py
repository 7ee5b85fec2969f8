"""`AutoHierarchical`, trained by SVI, as a candidate for a repair."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpyro.infer.initialization import init_to_value

from ..fitting.svi import trained
from ..guides.fitted import FittedGuide
from ..guides.hierarchical import AutoHierarchical
from ..guides.layouts import location_params
from ..guides.sampler import GuideDraws
from ..model.inputs import in_user_precision
from ..transport.hierarchy import hierarchy_of
from .base import Task, sampler_of


class Trained(NamedTuple):
    guide: FittedGuide
    divergence = "reverse"
    size = 2

    def draw(self, rng: np.random.Generator, count: int) -> GuideDraws:
        return self.guide.draw(rng, count)

    def as_guide(self) -> FittedGuide:
        return self.guide


def hierarchical(task: Task) -> Iterator[Trained]:
    density = task.job.density
    if hierarchy_of(density).sites and not density.model.inert.any():
        autoguide = AutoHierarchical(density.model.continuous)
        sampler = sampler_of(autoguide, density)
        centre, initial = np.median(task.posterior.z, axis=0)[None], sampler.flat.initial_params
        located = location_params(sampler.flat, centre, {}) or {}
        guide = FittedGuide(sampler, initial | {n: rows[0] for n, rows in located.items()}, "reverse")
        yield Trained(FittedGuide(sampler, trained(task.job, guide), "reverse"))
