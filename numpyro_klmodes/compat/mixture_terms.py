"""The terms of a density that is written as a mixture, read off its traced program."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from .jaxprs import all_equations, custom_name, input_dependent, is_needed, largest, live_variables

_SCALINGS = {"mul", "div", "convert_element_type", "reduce_prod"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "reduce_sum"}  # unlike a latent's own exp


class Fork(NamedTuple):
    """Log terms, with the components along these axes."""

    variable: Any
    axes: tuple[int, ...] = ()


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


def _forks_at(equation: Any, makers: dict) -> list[Fork]:
    """`makers` has the equation behind each variable that depends on the inputs."""
    name, given = custom_name(equation) or equation.primitive.name, equation.invars
    if name in ("reduce_max", "_logsumexp_impl"):
        inner = (each for each, _ in all_equations(SimpleNamespace(eqns=[equation])))
        maximum = next(each for each in inner if each.primitive.name == "reduce_max")
        if (maker := makers.get(id(given[0]))) and maker.primitive.name == "stop_gradient":
            given = maker.invars
        found = [Fork(given[0], maximum.params["axes"])]
    elif name in ("logaddexp", "max"):
        found = [Fork(var) for var in given]
    else:
        found = list(_exponents(given[0], makers, set())) if name == "log" else []
    is_sum = len(found) > 1 or any(fork.axes for fork in found)
    return found if is_sum and all(id(fork.variable) in makers for fork in found) else []


def _exponents(
    variable: Any, makers: dict, seen: set, axes: tuple[int, ...] = ()
) -> Iterator[Fork]:
    """Of the exponentials that it is a weighted sum of."""
    if (maker := makers.get(id(variable))) is None or id(variable) in seen:
        return
    seen.add(id(variable))
    name, first = maker.primitive.name, maker.invars[0]
    if name == "exp":
        is_computed = id(first) in makers and makers[id(first)].primitive.name in _ARITHMETIC
        if is_computed and max(axes, default=-1) < first.aval.ndim:
            yield Fork(first, axes)
    elif name == "reduce_sum":
        yield from _exponents(first, makers, seen, maker.params["axes"])
    elif name == "dot_general":
        for operand, summed in zip(maker.invars, maker.params["dimension_numbers"][0], strict=True):
            yield from _exponents(operand, makers, seen, summed)
    elif name == "add" or name in _SCALINGS:
        for operand in maker.invars[: 1 if name == "div" else None]:
            yield from _exponents(operand, makers, seen, axes)


def _forks(jaxpr: Any, most: int) -> list[Fork]:
    equations = input_dependent(jaxpr).eqns
    makers = {id(var): equation for equation in equations for var in equation.outvars}
    small = [equation for equation in equations if largest(equation.outvars) <= most]
    # A log-sum-exp that is written out has both a maximum and a logarithm.
    maxima = [fork for e in small if e.primitive.name != "log" for fork in _forks_at(e, makers)]
    return maxima or [fork for equation in small for fork in _forks_at(equation, makers)]


def branches_of(jaxpr: Any, most: int) -> Callable | None:
    """A function of the same inputs that gives the terms of each log-sum-exp, by component.

    It leaves out one that is taken for more than `most` entries, as for each observation.
    """
    jaxpr = jax.make_jaxpr(partial(_without_jit, jaxpr))(*jaxpr.in_avals)
    forks = _forks(jaxpr, most)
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
