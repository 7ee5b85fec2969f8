"""Draws from a guide, and what they show about its density."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from scipy import special

from ..adapters.guide import Draw, FlatGuide
from ..adapters.layouts import GaussianLayout
from ..numerics.gaussian import DENSE_LIMIT, Gaussian, matched_noise
from ..numerics.keys import EXAMPLE_KEY, as_key, random_keys
from ..numerics.low_rank import low_rank, low_rank_factors
from ..numerics.programs import RowProgram
from ..posterior.starts import Starts
from ..posterior.target import Target, usable

_MOMENT_ELEMENTS = 2**25  # draws times dimensions, for a guide's covariance
Score = Callable[[np.ndarray], np.ndarray]  # rows of z -> gradients of log q


@dataclass(frozen=True)
class GuideDraws:
    values: dict[str, np.ndarray]
    z: np.ndarray  # NaN outside the support, and for values that overflow
    log_q: np.ndarray  # NaN if the guide has no density
    inside: np.ndarray  # (draw, site): is the value in the site's support?
    make_score: Callable[[], Score | None]  # which may have to compile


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

        self._example = flat.traced_params(example_params)
        self._program = target.light_rows(draw, EXAMPLE_KEY, self._example)

    def draw(self, rng: np.random.Generator, params: Mapping, count: int) -> GuideDraws:
        drawn = self._program(random_keys(rng, count), self.flat.traced_params(params))
        model, z = self.target.model, usable(drawn.z, drawn.inside)
        values = {name: drawn.values[name] for name in model.latents}
        log_q = np.full(count, np.nan) if self.flat.no_density else drawn.log_q
        if model.windows.coordinates:
            z = model.windows.wrapped(z, rng)
            log_q = log_q + model.windows.log_weight(z, special.log_expit)
            values |= {
                n: v for n, v in self.target.constrain(z).items() if model.latents[n].is_real
            }
        draws = GuideDraws(values, z, log_q, drawn.inside, lambda: None)
        return replace(draws, make_score=partial(self._score, rng, params, draws))

    def _score(self, rng: np.random.Generator, params: Mapping, draws: GuideDraws) -> Score | None:
        """The guide's own; or else that of the Gaussian with its moments."""
        if gaussian := self.as_gaussian(params, draws):
            return gaussian.score
        if not self.flat.no_density and (program := self._score_program):
            given, some = self.flat.traced_params(params), np.isfinite(draws.z[:64]).all(axis=1)
            # The density may not follow from the latents alone, as with a deterministic map.
            if np.median(np.abs(program(draws.z[:64], given)[0] - draws.log_q[:64])[some]) < 0.01:
                return lambda z: program(z, given)[1]
        dim = self.target.dim
        if (count := min(20 * dim + 1000, _MOMENT_ELEMENTS // dim)) < 3 * dim:
            return None
        z = self.draw(rng, params, count).z
        z = z[np.isfinite(z).all(axis=1)]
        with suppress(np.linalg.LinAlgError):  # as for a few particles
            return Gaussian(z.mean(axis=0), np.linalg.cholesky(np.cov(z, rowvar=False))).score
        return None

    @cached_property
    def _score_program(self) -> RowProgram | None:
        model = self.target.model

        def log_q(z: jax.Array, params: Mapping) -> jax.Array:
            values = model.constrain(z)
            return self.flat.log_q(values, params) + model.unconstrain(values)[1]

        try:
            return self.target.light_rows(jax.value_and_grad(log_q), model.example, self._example)
        except (NotImplementedError, ValueError):  # a flow with no inverse, or a while loop
            return None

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
        windows = self.target.model.windows
        probe.loc[list(windows.coordinates)] = windows.centres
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
        windows, z = self.target.model.windows, draws.z[:64]
        gaussian = Gaussian(windows.wrapped(gaussian.loc), gaussian.root)
        log_q = gaussian.log_density(z) + windows.log_weight(z, special.log_expit)
        error = np.abs(log_q - draws.log_q[:64])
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
    with np.errstate(over="ignore", invalid="ignore"):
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
