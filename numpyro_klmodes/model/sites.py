"""What the sites of a trace say about themselves, and the handlers that set them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from numpyro.distributions import ImproperUniform, biject_to, constraints
from numpyro.infer.initialization import init_to_uniform
from numpyro.primitives import Messenger

from ..compat.traces import layers_of, masks_of, scan_step, wrap_bodies


@dataclass(frozen=True)
class Site:
    shape: tuple[int, ...]
    dims: tuple[str | None, ...]

    @staticmethod
    def read(site: dict) -> Site:
        return Site(jnp.shape(site["value"]), plate_dims(site))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Latent(Site):
    free_shape: tuple[int, ...]
    span: slice  # where the site sits in the flat vector
    is_real: bool  # otherwise its coordinates are logarithms or logits
    is_probability: bool
    is_interval: bool
    is_ordered: bool  # so that all but its first coordinate are logarithms of gaps
    is_circular: bool
    is_partly_masked: bool
    has_proper_prior: bool

    @classmethod
    def of(cls, site: dict, start: int) -> Self:
        support, shape = base_support(site), jnp.shape(site["value"])
        free_shape, masks = biject_to(support).inverse_shape(shape), masks_of(site)
        is_flat = any(isinstance(fn, ImproperUniform) for fn in layers_of(site))
        return cls(
            shape,
            plate_dims(site),
            free_shape,
            slice(start, start + math.prod(free_shape)),
            is_real=support in (constraints.real, constraints.ordered_vector),
            is_probability=support is constraints.unit_interval,
            is_interval=isinstance(support, constraints.interval),
            is_ordered=support in (constraints.ordered_vector, constraints.positive_ordered_vector),
            is_circular=support is constraints.circular,
            is_partly_masked=any(not isinstance(mask, bool) for mask in masks),
            has_proper_prior=not (masks or is_flat),
        )

    @property
    def is_elementwise(self) -> bool:
        return self.shape == self.free_shape

    def entries(self) -> np.ndarray:
        """For each unconstrained coordinate, the flat index of the entry that it stands for."""
        indices = np.arange(math.prod(self.shape)).reshape(self.shape)
        if len(self.free_shape) == len(self.shape):  # a simplex lacks only its last entry
            return indices[tuple(map(slice, self.free_shape))].ravel()
        # A matrix: the entries under the diagonal, and then the diagonal if it is free.
        size = self.shape[-1]
        rows, columns = np.hstack([np.tril_indices(size, -1), np.diag_indices(size)])
        return indices[..., rows, columns][..., : self.free_shape[-1]].ravel()


def is_latent(site: dict) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_data(site: dict) -> bool:
    return bool(site.get("is_observed")) and not site["infer"].get("is_auxiliary")


def is_numeric(site: dict) -> bool:
    """Whether it is a deterministic site that holds an array."""
    return site["type"] == "deterministic" and hasattr(site["value"], "__float__")


def is_stored(site: dict) -> bool:
    return site["type"] in ("param", "mutable")


def is_minibatch(site: dict) -> bool:
    return site["type"] == "plate" and site["args"][1] not in (None, site["args"][0])


def observed_in(trace: dict) -> dict[str, Any]:
    """The data that went straight into a site, and not as a minibatch or through a trace."""
    return {
        name: site["value"]
        for name, site in trace.items()
        if is_data(site) and site["scale"] is None and not isinstance(site["value"], Tracer)
    }


def base_support(site: dict) -> Any:
    support = site["fn"].support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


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


def feasible_value(site: dict) -> Any:
    """A `substitute_fn` that needs no proper prior."""
    return init_to_uniform(site) if is_latent(site) and site["value"] is None else None


def prior_or_uniform(site: dict) -> Any:
    """A `substitute_fn` that draws from the prior where there is one to draw from."""
    if not is_latent(site):
        return None
    try:
        return site["fn"](**site["kwargs"])
    except NotImplementedError:
        return init_to_uniform(site)
