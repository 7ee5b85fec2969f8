"""`AutoHierarchical`, trained by SVI, as a candidate for a repair."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpyro.infer.initialization import init_to_value

from ..fitting.svi import trained
from ..guides.fitted import FittedGuide
from ..guides.hierarchical import AutoHierarchical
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
        centre = density.constrain(np.median(task.posterior.z, axis=0)[None])
        start = init_to_value(values=in_user_precision({n: v[0] for n, v in centre.items()}))
        sampler = sampler_of(AutoHierarchical(density.model.continuous, init_loc_fn=start), density)
        guide = FittedGuide(sampler, sampler.flat.initial_params, "reverse")
        yield Trained(FittedGuide(sampler, trained(task.job, guide), "reverse"))
