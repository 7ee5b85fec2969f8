"""What a guide family is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ..gaussian import Gaussian
from ..gaussian.converge import converge
from ..guides.fitted import FittedGuide
from ..guides.layouts import GaussianLayout
from ..guides.sampler import GuideDraws
from ..model.job import Job
from ..reference.posterior import Posterior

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
