"""What a traced function costs, what it reads, and the axes that it sums over."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

_ASSUMED_WHILE_TRIPS = 10  # which no trace shows
_WORK_PER_OPERATION, _WORK_PER_CALLBACK = 10, 30_000  # their overhead, in elements


@dataclass(frozen=True)
class Cost:
    """A clock-free size for one call, so that budgets do not depend on the machine's load."""

    work: int  # array elements touched
    peak: int  # elements in the largest intermediate
    may_not_halt: bool  # an adaptive solver can run for ever on absurd inputs


def all_equations(jaxpr: Any, repeats: int = 1, branches: bool = True) -> Iterator[tuple[Any, int]]:
    """Every equation at any depth, with the number of times it runs."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        trips = {"scan": equation.params.get("length"), "while": _ASSUMED_WHILE_TRIPS}
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns") and (branches or equation.primitive.name != "cond"):
                times = repeats * (trips.get(equation.primitive.name) or 1)
                yield from all_equations(inner, times, branches)


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def is_needed(equation: Any, live: set) -> bool:
    """A write to a mutable array has no output that leads to the later read."""
    return not live.isdisjoint(equation.outvars) or any(is_ref(v.aval) for v in equation.invars)


def live_variables(jaxpr: Any, outputs: Sequence | None = None) -> set:
    """Those that the outputs depend on. Most traces of a model leave its likelihood unused."""
    outputs = jaxpr.outvars if outputs is None else outputs
    live = {var for var in outputs if not isinstance(var, Literal)}
    for equation in reversed(jaxpr.eqns):
        if is_needed(equation, live):
            live.update(var for var in equation.invars if not isinstance(var, Literal))
    return live


def inputs_read(jaxpr: Any, outputs: slice, examples: tuple) -> Any:
    """For each leaf of `examples`, whether it reaches the outputs. This sees inside loops."""
    wanted = np.zeros(len(jaxpr.out_avals), bool)
    wanted[outputs] = True
    structure = jax.tree.structure(examples)
    return jax.tree.unflatten(structure, dce_jaxpr(jaxpr.jaxpr, wanted.tolist())[1])


def pruned(function: Callable, *examples: Any) -> Callable:
    """Traced now, and without the work that its results do not need."""
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)[0]

    def call(*args: Any) -> Any:
        given = map(jax.numpy.asarray, jax.tree.leaves(args))
        results = jax.core.eval_jaxpr(jaxpr, traced.consts, *given)
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    return call


def _calls_back(equation: Any) -> bool:
    return equation.primitive.name in ("pure_callback", "io_callback")


def resists_batching(jaxpr: Any) -> bool:
    """Callbacks and mutable arrays fail under `vmap`, or fail a whole batch for one row."""
    return any(
        _calls_back(equation) or any(is_ref(var.aval) for var in equation.invars)
        for equation, _ in all_equations(jaxpr)
    )


def input_dependent(jaxpr: Any) -> Any:
    """Without the work on data alone, which a batch does once, or work that nothing uses."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    varying, live, equations = set(map(id, jaxpr.invars)), live_variables(jaxpr), []
    for equation in jaxpr.eqns:
        if is_needed(equation, live) and not varying.isdisjoint(map(id, equation.invars)):
            written = [var for var in equation.invars if is_ref(var.aval)]
            varying.update(map(id, [*equation.outvars, *written]))
            equations.append(equation)
    return SimpleNamespace(eqns=equations)


def largest(variables: Any) -> int:
    return max((math.prod(getattr(v.aval, "shape", ())) for v in variables), default=1)


def cost_of(jaxpr: Any) -> Cost:
    work, peak, names = 1, 1, set()
    for equation, repeats in all_equations(input_dependent(jaxpr)):
        size = largest(equation.outvars)
        touched = largest(equation.invars) if equation.primitive.name == "dot_general" else size
        work += repeats * (max(touched, size) + _WORK_PER_OPERATION)
        peak = max(peak, size * (1 if repeats == 1 else 2))
        names.add(equation.primitive.name)
    always = all_equations(input_dependent(jaxpr), branches=False)  # not a solver's error handler
    work += _WORK_PER_CALLBACK * sum(n for e, n in always if _calls_back(e))
    return Cost(work, peak, "while" in names)


def custom_name(equation: Any) -> str | None:
    """Of the function that it calls, if that has a derivative rule of its own."""
    inner = equation.params.get("call_jaxpr")
    return inner and getattr(inner, "jaxpr", inner).debug_info.func_name


def _adds_two_components(equation: Any) -> bool:
    """A `logaddexp` of two arrays; that of a softplus has a scalar."""
    return custom_name(equation) == "logaddexp" and all(v.aval.shape for v in equation.invars)


def component_counts(jaxpr: Any) -> set[int]:
    """Sizes of the axes that a log-sum-exp removes once per observation.

    Mixture distributions, enumerated labels and hand-written mixtures all come down to this.
    """
    counts = set()
    for equation, repeats in all_equations(jaxpr):
        if equation.primitive.name == "reduce_max":
            count = largest(equation.invars) // max(largest(equation.outvars), 1)
        elif _adds_two_components(equation):
            count = 2
        else:
            continue
        if 1 < count < repeats * largest(equation.outvars):
            counts.add(count)
    return counts


def summed_counts(jaxpr: Any) -> set[int]:
    """Sizes of the axes that a sum or a matrix product removes once per observation."""
    counts = set()
    for equation, repeats in all_equations(input_dependent(jaxpr)):
        if equation.primitive.name == "dot_general":
            axes = equation.params["dimension_numbers"][0][0]
        else:
            axes = equation.params["axes"] if equation.primitive.name == "reduce_sum" else ()
        sizes = {equation.invars[0].aval.shape[axis] for axis in axes}
        counts |= {size for size in sizes if 1 < size < repeats * largest(equation.outvars)}
    return counts


def outer_products(jaxpr: Any) -> set[tuple[int, int]]:
    """The sizes of two latent arrays whose product has an entry for each pair of theirs."""
    found, equations = set(), input_dependent(jaxpr).eqns
    latent = {id(var) for equation in equations for var in equation.outvars}
    for equation in equations:
        operands = [var for var in equation.invars if id(var) in latent]
        is_product = equation.primitive.name in ("mul", "dot_general")
        if (is_product or equation.params.get("name") == "outer") and len(operands) == 2:
            first, second = (largest([var]) for var in operands)
            if min(first, second) > 1 and first * second == largest(equation.outvars):
                found.add((first, second))
    return found


def is_periodic(jaxpr: Any) -> bool:
    """Whether it has a periodic function at all."""
    return any(e.primitive.name in ("rem", "sin", "cos") for e, _ in all_equations(jaxpr))


def is_sharded(value: Any) -> bool:
    return (
        isinstance(value, jax.Array)
        and not is_ref(jax.typeof(value))
        and len(value.sharding.device_set) > 1
    )


def mesh_of(jaxpr: Any) -> Any:
    """The one over which the user has spread the data or the work, if any."""
    shardings = [const.sharding for const in jaxpr.consts if is_sharded(const)]
    constraints = (e for e, _ in all_equations(jaxpr) if e.primitive.name == "sharding_constraint")
    shardings += (equation.params["sharding"] for equation in constraints)
    meshes = (getattr(sharding, "mesh", None) for sharding in shardings)
    return next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)), None)
