"""The guide that `repair` makes of the reference's draws, where no smooth family can pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from .hierarchical import quantiles_by_sampling
from .mixture import AutoGaussianMixture


class _Kernels(dist.Distribution):
    """Equally weighted Gaussians of one shape. NumPyro's mixture would draw from every one."""

    support = constraints.real_vector
    pytree_data_fields = "locs", "scale"

    def __init__(self, locs: jax.Array, scale: jax.Array) -> None:
        self.locs, self.scale = locs, scale
        super().__init__(event_shape=locs.shape[1:])

    def sample(self, key: Any, sample_shape: tuple = ()) -> jax.Array:
        pick_key, noise_key = jax.random.split(key)
        locs = self.locs[jax.random.randint(pick_key, sample_shape, 0, len(self.locs))]
        return locs + self.scale * jax.random.normal(noise_key, locs.shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        distance2 = jnp.sum(((value[..., None, :] - self.locs) / self.scale) ** 2, axis=-1)
        log_volume = jnp.log(self.scale * np.sqrt(2 * np.pi)).sum() + np.log(len(self.locs))
        return jax.nn.logsumexp(-distance2 / 2, axis=-1) - log_volume


class AutoEnsemble(AutoGaussianMixture):
    """Many equally weighted members, each a point with a little noise, as in a deep ensemble."""

    def __init__(self, model: Callable, num_members: int) -> None:
        super().__init__(model, 1)  # so that no weights are trained
        self.num_members = num_members

    def distribution(self, start: jax.Array) -> dist.Distribution:
        locs = numpyro.param(f"{self.prefix}_locs", jnp.tile(start, (self.num_members, 1)))
        scale = numpyro.param(
            f"{self.prefix}_scale", 0 * start + 0.1, constraint=constraints.positive
        )
        return _Kernels(jnp.asarray(locs), jnp.asarray(scale))

    def quantiles(self, params: dict, quantiles: Any) -> dict[str, jax.Array]:
        """Of each entry of each latent site, from 4,000 draws."""
        return quantiles_by_sampling(self, params, quantiles)
