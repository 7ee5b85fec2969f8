"""Private copies of guides, set up as their first call would leave them."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from numpyro import handlers
from numpyro.infer import autoguide
from numpyro.infer.initialization import init_to_uniform, init_to_value
from numpyro.primitives import Messenger

from ..compat import autoguides as private
from ..compat.autoguides import PortableGuide, SiteGuide, members_of, sites_of
from ..model.flat import FlatModel
from ..model.sites import all_rows, observed_in

_INNER = ("fn", "global_guide", "local_guide", "base_guide")  # attributes that hold a guide

# All the state of these is in their attributes, none in closures.
PLAIN_GUIDES = (
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
)
_NO_FROZEN_BOUNDS = autoguide.AutoDelta, autoguide.AutoGuideList, PortableGuide, SiteGuide


def parts_of(guide: Any) -> Iterator[Any]:
    """The guides inside handlers and guide lists."""
    if isinstance(guide, Messenger):
        yield from parts_of(guide.fn)
    elif isinstance(guide, autoguide.AutoGuideList):
        for part in members_of(guide):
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
    for inner in (*members_of(guide), *_inner(guide).values()):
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
        if isinstance(value, dict | list):
            setattr(clone, name, copy.copy(value))
    members_of(clone)[:] = map(_detached, members_of(guide))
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
        if isinstance(part, PortableGuide | SiteGuide):
            part.trains = trains
        if isinstance(part, autoguide.AutoSemiDAIS) and part.prototype_trace:
            private.expand_local_plate(part, all_rows)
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
    orders = {id(p): list(sites_of(p)) for p in flat_parts(guide)}
    if any(map(private.holds_tracers, parts)):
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
        order = private.model_order(part)
        if is_fitted and id(part) not in orders and not isinstance(part, PortableGuide):
            is_order_open |= order != sorted(order)
            order = sorted(order)
        private.use_order(part, orders.get(id(part), order))
    freezing = (part for part in random if is_fitted and not isinstance(part, _NO_FROZEN_BOUNDS))
    new_bounds = frozenset(name for part in freezing for name in sites_of(part))
    return SetUp(guide, observed, new_bounds, is_order_open)


def _call_once(guide: Any, model: FlatModel) -> None:
    is_plain = type(guide) in PLAIN_GUIDES or isinstance(guide, PortableGuide)
    if is_plain and guide.init_loc_fn is init_to_uniform and not model.fixed:
        private.set_up_in_one_program(guide, model.args, model.kwargs)
    else:
        handlers.seed(guide, 0)(*model.args, **model.kwargs)
