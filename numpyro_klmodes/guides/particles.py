"""The result of SteinVI as one guide: an equal mixture over its particles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from ..compat.traces import is_stein_result
from ..model.flat import FlatModel
from .flat import FlatGuide


def _axes(tree: Any) -> int:
    return sum(leaf.ndim for leaf in jax.tree.leaves(tree))


def with_particles(guide: Callable, model: FlatModel, result: Any) -> Callable:
    """The guide; or for a result of SteinVI, one that draws as `MixtureGuidePredictive` does."""
    if not is_stein_result(result):
        return guide
    params = result.params
    flat = FlatGuide(guide, model, params)
    own = {name: params[name] for name in flat.param_types if name in params}
    stacked = {
        name: value for name, value in own.items() if _axes(value) > _axes(flat.param_types[name])
    }
    if len(own) < len(flat.param_types) or not stacked:
        raise ValueError("params has no particles for this guide. Pass SteinVI's own `guide`.")
    count = len(jax.tree.leaves(stacked)[0])

    def SteinVI(*args: Any, **kwargs: Any) -> None:  # the name is that of the report
        choice = dist.Categorical(logits=np.zeros(count))
        index = numpyro.sample("_particle", choice, infer={"is_auxiliary": True})
        one = jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stacked)
        with handlers.block(hide_fn=lambda site: site["type"] == "param"):
            handlers.substitute(flat.guide, {**own, **one})(*args, **kwargs)

    return SteinVI
