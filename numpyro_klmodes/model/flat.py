"""A NumPyro model as a log density on one flat, unconstrained vector."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer.util import compute_log_probs, log_density
from numpyro.ops.provenance import eval_provenance

from ..compat.identity import fingerprint
from ..compat.jaxprs import Cost, cost_of, inputs_read, resists_batching
from ..compat.traces import layers_of
from . import inputs
from .angles import Windows
from .sites import Site, base_support, constrained, key_requests, prior_or_uniform
from .steady import check_steady
from .structure import ModelStructure

_SEED = np.int32(0)


def _log_jacobian(site: dict, free: jax.Array, inert: np.ndarray) -> Any:
    if (support := base_support(site)) is constraints.real:
        return 0.0
    log_det = biject_to(support).log_abs_det_jacobian(free, site["value"])
    if inert.any():
        log_det = jnp.where(inert.all(tuple(range(jnp.ndim(log_det), inert.ndim))), 0, log_det)
    return jnp.sum(log_det)


class FlatModel(ModelStructure):
    """Pure JAX functions of one model and its data.

    The density is the one that `Trace_ELBO` takes, from the same function, times the Jacobian of
    the map onto the supports.
    """

    windows = Windows()

    def __reduce__(self) -> tuple:
        arguments = self.model, self.args, self.kwargs, self.fixed
        return FlatModel, arguments, {"windows": self.windows}

    def _read(self, arguments: tuple[tuple, dict], given: Mapping) -> None:
        super()._read(arguments, given)
        self._exact = self._holding(self.fixed)
        self.inert = np.zeros(self.dim, bool)
        if self.summation:
            self._drop_functions_of_summed_out_sites()
        if any(site.is_partly_masked for site in self.latents.values()):
            self.inert = self._placeholders()
        self._trace_density(given)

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
        self.whole_id = self.density_id + (fingerprint(self.jaxpr) if has_more else "")

    def _run(self, z: jax.Array, seed: jax.Array, state: Mapping) -> tuple:
        """The log density; the latent and the deterministic values; the next mutable state."""
        keys = key_requests(handlers.seed(self._holding({**self.fixed, **state}), seed))
        log_p, trace = self._log_joint(keys, free := self._free(z))
        self.asks_for_keys = keys.seen
        self._without_default = {n for n in self.state_names if trace[n]["args"][0] is None}
        for name, inert in self.split(self.inert).items():
            log_p += _log_jacobian(trace[name], free[name], inert)
        if self.inert.any():  # any proper density will do, and leaves the evidence as it is
            log_p += jax.scipy.stats.norm.logpdf(z[self.inert]).sum()
        others = ({n: trace[n]["value"] for n in g} for g in (self.deterministic, self.state_names))
        return jnp.asarray(log_p, z.dtype), self._latents_in(trace), *others

    def _free(self, z: jax.Array) -> dict[str, Any]:
        return self.split(jnp.where(self.inert, 0, z) if self.inert.any() else z)

    def _latents_in(self, trace: dict) -> dict[str, jax.Array]:
        return {name: trace[name]["value"] for name in self.latents}

    def _log_joint(self, model: Callable, free: Mapping) -> tuple[jax.Array, dict]:
        at_point = handlers.substitute(model, substitute_fn=partial(constrained, free))
        log_p, trace = log_density(at_point, self.args, self.kwargs, {})
        if self.summation:
            values = self._latents_in(trace)
            log_p = self.summation.log_density(model, self.args, self.kwargs, values)
        return log_p, trace

    def _drop_functions_of_summed_out_sites(self) -> None:
        def compute(z: jax.Array, seed: jax.Array) -> dict:
            trace = self.trace(seed, substitute_fn=partial(constrained, self.split(z)))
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
        return jaxpr_as_fun(self.jaxpr)(*self.traced_inputs(z))[0] + self.windows.log_weight(z)

    def traced_inputs(self, z: jax.Array) -> list:
        """Those of `jaxpr`."""
        return [z, _SEED, *jax.tree.leaves(self._state)]

    def value_and_grad(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, gradient = jaxpr_as_fun(self._gradient[0])(z)
        return value, gradient

    def traced_again(self) -> FlatModel:
        """With whatever the model closes over as it is now."""
        return FlatModel(self.model, self.args, self.kwargs, self.fixed)

    def is_same_as(self, other: FlatModel) -> bool:
        """Whether programs compiled for one serve the other."""
        return (
            self.model is other.model
            and (self.latents, self.deterministic) == (other.latents, other.deterministic)
            and self.whole_id == other.whole_id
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

    def with_windows(self, windows: Windows) -> FlatModel:
        other = object.__new__(FlatModel)
        vars(other).update(vars(self), windows=windows)
        for cached in ("_gradient", "cost"):
            vars(other).pop(cached, None)
        return other

    @property
    def has_rounded_data(self) -> bool:
        given: tuple = *self.jaxpr.jaxpr.invars[:1], *self.jaxpr.jaxpr.constvars
        return any(var.aval.dtype == np.float32 for var in given)

    def trace(self, seed: Any = 0, arguments: tuple | None = None, **given: Any) -> dict:
        """With values `given` as for `handlers.substitute`; by default on the model's own data."""
        args, kwargs = arguments or (self.args, self.kwargs)
        model = handlers.substitute(handlers.seed(self._exact, seed), **given)
        return handlers.trace(model).get_trace(*args, **kwargs)

    def constrain(self, z: jax.Array) -> dict[str, jax.Array]:
        return self._latents_in(self.trace(substitute_fn=partial(constrained, self._free(z))))

    def deterministic_at(self, values: Mapping) -> dict[str, jax.Array]:
        trace = self.trace(data=dict(values))
        return {name: jnp.asarray(trace[name]["value"]) for name in self.deterministic}

    def likelihood_at(self, values: Mapping) -> dict[str, jax.Array]:
        """The parameters of the observed sites' distributions, named as in `y.loc`."""
        trace = self.trace(data=dict(values))
        return {
            f"{name}.{parameter}": jnp.asarray(value)
            for name in self.data
            for layer in layers_of(trace[name])
            for parameter, value in layer.get_args().items()
            if isinstance(value, jax.core.Tracer) and inputs.is_float(value)
        }

    @cached_property
    def likelihood_sites(self) -> dict[str, Site]:
        values = {name: np.zeros(shape) for name, shape in self.shapes.items()}
        found = {} if self.summation else jax.eval_shape(self.likelihood_at, values)
        owners = {name: self.data[name.rpartition(".")[0]] for name in found}
        return {
            name: owners[name] if owners[name].shape == each.shape else Site(each.shape, ())
            for name, each in found.items()
        }

    def unconstrain(self, values: Mapping) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The flat vector, log |d values / d vector|, and whether each site is in its support.

        A value that has rounded onto the support's edge is inside, though its coordinate may be
        infinite.
        """
        return self._unconstrain_trace(self.trace(data=dict(values)))

    def _unconstrain_trace(self, trace: dict) -> tuple[jax.Array, jax.Array, jax.Array]:
        parts, log_det, inside = [], jnp.zeros(()), []
        for name in self.latents:
            value, support = trace[name]["value"], trace[name]["fn"].support
            transform = biject_to(support)
            free = transform.inv(value)
            parts.append(jnp.ravel(free))
            log_det += jnp.sum(transform.log_abs_det_jacobian(free, value))
            on_edge = jnp.allclose(transform(free), value, 1e-6, 1e-30)
            inside.append((jnp.all(support(value)) | on_edge) & ~jnp.isnan(free).any())
        return jnp.concatenate(parts), log_det, jnp.stack(inside)

    def prior_draw(self, key: jax.Array) -> jax.Array:
        return self._unconstrain_trace(self.trace(key, substitute_fn=prior_or_uniform))[0]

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
