"""The default: whichever method is likely to settle the model soonest, and then a surer one."""

import numpy as np

from .. import effort
from ..model.density import Density
from ..model.job import Job
from .hmc import Hmc
from .hmc.frames import framed
from .local import Local
from .nuts import Nuts
from .posterior import Posterior, ReferenceMethod, Request


class Auto(ReferenceMethod):
    """Its posteriors name the method that made them."""

    name = title = "auto"

    def prepare(self, density: Density) -> None:
        _first_choice(density).prepare(density)

    def estimate(self, job: Job, request: Request) -> Posterior:
        method = _first_choice(job.density)
        has_nuts = method.name != Nuts.name and job.density.dim <= effort.MAX_NUTS_LATENTS
        if isinstance(method, Hmc):
            found = framed(job, request, stops_at_a_sign=has_nuts)
            posterior = found and method.sampled(job, found, request.budget)
        else:
            posterior = method.estimate(job, request)
        if posterior and (posterior.fatal or not (has_nuts and _is_in_doubt(job, posterior))):
            return posterior
        return Nuts().estimate(job, request)


def _is_in_doubt(job: Job, posterior: Posterior) -> bool:
    return bool(posterior.problems or np.any(posterior.method.unknown_rows(posterior, job.asked)))


def _first_choice(density: Density) -> ReferenceMethod:
    if density.dim > effort.LARGE:
        return Hmc()
    # So many rows for so few latents usually make a posterior nearly Gaussian.
    has_many_rows = density.work > effort.MANY_ROWS and density.dim <= effort.DENSE_LIMIT
    return Local() if has_many_rows else Nuts()
