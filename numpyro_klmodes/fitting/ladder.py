"""Ever richer approximations to a known posterior, and the guides that express them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpyro.infer import autoguide

from ..adapters.layouts import GaussianLayout
from ..numerics.gaussian import DENSE_LIMIT, Gaussian, refit
from ..numerics.low_rank import nearest_low_rank
from ..numerics.mixture import Mixture, single
from ..posterior.pooled import Posterior
from ..posterior.target import Target
from .draws import GuideDraws, GuideSampler, set_up, write_gaussian
from .forward import mixture_of
from .mixture_guide import AutoGaussianMixture, mixture_params
from .polish import converge

_MINOR_MASS = 0.05  # a single Gaussian cannot pass if other modes hold more
_LOW_RANK_FROM = 30  # dimensions; below it a full covariance is as simple
_DRAWS_PER_DIMENSION = 25  # for each component
_MAX_COMPONENTS = 400


@dataclass(frozen=True)
class Rung:
    mixture: Mixture
    divergence: str
    kind: type | None = None  # the NumPyro autoguide that can hold a single Gaussian
    rank: int | None = None

    def draw(self, target: Target, rng: np.random.Generator, count: int) -> GuideDraws:
        z = self.mixture.sample(rng, count)
        log_q, inside = (
            self.mixture.log_density(z),
            np.ones((count, len(target.model.latents)), bool),
        )
        return GuideDraws(target.constrain(z), z, log_q, inside, lambda: self.mixture.score)

    def as_guide(self, target: Target, rng: np.random.Generator) -> tuple[GuideSampler, dict]:
        def sampler_of(guide: Any) -> GuideSampler:
            flat = set_up(guide, target)
            return GuideSampler(flat, target, flat.initial_params)

        model, components = target.model.continuous, self.mixture.components
        if self.kind is not None:
            sampler = sampler_of(self.kind(model, **({"rank": self.rank} if self.rank else {})))
            if sampler.layout and sampler.shares_coordinates(rng):
                return sampler, write_gaussian(sampler.layout, components[0])
        dense = components[0].is_dense and target.dim > 1
        covariance = "low_rank" if self.rank else "full" if dense else "diagonal"
        guide = AutoGaussianMixture(model, len(components), covariance=covariance, rank=self.rank)
        return sampler_of(guide), mixture_params(guide, self.mixture)


def _wide_axes(gaussian: Gaussian) -> int:
    """NumPyro's low-rank family can only widen a diagonal Gaussian."""
    return max(int(np.count_nonzero(gaussian.correlated().root.factors > 1)), 1)


def _ranks(best: Gaussian, own: GaussianLayout | None) -> list[int]:
    """Those of the low-rank guides worth trying: the user's own first."""
    if not best.is_dense:
        needed = _wide_axes(best)
        return sorted({own.rank, max(own.rank, needed)}) if own and own.rank else [needed]
    if own and own.family != "diagonal":
        return [own.rank] if own.rank else []
    return [round(best.dim**0.5)] if best.dim >= _LOW_RANK_FROM else []


def ladder(
    posterior: Posterior, rng: np.random.Generator, own: GaussianLayout | None
) -> Iterator[Rung]:
    """From the simplest up, beginning with the user's own family if it is Gaussian."""
    target, shares = posterior.target, posterior.masses.shares
    dim, dense = target.dim, target.dim <= DENSE_LIMIT
    shapes = [posterior.sampler.partition.shapes[mode].gaussian for mode in posterior.order]
    optima = [converge(target, rng, shape).gaussian for shape in shapes]
    if shares[0] > 1 - _MINOR_MASS:
        best = optima[0]
        if own is None or own.family == "diagonal":
            kind = type(own.guide) if own and own.family == "diagonal" else autoguide.AutoNormal
            fit = converge(target, rng, Gaussian(best.loc, best.conditional_sd))
            yield Rung(single(fit.gaussian), "reverse", kind)
        for each in _ranks(best, own):
            nearest = nearest_low_rank(best, each)
            nearest = converge(target, rng, nearest, each).gaussian if dense else nearest
            yield Rung(single(nearest), "reverse", autoguide.AutoLowRankMultivariateNormal, each)
        if dense and (dim > 1 or (own and own.family == "full")):
            yield Rung(single(best), "reverse", autoguide.AutoMultivariateNormal)
    rank = None if dense else max(map(_wide_axes, optima))
    if len(shares) > 1:
        yield _rung(shares, optima, rank, "reverse")
    # Fits to the draws keep the variance that the ELBO gives up on a skewed mode.
    if rank:
        draws = (posterior.sampler.draws_in(mode)[0] for mode in posterior.order)
        refits = [refit(each, z, len(z) / 3) for each, z in zip(optima, draws, strict=True)]
        yield _rung(shares, refits, rank, "forward")
    kind = autoguide.AutoMultivariateNormal if dense else autoguide.AutoNormal
    most = min(len(posterior.z) // (_DRAWS_PER_DIMENSION * dim), _MAX_COMPONENTS)
    for count in (len(shares) * each for each in (1, 2, 4, 8, 16)):
        if count <= max(most, len(shares)):
            yield Rung(mixture_of(posterior, count), "forward", kind if count == 1 else None)


def _rung(shares: np.ndarray, parts: list[Gaussian], rank: int | None, divergence: str) -> Rung:
    """A Gaussian for each mode, cut down to `rank` if one is given."""
    if rank:
        parts = [nearest_low_rank(part, rank, forward=divergence == "forward") for part in parts]
    kind = autoguide.AutoLowRankMultivariateNormal if rank and len(parts) == 1 else None
    return Rung(Mixture(shares, tuple(parts)), divergence, kind, rank)
