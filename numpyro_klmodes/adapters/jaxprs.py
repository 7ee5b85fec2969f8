"""What a traced function costs, and whether it sums over mixture components."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
from jax.extend.core import Literal

from .inputs import same_values

_ASSUMED_WHILE_TRIPS = 10
_WORK_PER_OPERATION = 10


@dataclass(frozen=True)
class Cost:
    """A clock-free size for one call, so that budgets do not depend on the machine's load."""

    work: int  # array elements touched
    peak: int  # elements in the largest intermediate
    may_not_halt: bool  # an adaptive solver can run for ever on absurd inputs


def _equations(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Every equation at any depth, with the number of times it runs."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        trips = {"scan": equation.params.get("length"), "while": _ASSUMED_WHILE_TRIPS}
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _equations(inner, repeats * (trips.get(equation.primitive.name) or 1))


def live_variables(jaxpr: Any) -> set:
    """Those that the outputs depend on. Most traces of a model leave its likelihood unused."""
    live = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(equation.outvars):
            live.update(var for var in equation.invars if not isinstance(var, Literal))
    return live


def _input_dependent(jaxpr: Any) -> Any:
    """Without the work on data alone, which a batch does once, or work that nothing uses."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    varying, live, equations = set(map(id, jaxpr.invars)), live_variables(jaxpr), []
    for equation in jaxpr.eqns:
        if not (varying.isdisjoint(map(id, equation.invars)) or live.isdisjoint(equation.outvars)):
            varying.update(map(id, equation.outvars))
            equations.append(equation)
    return SimpleNamespace(eqns=equations)


def same_function(first: Any, second: Any) -> bool:
    """Whether two closed jaxprs have the same equations and the same data."""
    return same_values(first.consts, second.consts) and str(first) == str(second)


def _largest(variables: Any) -> int:
    return max((math.prod(getattr(v.aval, "shape", ())) for v in variables), default=1)


def cost_of(jaxpr: Any) -> Cost:
    work, peak, names = 1, 1, set()
    for equation, repeats in _equations(_input_dependent(jaxpr)):
        size = _largest(equation.outvars)
        touched = _largest(equation.invars) if equation.primitive.name == "dot_general" else size
        work += repeats * (max(touched, size) + _WORK_PER_OPERATION)
        peak = max(peak, size * (1 if repeats == 1 else 2))
        names.add(equation.primitive.name)
    return Cost(work, peak, "while" in names)


def component_counts(jaxpr: Any) -> set[int]:
    """Sizes of the axes that a log-sum-exp removes once per observation.

    Mixture distributions, enumerated labels and hand-written mixtures all come down to this.
    """
    counts = set()
    for equation, repeats in _equations(jaxpr):
        if equation.primitive.name == "reduce_max":
            count = _largest(equation.invars) // max(_largest(equation.outvars), 1)
        elif equation.params.get("name") == "logaddexp":
            count = 2
        else:
            continue
        if 1 < count < repeats * _largest(equation.outvars):
            counts.add(count)
    return counts
