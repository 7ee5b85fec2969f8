"""Where each component of a mixture density peaks, which a narrow one hides from every climb."""

from functools import partial

import jax
import numpy as np

from ... import effort
from ...compat.mixture_terms import branches_of
from ...compat.precision import WideFunction
from ...gaussian import Gaussian
from ...gaussian.climb import climb
from ...model.density import Density
from ...model.programs import Program


def _program(density: Density) -> tuple[Program, int] | None:
    """For one component's log density and gradient; and the number of components."""
    model = density.model
    if model.forward_mode or model.resists_batching:
        return None
    if (terms := branches_of(model.jaxpr, model.dim)) is None:
        return None

    def chosen(z: jax.Array, index: jax.Array) -> jax.Array:
        return terms(*model.traced_inputs(z))[index]

    def build() -> tuple[Program, int]:
        count = jax.eval_shape(lambda z: terms(*model.traced_inputs(z)), model.example).size
        function = WideFunction(jax.value_and_grad(chosen), model.example, np.int32(0))
        return Program(function, density.compiler, density.compiler.devices[:1], 0), count

    return density.kept("branches", True, build)


def branch_peaks(density: Density, frame: Gaussian) -> list[np.ndarray]:
    """Each component is climbed on its own, from a mode."""
    if (found := _program(density)) is None:
        return []
    program, count = found

    def objective(index: int, white: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = program(frame.colour(white), np.int32(index))
        return value, frame.pull(gradient)

    up = partial(climb, start=np.zeros(frame.dim), max_evaluations=effort.CLIMB_EVALUATIONS)
    indices = range(min(count, effort.MAX_BRANCHES))
    return [frame.colour(up(partial(objective, index)).point) for index in indices]
