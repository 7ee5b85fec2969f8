"""What a guide family is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..compat.autoguides import use_forward_mode
from ..gaussian import Gaussian
from ..gaussian.converge import converge
from ..gaussian.moments import moments_of
from ..guides.fitted import FittedGuide
from ..guides.layouts import GaussianLayout
from ..guides.sampler import GuideDraws, GuideSampler, Score, set_up
from ..model.density import Density
from ..model.identified import focus
from ..model.job import Job
from ..model.quantities import Quantities
from ..reference.posterior import Mode, Posterior
from ..transport.choose import best_survey, full_transport
from ..transport.clouds import Cloud
from ..transport.stages import Transport

_BLUR = 0.05  # conditional sds
_MINOR_MASS = 0.05  # a guide with one mode cannot pass if other modes hold more


@dataclass(frozen=True)
class Task:
    """What a family builds from."""

    job: Job
    judged: Posterior  # against which candidates are held
    own: GaussianLayout | None = None  # of the user's guide, if it is a Gaussian autoguide

    @cached_property
    def asked(self) -> Quantities:
        return focus(self.job.asked, self.judged.blurring(self.job.asked), self.judged.z).quantities

    @property
    def aims_at_rows(self) -> bool:
        """And not at the whole posterior, so that the KL does not matter."""
        return self.asked.restricted

    @cached_property
    def causes(self) -> set[str]:
        """Those causes of the KL that any guide must cure to pass."""
        judged = self.judged
        if judged.is_product and not self.aims_at_rows:
            share = np.mean(~judged.ambiguous.labels(judged.z).any(axis=1))
        else:
            share = judged.masses.shares @ (judged.answers(self.asked, self.job.rng) == 0)
        return set() if share > 1 - _MINOR_MASS else {"modes"}

    @cached_property
    def blur(self) -> np.ndarray:
        """Noise in each coordinate that is too small to show in any row."""
        gradients = Cloud.of(self.job.density, self.judged.z).gradients
        return _BLUR / np.maximum(gradients.std(axis=0), 1 / self.judged.z.std(axis=0))

    @cached_property
    def posterior(self) -> Posterior:
        """To fit to. Copies that were pooled as they came are gathered into one."""
        judged, rng = self.judged, self.job.rng
        if not (judged.unlisted and (symmetry := judged.unlisted.symmetry)):
            return judged
        z, modes = judged.z.copy(), []
        for label, mode in enumerate(judged.modes):
            own = symmetry.gathered(mode.z) + self.blur * rng.standard_normal(mode.z.shape)
            frame = moments_of(own).correlated()
            modes.append(Mode(replace(mode.shape, gaussian=frame), frame, own))
            z[judged.labels == label] = own[: np.sum(judged.labels == label)]
        return replace(judged, z=z, modes=tuple(modes))

    @cached_property
    def optima(self) -> list[Gaussian]:
        """The correlated Gaussian with the best ELBO in each mode."""
        starts = (mode.shape.gaussian for mode in self.posterior.modes)
        return [converge(self.job.density, self.job.rng, start).gaussian for start in starts]

    @cached_property
    def transport(self) -> Transport | None:
        """With every stage that the draws call for; None unless they fill one listed mode."""
        density, rng, posterior = self.job.density, self.job.rng, self.posterior
        if posterior.method.is_approximate or posterior.unlisted:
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


class Ready(NamedTuple):
    """A candidate that is a guide already."""

    guide: FittedGuide
    size: int

    @property
    def divergence(self) -> str:
        return self.guide.divergence

    def draw(self, rng: np.random.Generator, count: int) -> GuideDraws:
        return self.guide.draw(rng, count)

    def as_guide(self) -> FittedGuide:
        return self.guide


class GuideFamily(NamedTuple):
    name: str
    cures: set[str]  # among the causes of the KL
    build: Callable[[Task], Iterator[Candidate]]  # simplest first; none where it does not apply
