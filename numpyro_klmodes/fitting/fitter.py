"""A guide's params at an optimum, and the params to start from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import effort
from ..guides.flat import FlatGuide
from ..guides.layouts import location_params
from ..guides.sampler import GuideSampler
from ..model.density import Density
from ..model.inputs import same_values
from ..model.job import Job
from ..montecarlo import Estimate, mean_of
from .svi import WINDOW, CustomLoss, ManyStarts, stacked

_BALL, _LAST_STEP = 0.2, 0.02  # the sd that a guide is dragged to, and the step size it ends on


@dataclass(frozen=True)
class Solution:
    params: dict[str, Any]
    elbo: Estimate
    means: dict[str, np.ndarray]
    losses: np.ndarray = field(default_factory=lambda: np.empty(0))
    converged: bool = True
    starts: int = 1


class Fitter:
    """What every way of fitting one guide needs."""

    def __init__(self, job: Job, flat: FlatGuide) -> None:
        self.job, self.flat = job, flat
        self.initial = {**flat.model.own_params, **flat.trainable(flat.initial_params)}
        self.sampler = GuideSampler(flat, job.density, self.initial)

    def runner(self, loss: Any, count: int) -> ManyStarts:
        return ManyStarts(self.job, self.flat, lambda _: loss, self.initial, count)

    def params_at(self, z: np.ndarray, *, last_is_own: bool = False) -> dict[str, Any]:
        """Params that centre the guide on each row; or for the last, those that it starts with."""
        params = stacked(self.initial, len(z))
        located = location_params(self.flat, z, self.job.density.constrain(z))
        moved = self._drag(params, z) if located is None else {**params, **located}
        moved = jax.tree.map(np.array, moved)
        if last_is_own:
            for new, own in zip(jax.tree.leaves(moved), jax.tree.leaves(params), strict=True):
                new[-1] = own[-1]
        return moved

    def _drag(self, params: dict, z: np.ndarray) -> dict:
        """Start a guide that has no location parameter by fitting it to a small ball."""

        def make_loss(point: jax.Array) -> CustomLoss:
            def loss(key: jax.Array, params: Mapping) -> jax.Array:
                draw = self.flat.draw(key, params)
                return draw.log_q + jnp.sum((draw.z - point) ** 2) / (2 * _BALL**2)

            return CustomLoss(loss)

        dragger = ManyStarts(self.job, self.flat, make_loss, self.initial, len(z))
        reach = np.maximum(np.abs(z).max(axis=1) / WINDOW, _LAST_STEP)
        for step_size in (reach, reach, np.full(len(z), _LAST_STEP)):
            params = dragger.advance(params, step_size, z)[1]
        return params

    def solution_at(self, params: Mapping, converged: bool, losses: Any = ()) -> Solution:
        density, elbo = self.job.density, Estimate(np.nan, np.nan)
        draws = self.sampler.draw(self.job.rng, params, effort.PLAIN_DRAWS(density))
        own = density.model.own_params
        moved = not all(same_values(params.get(name, value), value) for name, value in own.items())
        if not (self.flat.no_density or moved):
            elbo = mean_of(draws.log_weights(density))
        return Solution({**own, **params}, elbo, draws.means(), np.asarray(losses), converged)


def start_at(density: Density, default: np.ndarray, init: Mapping) -> np.ndarray:
    """The point with the constrained values `init`, and `default` at the other sites."""
    latents = density.model.latents
    if not isinstance(init, Mapping):
        raise TypeError(f"init must be a dict of values by site, not a {type(init).__name__}.")
    values = density.constrain(default[None])
    for name, value in init.items():
        if name not in latents:
            raise ValueError(f"init names {name!r}, but the latent sites are {list(latents)}.")
        try:
            values[name] = np.broadcast_to(np.asarray(value, float), latents[name].shape)[None]
        except ValueError:
            raise ValueError(
                f"init[{name!r}] has shape {np.shape(value)}; the site's is {latents[name].shape}."
            ) from None
    z, _, inside = density.unconstrain_program({n: np.asarray(v, float) for n, v in values.items()})
    start = default.copy()
    for (name, site), is_inside in zip(latents.items(), inside[0], strict=True):
        if name in init and not (is_inside and np.isfinite(z[0, site.span]).all()):
            raise ValueError(f"init[{name!r}] is outside the site's support, or on its edge.")
        start[site.span] = z[0, site.span] if name in init else default[site.span]
    return start
