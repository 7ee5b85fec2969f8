"""The guide that `repair` makes of a transport."""

from collections.abc import Callable
from typing import Any

import jax
import numpyro.distributions as dist

from ..transport.stages import Transport
from .hierarchical import quantiles_by_sampling
from .mixture import AutoGaussianMixture
from .transforms import Staged


class AutoTransport(AutoGaussianMixture):
    """A Gaussian or a mixture, carried onto the latents by a fixed map that was fitted to draws.

    Its params are the mixture's. The map belongs to the data that it was fitted to.
    """

    def __init__(
        self, model: Callable, transport: Transport, num_components: int, covariance: str
    ) -> None:
        super().__init__(model, num_components, covariance=covariance, init_scale=1.0)
        self.transport = transport

    def distribution(self, start: jax.Array) -> dist.TransformedDistribution:
        return dist.TransformedDistribution(
            super().distribution(0 * start), Staged(self.transport.stages)
        )

    def quantiles(self, params: dict, quantiles: Any) -> dict[str, jax.Array]:
        """Of each entry of each latent site, from 4,000 draws."""
        return quantiles_by_sampling(self, params, quantiles)
