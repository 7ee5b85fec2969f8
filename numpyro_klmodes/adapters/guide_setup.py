"""Private copies of guides, set up as `SVI.init` would leave them."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import UnpackTransform
from numpyro.infer import autoguide
from numpyro.infer.initialization import init_to_feasible, init_to_uniform, init_to_value
from numpyro.infer.util import transform_fn
from numpyro.primitives import Messenger

from .model import FlatModel
from .sites import is_latent

# All the state of these is in their attributes, none in closures.
PLAIN_GUIDES = (
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
)


def parts_of(guide: Any) -> Iterator[Any]:
    """The guides inside handlers and guide lists."""
    if isinstance(guide, Messenger):
        yield from parts_of(guide.fn)
    elif isinstance(guide, autoguide.AutoGuideList):
        for part in guide._guides:
            yield from parts_of(part)
    else:
        yield guide


def _detached(guide: Any) -> Any:
    if not isinstance(guide, autoguide.AutoGuide | Messenger):
        return guide
    clone = copy.copy(guide)
    for name, value in vars(guide).items():
        if name == "_guides":
            clone._guides = [_detached(part) for part in value]
        elif isinstance(guide, Messenger) and name == "fn":
            clone.fn = _detached(value)
        elif isinstance(value, dict | list):
            setattr(clone, name, copy.copy(value))
    return clone


def set_up_copy(guide: Any, model: FlatModel, init_values: Mapping | None) -> Any:
    """A copy that is safe to trace: an autoguide keeps whatever its first call gives it."""
    guide = _detached(guide)
    if getattr(guide, "prototype_trace", None) is not None:
        return guide
    is_plain = type(guide) in PLAIN_GUIDES or getattr(type(guide), "_is_plain", False)
    if is_plain and guide.init_loc_fn is init_to_uniform and not (model.fixed or init_values):
        _set_up_in_one_program(guide, model)
        return guide
    for part in parts_of(guide) if init_values else ():
        if isinstance(part, autoguide.AutoGuide):
            part.init_loc_fn = init_to_value(values=init_values)
    if not all(getattr(part, "prototype_trace", None) is not None for part in parts_of(guide)):
        handlers.seed(guide, 0)(*model.args, **model.kwargs)
    return guide


def _set_up_in_one_program(guide: Any, model: FlatModel) -> None:
    """Done eagerly, set-up compiles each operation of the model and its gradient, for seconds."""
    traced: dict[str, Any] = {}

    def prototype() -> list:
        handlers.seed(guide._setup_prototype, 0)(*model.args, **model.kwargs)
        traced["leaves"], traced["tree"] = jax.tree.flatten(guide.prototype_trace)
        return [leaf for leaf in traced["leaves"] if isinstance(leaf, jax.core.Tracer)]

    guide.init_loc_fn = init_to_feasible
    values = iter(jax.jit(prototype, compiler_options={"xla_backend_optimization_level": 0})())
    leaves = [next(values) if isinstance(x, jax.core.Tracer) else x for x in traced["leaves"]]
    trace = guide.prototype_trace = OrderedDict(jax.tree.unflatten(traced["tree"], leaves))
    guide.init_loc_fn = init_to_uniform

    def zeros(like: Any) -> jax.Array:
        return jax.device_put(np.zeros(like.shape, like.dtype))

    guide._init_locs = {name: zeros(loc) for name, loc in guide._init_locs.items()}
    if isinstance(guide, autoguide.AutoContinuous):
        use_model_order(guide)
    postprocess = guide._postprocess_fn.fn
    if isinstance(postprocess, partial) and postprocess.func == transform_fn:
        transforms = {n: biject_to(s["fn"].support) for n, s in trace.items() if is_latent(s)}
        postprocess = partial(transform_fn, transforms)
    guide._postprocess_fn = handlers.seed(postprocess, 0)


def use_model_order(guide: Any) -> None:
    """Order a flat guide's sites as an eager first call does, and not sorted, as under `jit`."""
    locs = guide._init_locs
    guide._init_locs = {name: locs[name] for name in guide.prototype_trace if name in locs}
    guide._init_latent = jnp.concatenate([jnp.ravel(loc) for loc in guide._init_locs.values()])
    shapes = {name: jnp.shape(loc) for name, loc in guide._init_locs.items()}
    unpack = partial(autoguide._unravel_dict, shape_dict=shapes)
    guide._unpack_latent = UnpackTransform(unpack, autoguide._ravel_dict_with_shape_dict)
