"""A NumPyro model as a log density on one flat, unconstrained vector."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.initialization import init_to_uniform
from numpyro.infer.util import compute_log_probs, log_density
from numpyro.ops.provenance import eval_provenance

from . import inputs
from .angles import Windows
from .handlers import all_rows, constrained, key_requests, prior_or_uniform, stored_value
from .identity import fingerprint, refresh_captured_arrays
from .jaxprs import Cost, cost_of, inputs_read, resists_batching
from .sites import (
    Latent,
    Site,
    base_support,
    in_step_order,
    is_data,
    is_latent,
    is_minibatch,
    is_stored,
    observed_in,
    plate_dims,
)
from .steady import check_steady
from .summing import Summation

_SEED = np.int32(0)
MAX_LATENTS = 500_000


def _log_jacobian(site: dict, free: jax.Array, inert: np.ndarray) -> Any:
    if (support := base_support(site)) is constraints.real:
        return 0.0
    free, inert = (in_step_order(site, each) for each in (free, inert))
    log_det = biject_to(support).log_abs_det_jacobian(free, site["value"])
    if inert.any():
        log_det = jnp.where(inert.all(tuple(range(jnp.ndim(log_det), inert.ndim))), 0, log_det)
    return jnp.sum(log_det)


def _feasible(model: Callable) -> Callable:
    def value(site: dict) -> Any:
        return init_to_uniform(site) if is_latent(site) and site["value"] is None else None

    return handlers.substitute(handlers.seed(model, 0), substitute_fn=value)


def _frozen(model: Callable, stored: Mapping) -> Callable:
    with_values = handlers.substitute(model, substitute_fn=partial(stored_value, stored))
    return handlers.block(with_values, hide_fn=partial(_is_among, stored))


def _is_among(stored: Mapping, site: dict) -> bool:
    return is_stored(site) and site["name"] in stored


class FlatModel:
    """Pure JAX functions of one model and its data.

    The density is the one that `Trace_ELBO` takes, from the same function, times the Jacobian of
    the map onto the supports. `fixed` holds values for the model's own `numpyro.param` and mutable
    sites; `frozen` hides those sites from SVI as well.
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
        refresh_captured_arrays()
        self.model = _frozen(model, fixed or {}) if frozen else model
        self.windows = Windows()
        with self._naming_a_minibatch():
            try:
                self._read(inputs.snapshot(given), fixed or {})
            except (TypeError, AttributeError, IndexError):
                # Only now, since a model may well expect a DataFrame or a list.
                self._read(inputs.as_jax_arrays(given), fixed or {})

    @contextmanager
    def _naming_a_minibatch(self) -> Iterator[None]:
        """A model that gets its minibatch as an argument runs, but not with its plate expanded."""
        try:
            yield
        except (TypeError, ValueError) as error:
            batches: list[dict] = []

            def run() -> None:
                trace = log_density(_feasible(self.model), self.args, self.kwargs, {})[1]
                batches.extend(filter(is_minibatch, trace.values()))

            if "shape" in str(error):
                with suppress(Exception):
                    jax.eval_shape(run)
            if not batches:
                raise
            name, (size, given) = batches[0]["name"], batches[0]["args"]
            raise ValueError(
                f"Plate {name!r} has {size:,} rows, but the data hold a minibatch of {given:,}. "
                "The posterior is that of all the rows: pass them all in model_args."
            ) from error

    def __reduce__(self) -> tuple:
        arguments = self.model, self.args, self.kwargs, self.fixed
        return FlatModel, arguments, {"windows": self.windows}

    def _read(self, arguments: tuple[tuple, dict], given: Mapping) -> None:
        self.args, self.kwargs = arguments
        self.latents: dict[str, Latent] = {}
        self.deterministic: dict[str, Site] = {}
        self.dim = 0
        # Flax's params cannot be loaded without the state that goes with them, if there is any.
        loaded = {
            name: value
            for name, value in given.items()
            if not name.endswith("$params") or name.replace("$params", "$state") in given
        }
        read_sites = jax.jit(lambda: self._read_sites(loaded))
        stored = read_sites.eval_shape()
        initial = {} if stored.keys() <= given.keys() else read_sites()
        self.fixed = {name: given[name] if name in given else initial[name] for name in stored}
        self.unfitted = [name for name in initial if name not in (*given, *self.state_names)]
        if not self.dim:
            raise ValueError(
                "model has no continuous latent site, so there is no posterior to check. "
                "Is every numpyro.sample observed?"
            )
        if self.dim > MAX_LATENTS:
            raise ValueError(
                f"model has {self.dim:,} latent dimensions; the limit is {MAX_LATENTS:,}."
            )
        self._exact = self._holding(self.fixed)
        self.inert = np.zeros(self.dim, bool)
        if self.summation:
            self._drop_functions_of_summed_out_sites()
        if any(site.is_partly_masked for site in self.latents.values()):
            self.inert = self._placeholders()
        self._trace_density(given)

    def _holding(self, stored: Mapping) -> Callable:
        return all_rows(
            handlers.substitute(self.model, substitute_fn=partial(stored_value, stored))
        )

    def _read_sites(self, stored: Mapping) -> dict:
        with inputs.naming_the_data(self.args, self.kwargs):
            model = _feasible(self._holding(stored))
            trace = handlers.trace(model).get_trace(*self.args, **self.kwargs)
        discrete, nesting = {}, 0
        for name, site in trace.items():
            for frame in site.get("cond_indep_stack") or ():
                nesting = max(nesting, -(frame.dim or 0))
            if site["type"] == "deterministic" and hasattr(site["value"], "__float__"):
                self.deterministic[name] = Site(jnp.shape(site["value"]), plate_dims(site))
            elif is_latent(site) and site["fn"].support.is_discrete:
                discrete[name] = site
            elif is_latent(site):
                self.latents[name] = Latent.of(site, start=self.dim)
                self.dim = self.latents[name].span.stop
        self.summation = Summation.of(discrete, nesting) if discrete else None
        self.has_data = any(map(is_data, trace.values()))
        self.observed = observed_in(trace)
        self.state_names = [name for name, site in trace.items() if site["type"] == "mutable"]
        return {name: site["value"] for name, site in trace.items() if is_stored(site)}

    def _trace_density(self, given: Mapping) -> None:
        """Once, so that every kernel is built on this and not on the model's Python."""
        self._state = {name: self.fixed[name] for name in self.state_names}
        examples = self.example, _SEED, self._state
        self.jaxpr, outputs = jax.make_jaxpr(self._run, return_shape=True)(*examples)
        _, reads_key, reads_state = inputs_read(self.jaxpr, slice(1), examples)
        read = [name for name, leaves in reads_state.items() if any(jax.tree.leaves(leaves))]
        for name in set(read) & self._without_default - set(given):
            if not given.keys().isdisjoint(self.fixed):
                raise ValueError(
                    f"params lacks the mutable state {name!r}, on which the model's density "
                    "depends. Pass the SVIRunResult as params, which holds it."
                )

        def step(*inputs: Any) -> tuple:
            results = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(inputs))
            return results[0], jax.tree.unflatten(jax.tree.structure(outputs), results)[-1]

        check_steady(step, self.dim, self._state, reads_key, read)
        self.resists_batching = resists_batching(self.jaxpr)
        state = fingerprint(jax.make_jaxpr(lambda: self._state)()) if read else ""
        self.density_id = state + fingerprint(self.jaxpr, slice(1 + len(self.latents)))
        has_more = len(self.jaxpr.out_avals) > 1 + len(self.latents)
        self._whole_id = self.density_id + (fingerprint(self.jaxpr) if has_more else "")

    def _run(self, z: jax.Array, seed: jax.Array, state: Mapping) -> tuple:
        """The log density; the latent and the deterministic values; the next mutable state."""
        keys = key_requests(handlers.seed(self._holding({**self.fixed, **state}), seed))
        free = self.split(jnp.where(self.inert, 0, z) if self.inert.any() else z)
        log_p, trace = self._log_joint(keys, free)
        self.asks_for_keys = keys.seen
        self._without_default = {n for n in self.state_names if trace[n]["args"][0] is None}
        for name, inert in self.split(self.inert).items():
            log_p += _log_jacobian(trace[name], free[name], inert)
        if self.inert.any():  # any proper density will do, and leaves the evidence as it is
            log_p += jax.scipy.stats.norm.logpdf(z[self.inert]).sum()
        others = ({n: trace[n]["value"] for n in g} for g in (self.deterministic, self.state_names))
        return jnp.asarray(log_p, z.dtype), self._latents_in(trace), *others

    def _latents_in(self, trace: dict) -> dict[str, jax.Array]:
        return {name: in_step_order(trace[name], trace[name]["value"]) for name in self.latents}

    def _log_joint(self, model: Callable, free: Mapping) -> tuple[jax.Array, dict]:
        at_point = handlers.substitute(model, substitute_fn=partial(constrained, free))
        log_p, trace = log_density(at_point, self.args, self.kwargs, {})
        if self.summation:
            values = self._latents_in(trace)
            log_p = self.summation.log_density(model, self.args, self.kwargs, values)
        return log_p, trace

    def _drop_functions_of_summed_out_sites(self) -> None:
        def compute(z: jax.Array, seed: jax.Array) -> dict:
            trace = self._trace_from(z, seed)
            return {name: trace[name]["value"] for name in self.deterministic}

        sources = eval_provenance(compute, z=self.example, seed=_SEED)
        self.deterministic = {
            n: s for n, s in self.deterministic.items() if "seed" not in sources[n]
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
        log_p = jaxpr_as_fun(self.jaxpr)(z, _SEED, *jax.tree.leaves(self._state))[0]
        return log_p + self.windows.log_weight(z)

    def value_and_grad(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, gradient = jaxpr_as_fun(self._gradient[0])(z)
        return value, gradient

    def traced_again(self) -> "FlatModel":
        """With whatever the model closes over as it is now."""
        return FlatModel(self.model, self.args, self.kwargs, self.fixed)

    def is_same_as(self, other: "FlatModel") -> bool:
        """Whether programs compiled for one serve the other."""
        return (
            self.model is other.model
            and (self.latents, self.deterministic) == (other.latents, other.deterministic)
            and self._whole_id == other._whole_id
            and inputs.same_values((self.args, self.kwargs), (other.args, other.kwargs))
        )

    def _placeholders(self) -> np.ndarray:
        """Masked entries that nothing uses, such as `obs_mask` makes for each observed value."""
        gradient = jax.grad(
            lambda z: self._log_joint(handlers.seed(self._exact, 0), self.split(z))[0]
        )
        points = np.random.default_rng(0).normal(0, 0.5, (3, self.dim))
        unused = ~np.any(jax.jit(lambda: jax.lax.map(gradient, points))(), axis=0)
        return np.asarray(unused) & self.by_coordinate("is_partly_masked")

    def holding_still(self, names: Collection[str]) -> Callable:
        """The model, with these params and mutable sites hidden from SVI."""
        return _frozen(self.model, {n: self.fixed[n] for n in names}) if names else self.model

    def with_windows(self, windows: Windows) -> "FlatModel":
        other = object.__new__(FlatModel)
        vars(other).update(vars(self), windows=windows)
        for cached in ("_gradient", "cost"):
            vars(other).pop(cached, None)
        return other

    @property
    def continuous(self) -> Callable:
        """The model as an autoguide must see it, without its discrete sites."""
        return self.summation.without_sites(self.model) if self.summation else self.model

    @property
    def own_params(self) -> dict[str, Any]:
        """What SVI trains in the model: its params, and mutable state that is all floats."""
        return inputs.as_float64(
            {
                name: value
                for name, value in self.fixed.items()
                if name not in self.state_names or inputs.all_float(value)
            }
        )

    @property
    def has_rounded_data(self) -> bool:
        return any(var.aval.dtype == np.float32 for var in self.jaxpr.jaxpr.constvars)

    @property
    def example(self) -> np.ndarray:
        return np.zeros(self.dim)

    @cached_property
    def is_real(self) -> np.ndarray:
        return self.by_coordinate("is_real")

    def by_coordinate(self, attribute: str) -> np.ndarray:
        sites = self.latents.values()
        sizes = [math.prod(site.free_shape) for site in sites]
        return np.repeat([getattr(site, attribute) for site in sites], sizes)

    def split(self, z: Any) -> dict[str, Any]:
        """Each site's unconstrained coordinates."""
        return {name: z[site.span].reshape(site.free_shape) for name, site in self.latents.items()}

    def _trace_from(self, z: jax.Array, seed: Any = 0) -> dict:
        at_point = partial(constrained, self.split(z))
        model = handlers.substitute(handlers.seed(self._exact, seed), substitute_fn=at_point)
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def constrain(self, z: jax.Array) -> dict[str, jax.Array]:
        trace = self._trace_from(jnp.where(self.inert, 0, z) if self.inert.any() else z)
        return self._latents_in(trace)

    def _trace_at(self, values: Mapping) -> dict:
        model = handlers.substitute(handlers.seed(self._exact, 0), data=dict(values))
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def deterministic_at(self, values: Mapping) -> dict[str, jax.Array]:
        trace = self._trace_at(values)
        return {name: jnp.asarray(trace[name]["value"]) for name in self.deterministic}

    def unconstrain(self, values: Mapping) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The flat vector, log |d values / d vector|, and whether each site is in its support.

        A value that has rounded onto the support's edge is inside, though its coordinate may be
        infinite.
        """
        return self._unconstrain_trace(self._trace_at(values))

    def _unconstrain_trace(self, trace: dict) -> tuple[jax.Array, jax.Array, jax.Array]:
        parts, log_det, inside = [], jnp.zeros(()), []
        for name in self.latents:
            value, support = trace[name]["value"], trace[name]["fn"].support
            transform = biject_to(support)
            free = transform.inv(value)
            parts.append(jnp.ravel(in_step_order(trace[name], free)))
            log_det += jnp.sum(transform.log_abs_det_jacobian(free, value))
            on_edge = jnp.allclose(transform(free), value, 1e-6, 1e-30)
            inside.append((jnp.all(support(value)) | on_edge) & ~jnp.isnan(free).any())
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
