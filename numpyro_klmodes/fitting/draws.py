"""Draws from a guide, and what they show about its density."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..adapters.guide import Draw, FlatGuide
from ..adapters.layouts import GaussianLayout
from ..numerics.gaussian import DENSE_LIMIT, Gaussian, matched_noise
from ..numerics.keys import EXAMPLE_KEY, as_key, random_keys
from ..numerics.low_rank import low_rank, low_rank_factors
from ..posterior.starts import Starts
from ..posterior.target import Target


@dataclass(frozen=True)
class GuideDraws:
    values: dict[str, np.ndarray]
    z: np.ndarray  # NaN outside the support
    log_q: np.ndarray
    outside: dict[str, float]  # share of draws outside each site's support


@dataclass(frozen=True)
class Estimate:
    value: float
    se: float


def set_up(guide: Any, target: Target, params: Mapping | None = None) -> FlatGuide:
    """NumPyro's random start may miss a narrow support, and its errors name no site."""
    try:
        return FlatGuide(guide, target.model, params)
    except (RuntimeError, ValueError):
        rng = np.random.default_rng(0)
        z, log_p = Starts(target, rng).usable(16)  # blames a site if nothing is finite
        values = {name: value[log_p.argmax()] for name, value in target.constrain(z).items()}
    return FlatGuide(guide, target.model, params, FlatGuide.in_user_precision(values))


class GuideSampler:
    """One compiled function for any values of a guide's params."""

    def __init__(self, flat: FlatGuide, target: Target, example_params: Mapping) -> None:
        self.flat, self.target = flat, target

        def draw(key: jax.Array, params: Mapping) -> Draw:
            return flat.draw(as_key(key, for_any_sampler=flat.may_use_any_sampler), params)

        params = flat.traced_params(example_params)
        self._program = target.light_rows(draw, EXAMPLE_KEY, params)

    def draw(self, rng: np.random.Generator, params: Mapping, count: int) -> GuideDraws:
        drawn = self._program(random_keys(rng, count), self.flat.traced_params(params))
        names = self.target.model.latents
        z = np.where(drawn.inside.all(axis=1, keepdims=True), drawn.z, np.nan)
        outside = dict(zip(names, 1 - drawn.inside.mean(axis=0), strict=True))
        return GuideDraws({n: drawn.values[n] for n in names}, z, drawn.log_q, outside)

    @cached_property
    def layout(self) -> GaussianLayout | None:
        layout = GaussianLayout.of(self.flat)
        too_large = layout and layout.family == "full" and self.target.dim > DENSE_LIMIT
        return None if too_large else layout

    def shares_coordinates(self, rng: np.random.Generator) -> bool:
        """Whether the guide is a Gaussian autoguide on the model's own unconstrained scale."""
        if self.layout is None:
            return False
        # Wide, so that a support frozen at another latent's value shows.
        probe = Gaussian(np.full(self.target.dim, 0.3), np.ones(self.target.dim))
        params = write_gaussian(self.layout, probe)
        return self.as_gaussian(params, self.draw(rng, params, 64)) is not None

    def as_gaussian(self, params: Mapping, draws: GuideDraws) -> Gaussian | None:
        """The guide as a Gaussian in the model's coordinates, if its own density agrees.

        It does not where the guide froze a support that depends on another latent.
        """
        if self.flat.no_density or not np.isfinite(draws.z).all():
            return None
        if self.layout:
            gaussian: Gaussian | None = read_gaussian(self.layout, params)
        else:
            size = sum(leaf.size for leaf in jax.tree.leaves(self.flat.param_types))
            gaussian = _mean_field_of(draws) if size == 2 * self.target.dim else None
        if gaussian is None:
            return None
        error = np.abs(gaussian.log_density(draws.z[:64]) - draws.log_q[:64])
        return gaussian if np.median(error) < 1e-3 + 1e-6 * self.target.dim else None


def _mean_field_of(draws: GuideDraws) -> Gaussian | None:
    """Read a hand-written mean-field Gaussian off its log density, which is a quadratic."""
    count, dim = draws.z.shape
    if dim > DENSE_LIMIT or count < 3 * dim or not np.isfinite(draws.log_q).all():
        return None
    frame = Gaussian(draws.z.mean(axis=0), draws.z.std(axis=0))
    white = frame.whiten(draws.z[: 3 * dim + 64])
    design = np.column_stack([white, white**2, np.ones(len(white))])
    linear, square = np.linalg.lstsq(design, draws.log_q[: len(white)])[0][:-1].reshape(2, dim)
    if not np.all(square < 0):
        return None
    return Gaussian(frame.colour(-linear / square / 2), frame.root / np.sqrt(-2 * square))


def read_gaussian(layout: GaussianLayout, params: Mapping) -> Gaussian:
    loc, scale, factor = layout.read(params)
    return Gaussian(loc, scale) if factor is None else low_rank(loc, scale, factor)


def write_gaussian(
    layout: GaussianLayout, gaussian: Gaussian, *, forward: bool = False
) -> dict[str, Any]:
    """Params of the family's member nearest to `gaussian`; a diagonal one keeps the marginals."""
    if layout.family == "diagonal":
        return layout.write(gaussian.loc, gaussian.sd)
    if layout.rank:
        factors = low_rank_factors(gaussian, layout.rank, forward=forward)
        return layout.write(gaussian.loc, *factors)
    return layout.write(gaussian.loc, gaussian.dense().root)


def log_weights(target: Target, draws: GuideDraws) -> np.ndarray:
    """log p − log q at as many of the draws as the model's cost allows."""
    count = target.affordable(1e9, target.affordable(2e10, 200, 1000), len(draws.z) + 1000)
    return target.log_density(draws.z[:count]) - np.nan_to_num(draws.log_q[:count])


def mean_of(values: np.ndarray) -> Estimate:
    if not np.isfinite(values).all():
        return Estimate(-np.inf, 0.0)
    return Estimate(float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values))))


def noise_batches(target: Target, rng: np.random.Generator) -> list[np.ndarray]:
    """Independent sets of matched draws; the spread of results over them is the error."""
    least = 2 * target.dim + 16 if target.dim <= DENSE_LIMIT else 32
    size = target.affordable(1e7, least, max(least, min(1024, 2**20 // target.dim)))
    return [
        matched_noise(rng, size, target.dim) for _ in range(target.affordable(2e10 / size, 3, 12))
    ]


def gaussian_elbos(target: Target, gaussian: Gaussian, batches: list[np.ndarray]) -> np.ndarray:
    log_p = target.log_density(gaussian.colour(np.concatenate(batches)))
    return log_p.reshape(len(batches), -1).mean(axis=1) + gaussian.entropy
