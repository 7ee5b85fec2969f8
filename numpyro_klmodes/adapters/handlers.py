"""Effect handlers shared by models and guides."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer.initialization import init_to_uniform
from numpyro.primitives import Messenger

from .sites import is_latent


class exact_density(Messenger):
    """Make the log density the deterministic, full-data one that SVI estimates."""

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            size = msg["args"][0]
            msg["value"], msg["args"] = jnp.arange(size), (size, None)
        elif msg["type"] == "sample" and msg["name"].endswith("_log_det"):
            # `potential_energy` adds Jacobians as factors, which `scale` would multiply.
            msg["scale"] = None if msg["infer"].get("is_auxiliary") else msg["scale"]


class fixed_keys(Messenger):
    """Answer `numpyro.prng_key()` as NumPyro's own NUTS does."""

    was_asked = False

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"], self.was_asked = jax.random.key(0), True


def prior_or_uniform(site: dict) -> Any:
    """A `substitute_fn` that draws from the prior where there is one to draw from."""
    if not is_latent(site):
        return None
    try:
        return site["fn"](**site["kwargs"])
    except NotImplementedError:
        return init_to_uniform(site)
