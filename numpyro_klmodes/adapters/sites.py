"""What the sites of a trace say about themselves."""

import math
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from numpyro.distributions import MaskedDistribution, biject_to, constraints


@dataclass(frozen=True)
class Site:
    shape: tuple[int, ...]
    dims: tuple[str | None, ...]


@dataclass(frozen=True)
class Latent(Site):
    free_shape: tuple[int, ...]
    span: slice  # where the site sits in the flat vector
    is_real: bool  # otherwise its coordinates are logarithms or logits
    is_probability: bool
    is_circular: bool
    is_partly_masked: bool

    @classmethod
    def of(cls, site: dict, start: int) -> Self:
        support, shape = site["fn"].support, jnp.shape(site["value"])
        free_shape = biject_to(support).inverse_shape(shape)
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        return cls(
            shape,
            plate_dims(site),
            free_shape,
            slice(start, start + math.prod(free_shape)),
            is_real=support in (constraints.real, constraints.ordered_vector),
            is_probability=support is constraints.unit_interval,
            is_circular=support is constraints.circular,
            is_partly_masked=_is_partly_masked(site),
        )


def is_latent(site: dict) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_data(site: dict) -> bool:
    return bool(site.get("is_observed")) and not site["infer"].get("is_auxiliary")


def _is_partly_masked(site: dict) -> bool:
    fn = site["fn"]
    while hasattr(fn, "base_dist"):
        if isinstance(fn, MaskedDistribution) and not isinstance(fn._mask, bool):
            return True
        fn = fn.base_dist
    return False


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
