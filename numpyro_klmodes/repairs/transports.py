"""Transports fitted to the reference's draws, as candidates for a repair."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..gaussian import independent
from ..gaussian.mixture import Mixture, fit_mixture, single
from ..guides.fitted import FittedGuide
from ..guides.mixture import mixture_params
from ..guides.sampler import GuideDraws
from ..guides.transported import AutoTransport
from ..transport.stages import Transport
from .base import Task, draws_at, sampler_of

_MIXED = 16  # coordinates, at most; with more in all, the components are diagonal
_COMPONENTS = 4, 12


class Carried(NamedTuple):
    task: Task
    transport: Transport
    base: Mixture
    divergence: str = "forward"

    @property
    def size(self) -> int:
        return len(self.base.weights) + len(self.transport.stages.maps)

    def draw(self, rng: np.random.Generator, count: int) -> GuideDraws:
        white = self.base.sample(rng, count)
        z, log_jacobian, _ = self.transport.stages.image(white)
        return draws_at(self.task.job.density, z, self.base.log_density(white) - log_jacobian, None)

    def as_guide(self) -> FittedGuide:
        density, count = self.task.job.density, len(self.base.weights)
        covariance = "full" if count > 1 and density.dim <= _MIXED else "diagonal"
        guide = AutoTransport(density.model.continuous, self.transport, count, covariance)
        return FittedGuide(
            sampler_of(guide, density), mixture_params(guide, self.base), self.divergence
        )


def transported(task: Task) -> Iterator[Carried]:
    if transport := task.transport:
        yield Carried(task, transport, single(independent(np.zeros(transport.frame.dim))))


def transported_mixtures(task: Task) -> Iterator[Carried]:
    """Over all coordinates, or over those of the smallest sites."""
    if not (transport := task.transport):
        return
    white, dim = transport.stages.whiten(task.posterior.z), transport.frame.dim
    white = white[np.isfinite(white).all(axis=1)]
    mixed = np.arange(dim) if dim <= _MIXED else _least_gaussian(white)
    for count in _COMPONENTS:
        mixture = fit_mixture(white[:, mixed], count, correlated=dim <= _MIXED)
        if dim > _MIXED:
            locs, sds = np.zeros((count, dim)), np.ones((count, dim))
            locs[:, mixed], sds[:, mixed] = zip(
                *((c.loc, c.sd) for c in mixture.components), strict=True
            )
            mixture = Mixture(mixture.weights, tuple(map(independent, locs, sds, strict=True)))
        yield Carried(task, transport, mixture)


def _least_gaussian(white: np.ndarray) -> np.ndarray:
    """The coordinates whose squares go most with the others, or with their squares."""
    white = white[:: -(-white.size // 2**22)].clip(-4, 4)
    squares = white**2 - np.mean(white**2, axis=0)
    some = np.argsort(-squares.var(axis=0))[: 16 * _MIXED]
    ties = (squares[:, some].T @ white[:, some]) ** 2
    ties += (squares[:, some].T @ squares[:, some]) ** 2 * (1 - np.eye(len(some))) / 4
    return np.sort(some[np.argsort(-np.maximum(ties.max(axis=0), ties.max(axis=1)))[:_MIXED]])
