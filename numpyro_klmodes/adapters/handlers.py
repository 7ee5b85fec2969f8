"""Effect handlers and trace readers shared by models and guides."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import MaskedDistribution
from numpyro.infer.initialization import init_to_uniform
from numpyro.primitives import Messenger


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

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


def is_latent(site: dict) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_data(site: dict) -> bool:
    return bool(site.get("is_observed")) and not site["infer"].get("is_auxiliary")


def is_partly_masked(site: dict) -> bool:
    fn = site["fn"]
    while hasattr(fn, "base_dist"):
        if isinstance(fn, MaskedDistribution) and not isinstance(fn._mask, bool):
            return True
        fn = fn.base_dist
    return False


def prior_or_uniform(site: dict) -> Any:
    """A `substitute_fn` that draws from the prior where there is one to draw from."""
    if not is_latent(site):
        return None
    try:
        return site["fn"](**site["kwargs"])
    except NotImplementedError:
        return init_to_uniform(site)


def plate_dims(site: dict) -> tuple[str | None, ...]:
    """The name of each axis of a site's value, where a plate or `event_dims` gives one."""
    shape = jnp.shape(site["value"])
    event_dim = site["fn"].event_dim if site["type"] == "sample" else 0
    names: list[str | None] = [None] * len(shape)
    for frame in site.get("cond_indep_stack", ()):
        axis = len(shape) - event_dim + (frame.dim or 0)
        if frame.dim is not None and axis >= 0 and shape[axis] == frame.size:
            names[axis] = frame.name
    event_names = site.get("infer", {}).get("event_dims", ())
    if 0 < len(event_names) <= len(shape):
        names[-len(event_names) :] = event_names
    return tuple(names)
