"""A NumPyro model as a log density on one flat, unconstrained vector."""

import importlib
import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.initialization import init_to_uniform
from numpyro.infer.util import compute_log_probs, constrain_fn, potential_energy
from numpyro.ops.provenance import eval_provenance

from . import inputs
from .handlers import exact_density, fixed_keys, prior_or_uniform
from .jaxprs import Cost, cost_of, same_function
from .sites import Latent, Site, is_data, is_latent, plate_dims

MAX_LATENTS = 500_000


def _stored_value(fixed: Mapping, site: dict) -> Any:
    return fixed.get(site["name"]) if site["type"] in ("param", "mutable") else None


class FlatModel:
    """Pure JAX functions of one model and its data.

    `fixed` holds values for the model's own `numpyro.param` and mutable sites; `frozen` hides
    those sites from SVI as well.
    """

    def __init__(
        self,
        model: Callable,
        model_args: Any,
        model_kwargs: Any,
        fixed: Mapping | None = None,
        *,
        frozen: bool = False,
    ) -> None:
        if not callable(model) or isinstance(model, AutoGuide):
            raise TypeError(
                f"model must be a NumPyro model, not a {type(model).__name__}. "
                "The order of arguments is rng_key, model, guide, params."
            )
        given = inputs.checked_arguments(model, model_args, model_kwargs)
        if frozen:
            with_values = handlers.substitute(
                model, substitute_fn=partial(_stored_value, fixed or {})
            )
            model = handlers.block(with_values, hide_fn=lambda site: site["type"] == "param")
        self.model = model
        try:
            self._read(inputs.snapshot(given), fixed or {})
        except (TypeError, AttributeError, IndexError):
            # Only now, since a model may well expect a DataFrame or a list.
            self._read(inputs.as_jax_arrays(given), fixed or {})

    def __reduce__(self) -> tuple:
        return FlatModel, (self.model, self.args, self.kwargs, self.fixed)

    def _read(self, arguments: tuple[tuple, dict], fixed: Mapping) -> None:
        self.args, self.kwargs = arguments
        self.latents: dict[str, Latent] = {}
        self.deterministic: dict[str, Site] = {}
        self.summed_out: list[str] = []
        self.dim = self._plate_nesting = 0
        self.fixed: dict[str, Any] = {}
        read_sites = jax.jit(lambda: self._read_sites(fixed))
        if read_sites.eval_shape():
            self.fixed = read_sites()
        if not self.dim:
            raise ValueError(
                "model has no continuous latent site, so there is no posterior to check. "
                "Is every numpyro.sample observed?"
            )
        if self.dim > MAX_LATENTS:
            raise ValueError(
                f"model has {self.dim:,} latent dimensions; the limit is {MAX_LATENTS:,}."
            )
        self._exact = exact_density(handlers.substitute(self.model, data=self.fixed))
        if self.summed_out:
            self._drop_functions_of_summed_out_sites()
        self.inert = np.zeros(self.dim, bool)
        if any(site.is_partly_masked for site in self.latents.values()):
            self.inert = self._placeholders()
        # Traced once, so that every kernel is built on this and not on the model's Python.
        self.jaxpr = jax.make_jaxpr(self._log_density)(self.example)

    def _read_sites(self, fixed: Mapping) -> dict:
        def stored_or_feasible(site: dict) -> Any:
            unset = is_latent(site) and site["value"] is None
            return init_to_uniform(site) if unset else _stored_value(fixed, site)

        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=stored_or_feasible)
        trace = handlers.trace(exact_density(model)).get_trace(*self.args, **self.kwargs)
        for name, site in trace.items():
            for frame in site.get("cond_indep_stack") or ():
                self._plate_nesting = max(self._plate_nesting, -(frame.dim or 0))
            if site["type"] == "deterministic" and hasattr(site["value"], "__float__"):
                self.deterministic[name] = Site(jnp.shape(site["value"]), plate_dims(site))
            elif is_latent(site):
                self._add_latent(name, site)
        self.has_data = any(map(is_data, trace.values()))
        self._param_names = [name for name, site in trace.items() if site["type"] == "param"]
        return {n: s["value"] for n, s in trace.items() if s["type"] in ("param", "mutable")}

    def _add_latent(self, name: str, site: dict) -> None:
        if site["fn"].support.is_discrete:
            if not site["fn"].has_enumerate_support:
                raise ValueError(
                    f"Site {name!r} is discrete and cannot be summed out. If it is data, pass "
                    "it in model_args or model_kwargs so that it is observed."
                )
            self.summed_out.append(name)
            return
        self.latents[name] = Latent.of(site, start=self.dim)
        self.dim = self.latents[name].span.stop

    def _drop_functions_of_summed_out_sites(self) -> None:
        def compute(z: jax.Array, key: jax.Array) -> dict:
            model = handlers.seed(self._exact, key)
            values = constrain_fn(model, self.args, self.kwargs, self.split(z), True)
            return {name: values[name] for name in self.deterministic}

        sources = eval_provenance(compute, z=self.example, key=np.zeros(2, np.uint32))
        self.deterministic = {
            n: s for n, s in self.deterministic.items() if "key" not in sources[n]
        }

    @cached_property
    def _gradient(self) -> tuple[Any, bool]:
        """The traced value and gradient, and whether that took forward mode."""
        try:
            return jax.make_jaxpr(jax.value_and_grad(self.log_density))(self.example), False
        except ValueError:  # reverse mode cannot pass through a while loop
            with_value = jax.jacfwd(lambda z: (self.log_density(z),) * 2, has_aux=True)
            return jax.make_jaxpr(lambda z: with_value(z)[::-1])(self.example), True

    @property
    def forward_mode(self) -> bool:
        return self._gradient[1]

    @cached_property
    def cost(self) -> Cost:
        return cost_of(self._gradient[0])

    def log_density(self, z: jax.Array) -> jax.Array:
        return jaxpr_as_fun(self.jaxpr)(z)[0]

    def value_and_grad(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, gradient = jaxpr_as_fun(self._gradient[0])(z)
        return value, gradient

    def is_same_as(self, other: "FlatModel") -> bool:
        return (
            self.model is other.model
            and (self.latents, self.deterministic) == (other.latents, other.deterministic)
            and inputs.same_values((self.args, self.kwargs), (other.args, other.kwargs))
            and same_function(self.jaxpr, other.jaxpr)
        )

    def _log_density(self, z: jax.Array) -> jax.Array:
        model = keys = fixed_keys(self._exact)
        if self.summed_out:
            funsor = self._funsor()
            model = funsor.enum(funsor.config_enumerate(model), -self._plate_nesting - 1)
        free = self.split(z)
        energy = potential_energy(model, self.args, self.kwargs, free, enum=bool(self.summed_out))
        self.asks_for_keys = keys.was_asked
        if self.inert.any():  # any proper density will do, and leaves the evidence as it is
            energy -= jax.scipy.stats.norm.logpdf(z[self.inert]).sum()
        return -jnp.asarray(energy, z.dtype)

    def _placeholders(self) -> np.ndarray:
        """Masked entries that nothing uses, such as `obs_mask` makes for each observed value."""
        points = np.random.default_rng(0).normal(0, 0.5, (3, self.dim))
        unused = ~np.any(jax.jit(jax.vmap(jax.grad(self._log_density)))(points), axis=0)
        return np.asarray(unused) & self._by_coordinate("is_partly_masked")

    def _funsor(self) -> Any:
        try:
            return importlib.import_module("numpyro.contrib.funsor")
        except ImportError as error:
            raise ImportError(
                f"Summing out the discrete site {self.summed_out[0]!r} needs funsor: install "
                "numpyro-klmodes with its 'discrete' extra."
            ) from error

    @property
    def enumerable(self) -> Callable:
        """The model, with its discrete sites marked for `TraceEnum_ELBO`."""
        return self._funsor().config_enumerate(self.model) if self.summed_out else self.model

    @property
    def continuous(self) -> Callable:
        """The model as an autoguide must see it, without its discrete sites."""
        if not self.summed_out:
            return self.model
        return handlers.block(handlers.seed(self.model, 0), hide=self.summed_out)

    @property
    def own_params(self) -> dict[str, Any]:
        return inputs.as_float64({name: self.fixed[name] for name in self._param_names})

    @property
    def example(self) -> np.ndarray:
        return np.zeros(self.dim)

    @cached_property
    def is_real(self) -> np.ndarray:
        return self._by_coordinate("is_real")

    def _by_coordinate(self, attribute: str) -> np.ndarray:
        sites = self.latents.values()
        sizes = [math.prod(site.free_shape) for site in sites]
        return np.repeat([getattr(site, attribute) for site in sites], sizes)

    def split(self, z: Any) -> dict[str, Any]:
        """Each site's unconstrained coordinates."""
        return {name: z[site.span].reshape(site.free_shape) for name, site in self.latents.items()}

    def constrain(self, z: jax.Array) -> dict[str, jax.Array]:
        z = jnp.where(self.inert, 0, z) if self.inert.any() else z
        return constrain_fn(handlers.seed(self._exact, 0), self.args, self.kwargs, self.split(z))

    def _trace_at(self, values: Mapping) -> dict:
        model = handlers.substitute(handlers.seed(self._exact, 0), data=dict(values))
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def deterministic_at(self, values: Mapping) -> dict[str, jax.Array]:
        trace = self._trace_at(values)
        return {name: jnp.asarray(trace[name]["value"]) for name in self.deterministic}

    def unconstrain(self, values: Mapping) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The flat vector, log |d values / d vector|, and whether each site is in its support."""
        return self._unconstrain_trace(self._trace_at(values))

    def _unconstrain_trace(self, trace: dict) -> tuple[jax.Array, jax.Array, jax.Array]:
        parts, log_det, inside = [], jnp.zeros(()), []
        for name in self.latents:
            value, support = trace[name]["value"], trace[name]["fn"].support
            transform = biject_to(support)
            free = transform.inv(value)
            parts.append(jnp.ravel(free))
            log_det += jnp.sum(transform.log_abs_det_jacobian(free, value))
            inside.append(jnp.all(support(value)) & jnp.all(jnp.isfinite(free)))
        return jnp.concatenate(parts), log_det, jnp.stack(inside)

    def prior_draw(self, key: jax.Array) -> jax.Array:
        model = handlers.substitute(handlers.seed(self._exact, key), substitute_fn=prior_or_uniform)
        trace = handlers.trace(model).get_trace(*self.args, **self.kwargs)
        return self._unconstrain_trace(trace)[0]

    def site_log_probs(self, z: jax.Array) -> tuple[dict, dict]:
        """Each sample site's log probabilities and value."""
        model = handlers.seed(self._exact, 0)
        log_probs, trace = compute_log_probs(
            model, self.args, self.kwargs, self.constrain(z), sum_log_prob=False
        )
        return log_probs, {name: trace[name]["value"] for name in log_probs}

    def pointwise_log_likelihood(self, z: jax.Array) -> jax.Array:
        """One term for each observation."""
        log_probs = self.site_log_probs(z)[0]
        terms = [jnp.ravel(term) for name, term in log_probs.items() if name not in self.latents]
        return jnp.concatenate([jnp.zeros(0), *terms])
