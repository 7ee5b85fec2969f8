"""Draws from a guide, and what they show about its density."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from scipy import special

from ..compat.keys import EXAMPLE_KEY, as_key, random_keys
from ..effort import DENSE_LIMIT, WEIGHTED_DRAWS
from ..gaussian import Gaussian, from_root, independent
from ..gaussian.moments import moments_of
from ..model.density import Density, usable
from ..model.inputs import in_user_precision
from ..model.programs import RowProgram
from ..model.starts import Starts
from .flat import Draw, FlatGuide
from .layouts import GaussianLayout

_MOMENT_ELEMENTS = 2**25  # draws times dimensions, for a guide's covariance
Score = Callable[[np.ndarray], np.ndarray]  # rows of z -> gradients of log q
_SPOT_CHECK = 64  # draws at which a formula for log q must agree with the guide


@dataclass(frozen=True)
class GuideDraws:
    values: dict[str, np.ndarray]
    z: np.ndarray  # NaN outside the support, and for values that overflow
    log_q: np.ndarray  # NaN if the guide has no density
    inside: np.ndarray  # (draw, site): is the value in the site's support?
    make_score: Callable[[], Score | None]  # which may have to compile

    def log_weights(self, density: Density) -> np.ndarray:
        """log p − log q at as many of the draws as the model's cost allows."""
        count = WEIGHTED_DRAWS(density)
        return density.log_density(self.z[:count]) - np.nan_to_num(self.log_q[:count])

    def means(self) -> dict[str, np.ndarray]:
        return {name: value.mean(axis=0) for name, value in self.values.items()}


def set_up(guide: Any, density: Density, params: Mapping | None = None) -> FlatGuide:
    """NumPyro's random start may miss a narrow support, and its errors name no site."""
    try:
        return FlatGuide(guide, density.model, params)
    except RuntimeError, ValueError:
        rng = np.random.default_rng(0)
        z, log_p = Starts(density, rng).usable(16)  # blames a site if nothing is finite
        values = {name: value[log_p.argmax()] for name, value in density.constrain(z).items()}
    return FlatGuide(guide, density.model, params, in_user_precision(values))


class GuideSampler:
    """One compiled function for any values of a guide's params."""

    def __init__(self, flat: FlatGuide, density: Density, example_params: Mapping) -> None:
        self.flat, self.density, self.layout = flat, density, GaussianLayout.of(flat)

        def draw(key: jax.Array, params: Mapping) -> Draw:
            return flat.draw(as_key(key, for_any_sampler=flat.may_use_any_sampler), params)

        self._example = flat.traced_params(example_params)
        self._program = density.light_rows(draw, EXAMPLE_KEY, self._example)

    def draw(self, rng: np.random.Generator, params: Mapping, count: int) -> GuideDraws:
        drawn = self._program(random_keys(rng, count), self.flat.traced_params(params))
        model, z = self.density.model, usable(drawn.z, drawn.inside)
        values = {name: drawn.values[name] for name in model.latents}
        log_q = np.full(count, np.nan) if self.flat.no_density else drawn.log_q
        if model.windows.coordinates:
            z = model.windows.wrapped(z, rng)
            log_q = log_q + model.windows.log_weight(z, special.log_expit)
            values |= {
                n: v for n, v in self.density.constrain(z).items() if model.latents[n].is_real
            }
        draws = GuideDraws(values, z, log_q, drawn.inside, lambda: None)
        return replace(draws, make_score=partial(self._score, rng, params, draws))

    def _score(self, rng: np.random.Generator, params: Mapping, draws: GuideDraws) -> Score | None:
        """The guide's own; or else that of the Gaussian with its moments."""
        if gaussian := self.as_gaussian(params, draws):
            return gaussian.score
        if not self.flat.no_density and (program := self._score_program):
            given, spot = self.flat.traced_params(params), draws.z[:_SPOT_CHECK]
            error = np.abs(program(spot, given)[0] - draws.log_q[:_SPOT_CHECK])
            # The density may not follow from the latents alone, as with a deterministic map.
            if np.median(error[np.isfinite(spot).all(axis=1)]) < 0.01:
                return lambda z: program(z, given)[1]
        dim = self.density.dim
        if (count := min(20 * dim + 1000, _MOMENT_ELEMENTS // dim)) < 3 * dim:
            return None
        z = self.draw(rng, params, count).z
        z = z[np.isfinite(z).all(axis=1)]
        with suppress(np.linalg.LinAlgError):  # as for a few particles
            return from_root(z.mean(axis=0), np.linalg.cholesky(np.cov(z, rowvar=False))).score
        return None

    @cached_property
    def _score_program(self) -> RowProgram | None:
        model = self.density.model

        def log_q(z: jax.Array, params: Mapping) -> jax.Array:
            values = model.constrain(z)
            return self.flat.log_q(values, params) + model.unconstrain(values)[1]

        try:
            return self.density.light_rows(jax.value_and_grad(log_q), model.example, self._example)
        except NotImplementedError, ValueError:  # a flow with no inverse, or a while loop
            return None

    def shared_layout(self, rng: np.random.Generator) -> GaussianLayout | None:
        """That of a Gaussian autoguide, if it is on the model's own unconstrained scale."""
        if self.layout is None:
            return None
        # Wide, so that a support frozen at another latent's value shows.
        probe = independent(np.full(self.density.dim, 0.3))
        windows = self.density.model.windows
        probe.loc[list(windows.coordinates)] = windows.centres
        params = self.layout.write(probe)
        draws = self.draw(rng, params, _SPOT_CHECK)
        return self.layout if self.as_gaussian(params, draws) else None

    def as_gaussian(self, params: Mapping, draws: GuideDraws) -> Gaussian | None:
        """The guide as a Gaussian in the model's coordinates, if its own density agrees.

        It does not where the guide froze a support that depends on another latent.
        """
        if self.flat.no_density or not np.isfinite(draws.z).all():
            return None
        if self.layout:
            gaussian: Gaussian | None = self.layout.read(params)
        else:
            size = sum(leaf.size for leaf in jax.tree.leaves(self.flat.param_types))
            gaussian = _mean_field_of(draws) if size == 2 * self.density.dim else None
        if gaussian is None:
            return None
        windows, z = self.density.model.windows, draws.z[:_SPOT_CHECK]
        gaussian = gaussian.at(windows.wrapped(gaussian.loc))
        log_q = gaussian.log_density(z) + windows.log_weight(z, special.log_expit)
        error = np.abs(log_q - draws.log_q[:_SPOT_CHECK])
        return gaussian if np.median(error) < 1e-3 + 1e-6 * self.density.dim else None


def _mean_field_of(draws: GuideDraws) -> Gaussian | None:
    """Read a hand-written mean-field Gaussian off its log density, which is a quadratic."""
    count, dim = draws.z.shape
    if dim > DENSE_LIMIT or count < 3 * dim or not np.isfinite(draws.log_q).all():
        return None
    frame = moments_of(draws.z, correlated=False)
    white = frame.whiten(draws.z[: 3 * dim + _SPOT_CHECK])
    design = np.column_stack([white, white**2, np.ones(len(white))])
    linear, square = np.linalg.lstsq(design, draws.log_q[: len(white)])[0][:-1].reshape(2, dim)
    if not np.all(square < 0):
        return None
    return independent(frame.colour(-linear / square / 2), frame.sd / np.sqrt(-2 * square))
