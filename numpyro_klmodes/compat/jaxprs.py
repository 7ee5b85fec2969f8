"""What a traced function costs, what it reads, and the axes that it sums over."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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


def _equations(jaxpr: Any, repeats: int = 1, branches: bool = True) -> Iterator[tuple[Any, int]]:
    """Every equation at any depth, with the number of times it runs."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        trips = {"scan": equation.params.get("length"), "while": _ASSUMED_WHILE_TRIPS}
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns") and (branches or equation.primitive.name != "cond"):
                times = repeats * (trips.get(equation.primitive.name) or 1)
                yield from _equations(inner, times, branches)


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
        for equation, _ in _equations(jaxpr)
    )


def _input_dependent(jaxpr: Any) -> Any:
    """Without the work on data alone, which a batch does once, or work that nothing uses."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    varying, live, equations = set(map(id, jaxpr.invars)), live_variables(jaxpr), []
    for equation in jaxpr.eqns:
        if is_needed(equation, live) and not varying.isdisjoint(map(id, equation.invars)):
            written = [var for var in equation.invars if is_ref(var.aval)]
            varying.update(map(id, [*equation.outvars, *written]))
            equations.append(equation)
    return SimpleNamespace(eqns=equations)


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
    always = _equations(_input_dependent(jaxpr), branches=False)  # not a solver's error handler
    work += _WORK_PER_CALLBACK * sum(n for e, n in always if _calls_back(e))
    return Cost(work, peak, "while" in names)


def _custom_name(equation: Any) -> str | None:
    """Of the function that it calls, if that has a derivative rule of its own."""
    inner = equation.params.get("call_jaxpr")
    return inner and getattr(inner, "jaxpr", inner).debug_info.func_name


def _adds_two_components(equation: Any) -> bool:
    """A `logaddexp` of two arrays; that of a softplus has a scalar."""
    return _custom_name(equation) == "logaddexp" and all(v.aval.shape for v in equation.invars)


def component_counts(jaxpr: Any) -> set[int]:
    """Sizes of the axes that a log-sum-exp removes once per observation.

    Mixture distributions, enumerated labels and hand-written mixtures all come down to this.
    """
    counts = set()
    for equation, repeats in _equations(jaxpr):
        if equation.primitive.name == "reduce_max":
            count = _largest(equation.invars) // max(_largest(equation.outvars), 1)
        elif _adds_two_components(equation):
            count = 2
        else:
            continue
        if 1 < count < repeats * _largest(equation.outvars):
            counts.add(count)
    return counts


def summed_counts(jaxpr: Any) -> set[int]:
    """Sizes of the axes that a sum or a matrix product removes once per observation."""
    counts = set()
    for equation, repeats in _equations(_input_dependent(jaxpr)):
        if equation.primitive.name == "dot_general":
            axes = equation.params["dimension_numbers"][0][0]
        else:
            axes = equation.params["axes"] if equation.primitive.name == "reduce_sum" else ()
        sizes = {equation.invars[0].aval.shape[axis] for axis in axes}
        counts |= {size for size in sizes if 1 < size < repeats * _largest(equation.outvars)}
    return counts


def _without_jit(jaxpr: Any, *args: Any) -> list:
    """Evaluates it, so that what a jitted function does is traced in line."""
    inner = jaxpr.jaxpr
    values = dict(zip([*inner.constvars, *inner.invars], [*jaxpr.consts, *args], strict=True))

    def read(variables: Sequence) -> list:
        return [var.val if isinstance(var, Literal) else values[var] for var in variables]

    for equation in inner.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name == "jit":
            outputs = _without_jit(equation.params["jaxpr"], *inputs)
        else:
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(inner.outvars)


def _may_fork(equation: Any) -> bool:
    is_maximum = equation.primitive.name == "reduce_max"
    return is_maximum or _custom_name(equation) in ("logaddexp", "_logsumexp_impl")


def branches_of(jaxpr: Any, most: int) -> Callable | None:
    """A function of the same inputs that gives the terms of each log-sum-exp, by component.

    It leaves out one that is taken for more than `most` entries, as for each observation.
    """
    jitted = SimpleNamespace(eqns=[e for e in jaxpr.eqns if e.primitive.name == "jit"])
    if any(_may_fork(equation) for equation, _ in _equations(jitted)):
        jaxpr = jax.make_jaxpr(partial(_without_jit, jaxpr))(*jaxpr.in_avals)
    forks, equations = list[tuple[Any, tuple]](), _input_dependent(jaxpr).eqns
    varying = {id(var) for equation in equations for var in equation.outvars}
    for equation in filter(_may_fork, equations):
        if _largest(equation.outvars) > most or id(equation.invars[0]) not in varying:
            continue
        if _custom_name(equation) != "logaddexp":
            inner = _equations(SimpleNamespace(eqns=[equation]))
            maximum = next(each for each, _ in inner if each.primitive.name == "reduce_max")
            forks.append((equation.invars[0], maximum.params["axes"]))
        elif id(equation.invars[1]) in varying:  # or it is a softplus
            forks += [(var, ()) for var in equation.invars]
    live = live_variables(jaxpr.jaxpr, outputs := [var for var, _ in forks])
    needed = [equation for equation in jaxpr.jaxpr.eqns if is_needed(equation, live)]

    def terms(*args: Any) -> jax.Array:
        part = jaxpr.jaxpr.replace(outvars=outputs, eqns=needed)
        values = jax.core.eval_jaxpr(part, jaxpr.consts, *map(jax.numpy.asarray, args))
        sums = (
            value.sum(tuple(set(range(value.ndim)) - set(axes)))
            for value, (_, axes) in zip(values, forks, strict=True)
        )
        return jax.numpy.concatenate([each.ravel() for each in sums])

    return terms if forks else None


def outer_products(jaxpr: Any) -> set[tuple[int, int]]:
    """The sizes of two latent arrays whose product has an entry for each pair of theirs."""
    found, equations = set(), _input_dependent(jaxpr).eqns
    latent = {id(var) for equation in equations for var in equation.outvars}
    for equation in equations:
        operands = [var for var in equation.invars if id(var) in latent]
        is_product = equation.primitive.name in ("mul", "dot_general")
        if (is_product or equation.params.get("name") == "outer") and len(operands) == 2:
            first, second = (_largest([var]) for var in operands)
            if min(first, second) > 1 and first * second == _largest(equation.outvars):
                found.add((first, second))
    return found


def is_periodic(jaxpr: Any) -> bool:
    """Whether it has a periodic function at all."""
    return any(e.primitive.name in ("rem", "sin", "cos") for e, _ in _equations(jaxpr))
