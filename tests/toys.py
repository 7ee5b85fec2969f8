"""Small implementations of the package's interfaces, written as a contributor would write them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

from numpyro_klmodes.checks.base import Check, Fault, Measurement
from numpyro_klmodes.gaussian.coordinates import Image
from numpyro_klmodes.gaussian.moments import moments_of
from numpyro_klmodes.guides.fitted import FittedGuide
from numpyro_klmodes.model.density import Density
from numpyro_klmodes.model.flat import FlatModel
from numpyro_klmodes.model.job import Job
from numpyro_klmodes.reference.partition import Masses, Shape
from numpyro_klmodes.reference.posterior import Mode, ReferenceMethod, pool
from numpyro_klmodes.reference.problems import Problem
from numpyro_klmodes.repairs.base import GuideFamily

from .helpers import SEED, fixed_guide


def job_for(model, *args):
    return Job(Density(FlatModel(model, args, None)), np.random.default_rng(SEED))


def _skew_gap(pair):
    ours, theirs = (stats.skew(side.z[:, 0]) for side in (pair.guide, pair.reference))
    se = np.sqrt(6 / len(pair.guide.z) + 6 / len(pair.reference.z))
    return Measurement.of(abs(ours - theirs), se, pair.names[0], 0.3)


def _explain_skew(found, context):
    yield Fault("wrong_skew", f"The skew of {found.where[0]} is off by {found.value[0]:.1f}.")


SKEW = Check("skew", "The skew of", _skew_gap, _explain_skew)

OFF_GRID = Problem("off_grid", "{share:.0%} of the mass is at the grid's ends")


class Grid(ReferenceMethod):
    """Quadrature for one latent, by the inverse of its distribution function."""

    name, title = "grid", "a grid"

    def estimate(self, job, request):
        grid, step = np.linspace(-60, 60, 24_001, retstep=True)
        log_p = job.density.log_density(grid[:, None])
        log_z, weights = special.logsumexp(log_p) + np.log(step), special.softmax(log_p)
        z = np.interp(job.rng.random((12_000, 1)), np.cumsum(weights), grid + step / 2)
        mode = Mode(Shape(moments_of(z), log_z), moments_of(z), z)
        masses, at_ends = Masses(np.array([log_z]), np.array([1e-4])), weights[abs(grid) > 59].sum()
        posterior = pool(job, self, [mode], masses, independent=True, budget=request.budget)
        return posterior.with_problems([OFF_GRID(share=at_ends)] if at_ends > 0.01 else [])


class HandWritten(NamedTuple):
    guide: FittedGuide
    divergence = "forward"
    size = 1

    def draw(self, rng, count):
        return self.guide.draw(rng, count)

    def as_guide(self):
        return self.guide


def _student(task):
    density = task.job.density
    if density.dim == 1 and density.model.is_real.all():
        fitted = dist.StudentT(*stats.t.fit(task.posterior.z[:, 0]))
        guide = fixed_guide(**dict.fromkeys(density.model.latents, fitted))
        yield HandWritten(FittedGuide.of(guide, {}, density, "forward"))


STUDENT = GuideFamily("Student-t", {"optimization", "shape"}, _student)


class NonCentred(NamedTuple):
    """For a funnel in two dimensions: the first coordinate is the log variance of the second."""

    sd: float

    def _factors(self, first):
        xp = np if isinstance(first, np.ndarray) else jnp
        return xp.concatenate([self.sd + 0 * first, xp.exp(first / 2)], axis=-1)

    def colour(self, white):
        return white * self._factors(self.sd * white[..., :1])

    def whiten(self, z):
        return z / self._factors(z[..., :1])

    def log_jacobian(self, white):
        log = np.log if isinstance(white, np.ndarray) else jnp.log
        return log(self.sd) + self.sd * white[..., 0] / 2

    def image(self, white):
        def pull_back(gradient):
            pulled = gradient * self._factors(self.sd * white[:1])
            return pulled + np.array([1, 0]) * self.sd / 2 * (pulled[1] * white[1] + 1)

        return Image(self.colour(white), self.log_jacobian(white), pull_back)

    def as_argument(self):
        return NonCentred(np.float64(self.sd))
