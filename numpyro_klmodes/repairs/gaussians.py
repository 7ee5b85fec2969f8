"""Gaussians and their mixtures as candidates for a repair."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpyro.infer import autoguide

from ..fitting.forward import mixture_of
from ..gaussian import Gaussian
from ..gaussian.converge import converge, converge_at_rank
from ..gaussian.low_rank import nearest_low_rank, rank_needed
from ..gaussian.mixture import Mixture, single
from ..gaussian.moments import refit
from ..guides.fitted import FittedGuide
from ..guides.layouts import Family
from ..guides.mixture import AutoGaussianMixture, mixture_params
from ..guides.sampler import GuideDraws
from .base import Task, draws_at, sampler_of

_LOW_RANK_FROM = 30  # dimensions; below it a full covariance is as simple
_DRAWS_PER_DIMENSION = 25  # for each component
_COMPONENTS_PER_MODE, _MAX_COMPONENTS = (2, 4, 8, 16), 400  # to try in turn; in all
_AUTOGUIDES = {
    "diagonal": autoguide.AutoNormal,
    "low_rank": autoguide.AutoLowRankMultivariateNormal,
    "full": autoguide.AutoMultivariateNormal,
}


class Gaussians(NamedTuple):
    task: Task
    mixture: Mixture
    divergence: str
    family: Family
    rank: int | None = None

    @property
    def size(self) -> int:
        return len(self.mixture.weights)

    def draw(self, rng: np.random.Generator, count: int) -> GuideDraws:
        z = self.mixture.sample(rng, count)
        return draws_at(self.task.job.density, z, self.mixture.log_density(z), self.mixture.score)

    def as_guide(self) -> FittedGuide:
        """NumPyro's own autoguide where that can hold it, which takes fixed bounds."""
        job, own, model = self.task.job, self.task.own, self.task.job.density.model.continuous
        if self.size == 1:
            is_own = own is not None and own.family == self.family == "diagonal"
            kind = type(own.guide) if own and is_own else _AUTOGUIDES[self.family]
            sampler = sampler_of(
                kind(model, **({"rank": self.rank} if self.rank else {})), job.density
            )
            if layout := sampler.shared_layout(job.rng):
                return FittedGuide(sampler, layout.write(*self.mixture.components), self.divergence)
        covariance = self.family if job.density.dim > 1 else "diagonal"
        guide = AutoGaussianMixture(model, self.size, covariance=covariance, rank=self.rank)
        return FittedGuide(
            sampler_of(guide, job.density), mixture_params(guide, self.mixture), self.divergence
        )


def mean_field(task: Task) -> Iterator[Gaussians]:
    if task.own is None or task.own.family == "diagonal":
        fit = converge(task.job.density, task.job.rng, task.optima[0].mean_field())
        yield Gaussians(task, single(fit.gaussian), "reverse", "diagonal")


def low_rank(task: Task) -> Iterator[Gaussians]:
    """Of the user's own rank first."""
    best, own = task.optima[0], task.own
    ranks = {own.rank} if own and own.rank else set()
    if needed := rank_needed(best):
        ranks.add(max([needed, *ranks]))
    elif (own is None or own.family == "diagonal") and best.dim >= _LOW_RANK_FROM:
        ranks.add(round(best.dim**0.5))
    for rank in sorted(ranks):
        optimum = converge_at_rank(task.job.density, task.job.rng, best, rank)
        yield Gaussians(task, single(optimum), "reverse", "low_rank", rank)


def full_rank(task: Task) -> Iterator[Gaussians]:
    best, is_own = task.optima[0], task.own is not None and task.own.family == "full"
    if not rank_needed(best) and (best.dim > 1 or is_own):
        yield Gaussians(task, single(best), "reverse", "full")


def one_per_mode(task: Task) -> Iterator[Gaussians]:
    if len(task.optima) > 1:
        yield _by_mode(task, task.optima, "reverse")


def fitted_to_draws(task: Task) -> Iterator[Gaussians]:
    """These keep the variance that the ELBO gives up on a skewed mode."""
    posterior, modes, is_large = task.posterior, len(task.optima), rank_needed(task.optima[0])
    if is_large:
        pairs = zip(task.optima, posterior.modes, strict=True)
        yield _by_mode(task, [refit(optimum, mode.z) for optimum, mode in pairs], "forward")
    yield _mixture(task, modes)


def mixtures(task: Task) -> Iterator[Gaussians]:
    posterior = task.posterior
    most = min(len(posterior.z) // (_DRAWS_PER_DIMENSION * posterior.density.dim), _MAX_COMPONENTS)
    for count in (len(task.optima) * each for each in _COMPONENTS_PER_MODE):
        if count <= most:
            yield _mixture(task, count)


def _mixture(task: Task, count: int) -> Gaussians:
    family: Family = "diagonal" if rank_needed(task.optima[0]) else "full"
    return Gaussians(task, mixture_of(task.posterior, count), "forward", family)


def _by_mode(task: Task, parts: list[Gaussian], divergence: str) -> Gaussians:
    """Cut down to one rank, if they are too large for a full covariance."""
    if rank := max(rank_needed(optimum) or 0 for optimum in task.optima):
        parts = [nearest_low_rank(part, rank, forward=divergence == "forward") for part in parts]
    mixture = Mixture(task.posterior.masses.shares, tuple(parts))
    return Gaussians(task, mixture, divergence, "low_rank" if rank else "full", rank or None)
