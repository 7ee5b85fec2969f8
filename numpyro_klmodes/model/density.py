"""A model's log density and its maps, compiled when first needed."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..compat.jaxprs import mesh_of
from ..compat.keys import EXAMPLE_KEY, as_key, random_keys
from ..compat.precision import WideFunction
from .flat import FlatModel
from .programs import Compiler, Program, RowProgram

_MANY = 2048  # rows
_WORTH_OWN_PROGRAM = 50_000  # work above which skipping the gradient repays a further compilation


def usable(z: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """With NaN in the rows that lie outside a site's support, or have rounded onto its edge."""
    return np.where((inside.all(axis=1) & np.isfinite(z).all(axis=1))[:, None], z, np.nan)


class Density:
    """The log posterior density, up to a constant, over rows `z` of unconstrained coordinates.

    NumPy in, float64 NumPy out; `model` has the site layout and the same functions in JAX. Only
    the thread that made it may use a function first.
    """

    def __init__(self, model: FlatModel) -> None:
        self.model, self.dim = model, model.dim
        self.work: float = model.cost.work
        self.compiler = Compiler(model.cost, model.resists_batching, mesh_of(model.jaxpr))
        self._kept: dict[Hashable, tuple] = {}

    def __reduce__(self) -> tuple:
        return Density, (self.model,)

    def kept[Kept](self, slot: Hashable, key: Any, build: Callable[[], Kept]) -> Kept:
        """A program built on this density, which serves again while its key is the same.

        A key of None never is.
        """
        if key is None or self._kept.get(slot, (None,))[0] != key:
            self._kept[slot] = key, build()
        return self._kept[slot][1]

    def rows(self, function: Any, row: Any, *shared: Any, **options: Any) -> RowProgram:
        return RowProgram(function, row, *shared, compiler=self.compiler, **options)

    def light_rows(self, function: Any, row: Any, *shared: Any) -> RowProgram:
        """For a function that traces the model, but seldom needs its likelihood."""
        return self.rows(function, row, *shared, max_batch=512, width=self.dim)

    def start_compiling(self, *names: str) -> None:
        """The programs of these names, in the background, as they will soon be needed."""
        for name in names:
            getattr(self, f"{name}_program")

    @cached_property
    def point_program(self) -> Program:
        def packed(z: jax.Array) -> jax.Array:  # one transfer instead of two
            return jnp.append(*self.model.value_and_grad(z)[::-1])

        return Program(
            WideFunction(packed, self.model.example), self.compiler, self.compiler.devices[:1]
        )

    @cached_property
    def gradient_program(self) -> RowProgram:
        return self.rows(self.model.value_and_grad, self.model.example)

    @cached_property
    def density_program(self) -> RowProgram:
        return self.rows(self.model.log_density, self.model.example, max_batch=1024)

    @cached_property
    def single_program(self) -> RowProgram:
        """The log density in float32 arithmetic."""
        return self.rows(self.model.log_density, self.model.example, float_type=np.float32)

    @cached_property
    def log_likelihood(self) -> RowProgram:
        return self.rows(lambda z: self.model.pointwise_log_likelihood(z).sum(), self.model.example)

    @cached_property
    def constrain_program(self) -> RowProgram:
        return self.light_rows(self.model.constrain, self.model.example)

    @cached_property
    def unconstrain_program(self) -> RowProgram:
        return self.light_rows(self.model.unconstrain, self.example_values)

    @cached_property
    def prior_program(self) -> RowProgram:
        def draw(key: jax.Array) -> jax.Array:
            return self.model.prior_draw(as_key(key, for_any_sampler=self.model.asks_for_keys))

        return self.light_rows(draw, EXAMPLE_KEY)

    @property
    def example_values(self) -> dict[str, np.ndarray]:
        return {name: np.zeros(shape) for name, shape in self.model.shapes.items()}

    def at(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        packed = np.asarray(self.point_program.on_device(z))
        return packed[-1], packed[:-1]

    def with_gradients(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.gradient_program(z)

    def raw_log_density(self, z: np.ndarray) -> np.ndarray:
        costly = self.work > _WORTH_OWN_PROGRAM or len(z) > _MANY
        return self.density_program(z) if costly else self.gradient_program(z)[0]

    def log_density(self, z: np.ndarray) -> np.ndarray:
        """Minus infinity wherever the model gives no finite value; `walls.py` tells why."""
        log_p = self.raw_log_density(z)
        return np.where(np.isfinite(log_p), log_p, -np.inf)

    def constrain(self, z: np.ndarray) -> dict[str, np.ndarray]:
        values = self.constrain_program(z)
        return {name: values[name] for name in self.model.latents}

    def unconstrain(self, values: dict[str, np.ndarray]) -> np.ndarray:
        """Flat vectors, NaN for draws outside the support."""
        latents = {name: np.asarray(values[name], float) for name in self.model.latents}
        z, _, inside = self.unconstrain_program(latents)
        return self.model.windows.wrapped(usable(z, inside))

    def has_moving_support(self, name: str) -> bool:
        """Whether the site's bounds depend on another latent."""
        site, z = self.model.latents[name], np.full((2, self.dim), [[0.3], [0.9]])
        z[1, site.span] = 0.3
        first, second = self.constrain(z)[name]
        return not np.allclose(first, second, equal_nan=True)

    def prior_draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.prior_program(random_keys(rng, count))

    def fail_on_no_finite_point(self, z: np.ndarray) -> NoReturn:
        """Name the site that is to blame at the points `z`."""
        program = self.rows(self.model.site_log_probs, self.model.example, max_batch=8)
        log_probs, values = program(z[:8])
        broken = [n for n, p in log_probs.items() if not any(np.isfinite(row).all() for row in p)]
        for name in broken:
            if name not in self.model.latents and np.isnan(values[name]).any():
                raise ValueError(
                    f"The data of site {name!r} holds NaN. Drop those rows, or mask them with "
                    "numpyro.handlers.mask."
                )
        if broken:
            raise ValueError(
                f"The log density of site {broken[0]!r} is not finite at any point tried. Look "
                "for NaN or infinity in its inputs, and for data outside its support. If it "
                "factorises a matrix, call numpyro.enable_x64() first or add jitter."
                + (" A callback that raises counts as NaN." if self.model.resists_batching else "")
            )
        gradients = np.isfinite(self.with_gradients(z[:8])[1]).any(axis=0)
        sites = [n for n, site in self.model.latents.items() if not gradients[site.span].all()]
        raise ValueError(
            f"The log density or its gradient in {sites or list(self.model.latents)} is not "
            "finite at any point tried. NaN in a masked covariate, or in the unused branch of "
            "jnp.where, still reaches the gradient: replace it with a number."
        )
