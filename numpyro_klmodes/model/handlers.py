"""Effect handlers shared by models and guides."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import biject_to
from numpyro.infer.initialization import init_to_uniform
from numpyro.primitives import Messenger

from ..compat.traces import scan_step, wrap_bodies
from .sites import is_latent, is_minibatch, is_stored


class all_rows(Messenger):
    """Expand every subsampled plate, so that the density is the one that SVI estimates."""

    def process_message(self, msg: dict) -> None:
        if is_minibatch(msg):
            size = msg["args"][0]
            msg["value"], msg["args"] = jnp.arange(size), (size, None)
        elif msg["type"] == "control_flow":  # which hides its plates from outer handlers
            wrap_bodies(msg, all_rows)


class key_requests(Messenger):
    """Notes whether `numpyro.prng_key()` is called."""

    seen = False

    def process_message(self, msg: dict) -> None:
        self.seen |= msg["type"] == "prng_key"


def constrained(free: Mapping, site: dict) -> Any:
    """A `substitute_fn` that maps unconstrained values onto each site's current support."""
    if not is_latent(site) or site["name"] not in free:
        return None
    step, value = scan_step(site), jnp.asarray(free[site["name"]])
    return biject_to(site["fn"].support)(value if step is None else value[step])


def stored_value(stored: Mapping, site: dict) -> Any:
    """A `substitute_fn` for params and mutable state: a copy, as state is updated in place."""
    return jax.tree.map(lambda x: x, stored.get(site["name"])) if is_stored(site) else None


def prior_or_uniform(site: dict) -> Any:
    """A `substitute_fn` that draws from the prior where there is one to draw from."""
    if not is_latent(site):
        return None
    try:
        return site["fn"](**site["kwargs"])
    except NotImplementedError:
        return init_to_uniform(site)
