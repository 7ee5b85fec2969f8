"""What a traced model multiplies a site by, such as `tau` in `tau * z`."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from .jaxprs import live_variables
from .precision import evaluate

_SAME_ENTRIES = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type"}
_MOVED_ENTRIES = {"gather", "transpose", "cumsum"}


class _Factor(NamedTuple):
    variable: Any
    shape: tuple[int, ...]  # of the product, or none for a scalar
    power: int  # zero for a square matrix on the left


class Factors:
    """Called with the values of all sites, it gives one site's factor by entry, or as a matrix."""

    def __init__(self, traced: Any, names: list[str], name: str) -> None:
        jaxpr, self._consts, self._names = traced.jaxpr, traced.consts, names
        source = jaxpr.invars[names.index(name)]
        self._size, self._factors = _size(source), _longest_product(jaxpr, source)
        self._jaxpr = SimpleNamespace(
            constvars=jaxpr.constvars,
            invars=jaxpr.invars,
            eqns=jaxpr.eqns,
            outvars=[factor.variable for factor in self._factors],
        )
        self.is_matrix = any(not factor.power for factor in self._factors)
        live = live_variables(self._jaxpr)
        self.reads = {
            n for n, variable in zip(names, jaxpr.invars, strict=True) if variable in live
        }

    @classmethod
    def tracer(cls, run: Callable, shapes: Mapping[str, tuple]) -> Callable[[str], Factors]:
        """From a site's name to its factors, in a model that `run` calls with given values."""
        names = list(shapes)

        def function(*values: jax.Array) -> None:
            run(dict(zip(names, values, strict=True)))

        traced = jax.make_jaxpr(function)(*map(np.zeros, shapes.values()))
        return lambda name: cls(traced, names, name)

    def __call__(self, values: Mapping) -> jax.Array:
        found = evaluate(self._jaxpr, self._consts, [values[name] for name in self._names])
        product = jnp.eye(self._size) if self.is_matrix else jnp.ones(self._size)
        for value, (_, shape, power) in zip(found, self._factors, strict=True):
            if power:
                entries = jnp.ravel(jnp.broadcast_to(value, shape) if shape else value) ** power
                product *= entries[:, None] if self.is_matrix else entries
            else:
                product = value @ product
        return product


def _size(variable: Any) -> int:
    return math.prod(variable.aval.shape)


def _is_matrix_times(equation: Any, vector: Any) -> bool:
    contracted, batched = equation.params["dimension_numbers"]
    is_plain = [*map(tuple, (*contracted, *batched))] == [(1,), (0,), (), ()]
    return is_plain and equation.invars[1] is vector and _size(vector) in vector.aval.shape[:1]


def _longest_product(jaxpr: Any, source: Any) -> tuple[_Factor, ...]:
    """Of `source` with factors that depend on other inputs, and not on it."""
    varying, descendants = set(jaxpr.invars), {source}
    products: dict[Any, tuple[tuple[_Factor, ...], bool]] = {source: ((), True)}
    for equation in jaxpr.eqns:
        inputs = [v for v in equation.invars if not isinstance(v, Literal) and v in varying]
        own = [v for v in inputs if v in descendants]
        varying.update(equation.outvars if inputs else ())
        descendants.update(equation.outvars if own else ())
        if len(own) != 1 or own[0] not in products or len(equation.outvars) != 1:
            continue
        (factors, in_place), name, (result,) = (
            products[own[0]],
            equation.primitive.name,
            equation.outvars,
        )
        name = equation.params["name"] if name == "jit" else name
        in_place &= _size(result) == _size(source) and name not in _MOVED_ENTRIES
        if name == "mul" or (name == "div" and equation.invars[0] is own[0]):
            for other in (v for v in inputs if v is not own[0] and (in_place or _size(v) == 1)):
                shape = result.aval.shape if _size(other) > 1 else ()
                factors = *factors, _Factor(other, shape, 1 if name == "mul" else -1)
        elif (
            name == "dot_general"
            and in_place
            and len(inputs) == 2
            and _is_matrix_times(equation, own[0])
        ):
            factors = *factors, _Factor(inputs[0], (), 0)
        elif name not in _SAME_ENTRIES | _MOVED_ENTRIES:
            continue
        products[result] = factors, in_place
    return max((factors for factors, _ in products.values()), key=len)
