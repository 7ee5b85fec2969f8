"""Private copies of guides, set up as their first call would leave them."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType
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

from .handlers import all_rows
from .model import FlatModel
from .sites import is_latent, observed_in

_INNER = ("fn", "global_guide", "local_guide", "base_guide")  # attributes that hold a guide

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


def _inner(guide: Any) -> dict[str, Any]:
    """The guides that this one calls, by the name of the attribute or variable that holds each."""
    if isinstance(guide, autoguide.AutoGuide | Messenger):
        return {name: value for name, value in vars(guide).items() if name in _INNER}
    held = getattr(guide, "__dict__", {})
    if inspect.isfunction(guide):
        with suppress(ValueError):  # a variable that is not yet assigned
            variables = inspect.getclosurevars(guide)
            held = {**variables.globals, **variables.nonlocals}
    return {name: value for name, value in held.items() if isinstance(value, autoguide.AutoGuide)}


def _autoguides_in(guide: Any) -> Iterator[autoguide.AutoGuide]:
    """Lists and inner guides included."""
    if isinstance(guide, autoguide.AutoGuide):
        yield guide
    listed = guide._guides if isinstance(guide, autoguide.AutoGuideList) else ()
    for inner in (*listed, *_inner(guide).values()):
        yield from _autoguides_in(inner)


def flat_parts(guide: Any) -> list[autoguide.AutoContinuous]:
    """Those that hold all their sites in one vector, and have been called."""
    flat = (part for part in _autoguides_in(guide) if isinstance(part, autoguide.AutoContinuous))
    return [part for part in flat if part.prototype_trace is not None]


def _detached(guide: Any) -> Any:
    inner = {name: _detached(value) for name, value in _inner(guide).items()}
    if not (inner or isinstance(guide, autoguide.AutoGuide)):
        return guide
    if inspect.isfunction(guide):
        return _rebound(guide, inner)
    clone = copy.copy(guide)
    for name, value in vars(guide).items():
        if name == "_guides":
            clone._guides = list(map(_detached, value))
        elif isinstance(value, dict | list):
            setattr(clone, name, copy.copy(value))
    vars(clone).update(inner)
    return clone


def _rebound(function: Any, values: dict[str, Any]) -> Any:
    """A copy of a function that sees these values for its free and global variables."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(values[name]) if name in values else cell for name, cell in cells)
    clone = FunctionType(code, function.__globals__ | values, None, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def without_minibatches(guide: Any, *, trains: bool) -> Any:
    """A copy that draws every row. Unless it `trains`, it skips work that only training needs."""
    guide = _detached(guide)
    for part in _autoguides_in(guide):
        part._trains = trains
        if isinstance(part, autoguide.AutoSemiDAIS) and part.prototype_trace:
            # It keeps its own minibatch size.
            name, size, _ = part._local_plate
            part._local_plate, part.local_model = (name, size, size), all_rows(part.local_model)
            part.local_guide = part.local_guide and all_rows(part.local_guide)
    return all_rows(guide)


@dataclass(frozen=True)
class SetUp:
    """A private copy of a guide, and what its first call decided."""

    guide: Any
    observed: dict[str, Any]  # the data of that call, if it was the user's
    new_bounds: frozenset[str]  # sites whose support was frozen here, at a random start
    is_order_open: bool  # another first call would put a flat guide's sites in another order


def set_up_copy(
    guide: Any, model: FlatModel, init_values: Mapping | None, *, is_fitted: bool
) -> SetUp:
    """A copy that is safe to trace: an autoguide keeps whatever its first call gives it.

    A new guide object that `is_fitted` elsewhere is set up as `Predictive` would do it.
    """
    guide = _detached(guide)
    parts = list(_autoguides_in(guide))
    orders = {id(p): list(p._init_locs) for p in flat_parts(guide)}
    if any(map(_holds_tracers, parts)):
        for part in parts:
            part.prototype_trace = None
    fresh = [part for part in parts if part.prototype_trace is None]
    observed = {} if fresh or not parts else observed_in(parts[0].prototype_trace)
    random = [p for p in fresh if getattr(p.init_loc_fn, "func", None) is not init_to_value]
    if fresh or not all(isinstance(part, autoguide.AutoGuide) for part in parts_of(guide)):
        for part in fresh if init_values else ():
            part.init_loc_fn = init_to_value(values=init_values)
        _call_once(guide, model)
    is_order_open = False
    for part in (p for p in flat_parts(guide) if p in fresh):
        order = model_order(part)
        if is_fitted and id(part) not in orders and not getattr(part, "_is_portable", False):
            is_order_open |= order != sorted(order)
            order = sorted(order)
        use_order(part, orders.get(id(part), order))
    freezing = (part for part in random if is_fitted and not _recomputes_bounds(part))
    new_bounds = frozenset(name for part in freezing for name in getattr(part, "_init_locs", ()))
    return SetUp(guide, observed, new_bounds, is_order_open)


def _call_once(guide: Any, model: FlatModel) -> None:
    is_plain = type(guide) in PLAIN_GUIDES or getattr(type(guide), "_is_plain", False)
    if is_plain and guide.init_loc_fn is init_to_uniform and not model.fixed:
        _set_up_in_one_program(guide, model)
    else:
        handlers.seed(guide, 0)(*model.args, **model.kwargs)


def _recomputes_bounds(guide: autoguide.AutoGuide) -> bool:
    has_none = isinstance(guide, autoguide.AutoDelta | autoguide.AutoGuideList)
    return has_none or getattr(guide, "_is_portable", False)


def _holds_tracers(guide: autoguide.AutoGuide) -> bool:
    """As it does after a first call under `jit` or `vmap`."""
    kept = guide.prototype_trace, getattr(guide, "_init_locs", None)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(kept))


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
    postprocess = guide._postprocess_fn.fn
    if isinstance(postprocess, partial) and postprocess.func == transform_fn:
        transforms = {n: biject_to(s["fn"].support) for n, s in trace.items() if is_latent(s)}
        postprocess = partial(transform_fn, transforms)
    guide._postprocess_fn = handlers.seed(postprocess, 0)


def model_order(guide: autoguide.AutoContinuous) -> list[str]:
    """The order that an eager first call gives a flat guide. One under a trace sorts the sites."""
    return [name for name in guide.prototype_trace if name in guide._init_locs]


def use_order(guide: autoguide.AutoContinuous, names: list[str]) -> None:
    guide._init_locs = {name: guide._init_locs[name] for name in names}
    guide._init_latent = jnp.concatenate([jnp.ravel(loc) for loc in guide._init_locs.values()])
    shapes = {name: jnp.shape(loc) for name, loc in guide._init_locs.items()}
    unpack = partial(autoguide._unravel_dict, shape_dict=shapes)
    guide._unpack_latent = UnpackTransform(unpack, autoguide._ravel_dict_with_shape_dict)
