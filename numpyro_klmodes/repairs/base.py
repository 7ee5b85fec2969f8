"""What a guide family is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..compat.autoguides import use_forward_mode
from ..gaussian import Gaussian
from ..gaussian.converge import converge
from ..guides.fitted import FittedGuide
from ..guides.layouts import GaussianLayout
from ..guides.sampler import GuideDraws, GuideSampler, Score, set_up
from ..model.density import Density
from ..model.job import Job
from ..reference.posterior import Posterior
from ..transport.choose import best_survey, full_transport
from ..transport.clouds import Cloud
from ..transport.stages import Transport

_MINOR_MASS = 0.05  # a guide with one mode cannot pass if other modes hold more


@dataclass(frozen=True)
class Task:
    """What a family builds from."""

    job: Job
    posterior: Posterior
    own: GaussianLayout | None = None  # of the user's guide, if it is a Gaussian autoguide

    @property
    def causes(self) -> set[str]:
        """Those causes of the KL that any guide must cure to pass."""
        return set() if self.posterior.masses.shares[0] > 1 - _MINOR_MASS else {"modes"}

    @cached_property
    def optima(self) -> list[Gaussian]:
        """The correlated Gaussian with the best ELBO in each mode."""
        starts = (mode.shape.gaussian for mode in self.posterior.modes)
        return [converge(self.job.density, self.job.rng, start).gaussian for start in starts]

    @cached_property
    def transport(self) -> Transport | None:
        """With every stage that the draws call for; None where they are only a Gaussian's."""
        density, rng, posterior = self.job.density, self.job.rng, self.posterior
        if posterior.method.is_approximate:
            return None
        cloud = Cloud.of(density, posterior.z)
        survey = best_survey(density, rng, cloud, lambda z: posterior.assign(z).labels >= 0)
        return full_transport(survey, rng, cloud)


def draws_at(density: Density, z: np.ndarray, log_q: np.ndarray, score: Score | None) -> GuideDraws:
    inside = np.ones((len(z), len(density.model.latents)), bool)
    return GuideDraws(density.constrain(z), z, log_q, inside, lambda: score)


def sampler_of(guide: Any, density: Density) -> GuideSampler:
    if density.model.forward_mode:
        use_forward_mode(guide)
    flat = set_up(guide, density)
    return GuideSampler(flat, density, flat.initial_params)


class Candidate(Protocol):
    """A fitted member of a family. It is tried by its draws, which need nothing compiled."""

    @property
    def divergence(self) -> str: ...

    @property
    def size(self) -> int:
        """Candidates of one size are equally simple."""

    def draw(self, rng: np.random.Generator, count: int) -> GuideDraws: ...

    def as_guide(self) -> FittedGuide:
        """The same distribution as a NumPyro guide, with its params."""


class GuideFamily(NamedTuple):
    name: str
    cures: set[str]  # among the causes of the KL
    build: Callable[[Task], Iterator[Candidate]]  # simplest first; none where it does not apply
