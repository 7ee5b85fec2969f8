"""The guide that `repair` makes where many units have several modes each."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from .hierarchical import quantiles_by_sampling
from .mixture import AutoGaussianMixture


class _Independent(dist.Distribution):
    """Each part gives the entries at its index."""

    support = constraints.real_vector
    pytree_data_fields = "parts", "indices"

    def __init__(self, parts: list[dist.Distribution], indices: list[np.ndarray]) -> None:
        self.parts, self.indices = parts, indices
        super().__init__(event_shape=(sum(index.size for index in indices),))

    def sample(self, key: Any, sample_shape: tuple = ()) -> jax.Array:
        value, keys = jnp.zeros(self.shape(sample_shape)), jax.random.split(key, len(self.parts))
        for part, index, own in zip(self.parts, self.indices, keys, strict=True):
            value = value.at[..., index].set(part.sample(own, sample_shape))
        return value

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        pairs = zip(self.parts, self.indices, strict=True)
        return jnp.sum(jnp.stack([part.log_prob(value[..., i]) for part, i in pairs]), axis=0)


class AutoProduct(AutoGaussianMixture):
    """A mixture of Gaussians for each unit, times one Gaussian for the other coordinates.

    A group holds units of one shape: their coordinates as (unit, entry), and their number of modes.
    SVI leaves the weights as they are.
    """

    def __init__(
        self, model: Callable, groups: Sequence[tuple[np.ndarray, int]], **gaussian: Any
    ) -> None:
        super().__init__(model, 1, **gaussian)
        self.groups = tuple(groups)

    def distribution(self, start: jax.Array) -> dist.Distribution:
        indices = [index for index, _ in self.groups]
        parts = [self._units(g, start[index], n) for g, (index, n) in enumerate(self.groups)]
        if len(rest := np.setdiff1d(np.arange(len(start)), np.hstack([*map(np.ravel, indices)]))):
            parts, indices = [*parts, super().distribution(start[rest])], [*indices, rest]
        return _Independent(parts, indices)

    def _units(self, group: int, start: jax.Array, modes: int) -> dist.Distribution:
        def param(name: str, initial: Any, constraint: Any) -> jax.Array:
            name = f"{self.prefix}_units{group}_{name}"
            return jnp.asarray(numpyro.param(name, initial, constraint=constraint))

        count, size = start.shape
        locs = param("locs", jnp.repeat(start[:, None], modes, axis=1), constraints.real)
        initial = np.tile(0.1 * np.eye(size), (count, modes, 1, 1))
        roots = param("scale_trils", initial, constraints.scaled_unit_lower_cholesky)
        weights = param("weights", np.full((count, modes), 1 / modes), constraints.simplex)
        picks = dist.Categorical(jax.lax.stop_gradient(weights))
        components = dist.MultivariateNormal(locs, scale_tril=roots)
        return dist.MixtureSameFamily(picks, components).to_event(1)

    def quantiles(self, params: dict, quantiles: Any) -> dict[str, jax.Array]:
        """Of each entry of each latent site, from 4,000 draws."""
        return quantiles_by_sampling(self, params, quantiles)
