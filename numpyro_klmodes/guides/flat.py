"""A NumPyro guide as draws with their log density, in a model's flat coordinates."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Delta, biject_to, constraints
from numpyro.infer import autoguide
from numpyro.infer.util import log_density
from numpyro.primitives import Messenger

from ..compat.autoguides import latent_site, vector_sites
from ..compat.identity import fingerprint
from ..compat.jaxprs import inputs_read
from ..compat.traces import masks_of
from ..model import inputs
from ..model.flat import FlatModel
from ..model.sites import is_data, is_latent, is_stored, key_requests, stored_value
from .set_up import parts_of, set_up_copy, without_minibatches

POINT_MASS = "the guide is a point mass"
_FROM_ELSEWHERE = "Were they fitted to another model or other data?"
_STACKED = (
    "If that leading axis runs over SteinVI's particles, pass the whole result of its run as "
    "params. If it runs over starts of SVI, pick one."
)
_POSITIVE = (constraints.positive, constraints.softplus_positive)
_AUXILIARY_GUIDES = (
    autoguide.AutoDAIS,
    autoguide.AutoSemiDAIS,
    autoguide.AutoSurrogateLikelihoodDAIS,
)


class Draw(NamedTuple):
    values: dict[str, Any]
    z: Any
    log_q: Any  # density of z
    inside: Any  # per latent site: is the value in the model's support?


class _laplace_posteriors(Messenger):
    """Calling a Laplace guide gives its mode; draw from its Gaussian instead."""

    def __init__(self, guide: Callable, params: Mapping) -> None:
        super().__init__(guide)
        with handlers.block():
            self.posteriors = {
                latent_site(part): part.get_posterior(dict(params))
                for part in parts_of(guide)
                if isinstance(part, autoguide.AutoLaplaceApproximation)
            }

    def process_message(self, msg: dict) -> None:
        if msg["type"] == "sample" and msg["name"] in self.posteriors:
            msg["fn"] = self.posteriors[msg["name"]]


def _flat_latent(guide: autoguide.AutoGuide, values: Mapping) -> jax.Array:
    """Constrained values in a flat guide's own order and frozen supports."""
    supports = {name: guide.prototype_trace[name]["fn"].support for name in vector_sites(guide)}
    return jnp.concatenate([biject_to(s).inv(values[name]).ravel() for name, s in supports.items()])


def _common_scale(scales: list) -> float:
    """The factor by which `handlers.scale` multiplies every site; NaN if there is no one such."""
    factors = np.concatenate([np.ravel(scale) for scale in scales])
    return float(factors[0]) if np.allclose(factors, factors[0], atol=0) else np.nan


class FlatGuide:
    """A private, set-up copy of a guide, checked against a model."""

    no_density: str | None  # why log q is not its density
    _scales: list

    def __init__(
        self,
        guide: Any,
        model: FlatModel,
        params: Mapping | None = None,
        init_values: Mapping | None = None,
    ) -> None:
        if not callable(guide) or isinstance(guide, type):
            raise TypeError(
                f"guide must be the guide object or function that SVI was run with, not "
                f"{guide if isinstance(guide, type) else type(guide).__name__}. The order of "
                "arguments is rng_key, model, guide, params."
            )
        self.set_up = set_up_copy(guide, model, init_values, is_fitted=params is not None)
        self.guide, self.model = self.set_up.guide, model
        self._drawing = without_minibatches(self.guide, trains=False)
        self._initial = jax.jit(self._read_sites)
        stored, traced_scales = self._initial.eval_shape()
        self.param_types = {n: t for n, t in stored.items() if n not in self._state_names}
        self.scale = _common_scale(self._initial()[1] if traced_scales else self._scales)
        if not (self.no_density or np.isclose(self.scale, 1)):
            self.no_density = "the guide scales its own density"

    @cached_property
    def initial_params(self) -> dict[str, Any]:
        """With the initial mutable state."""
        return self._initial()[0]

    @property
    def may_use_any_sampler(self) -> bool:
        """Whether the user's own code gets to see a random key."""
        return self.model.asks_for_keys or not self._is_library_code

    @property
    def _is_library_code(self) -> bool:
        modules = autoguide.__name__, __package__
        return all(type(part).__module__.startswith(modules) for part in parts_of(self.guide))

    def _read_sites(self) -> tuple[dict[str, Any], list]:
        """Initial params and state; and the sites' scales, if it takes a run to know them."""
        model = self.model
        keys = key_requests(handlers.seed(self._drawing, 0))
        trace = handlers.trace(keys).get_trace(*model.args, **model.kwargs)
        own = {name: site for name, site in trace.items() if site["type"] == "param"}
        self._state_names = [name for name, site in trace.items() if site["type"] == "mutable"]
        self._positive = [
            name for name, site in own.items() if site["kwargs"].get("constraint") in _POSITIVE
        ]
        observed = [name for name, site in trace.items() if is_data(site)]
        if observed and not model.data:
            raise ValueError(f"guide observes site {observed[0]!r}. Are model and guide swapped?")
        missing = [name for name in model.latents if name not in trace]
        if missing:
            raise ValueError(
                f"guide has no site {missing[0]!r}, which the model leaves latent. Check that "
                "the guide belongs to this model, and that model_args holds the observed data."
            )
        self.no_density = self._why_no_density(trace)
        self.draws_summed_sites = bool(model.summation and trace.keys() & model.summation.sites)
        scales = [1.0 if s["scale"] is None else s["scale"] for s in trace.values() if is_latent(s)]
        is_traced = any(isinstance(scale, jax.core.Tracer) for scale in scales)
        self._scales = [] if is_traced else scales
        stored = {name: site["value"] for name, site in trace.items() if is_stored(site)}
        if keys.seen and not self.no_density:  # perhaps only to make its initial params
            keys = key_requests(self._with(stored, 0))
            keys(*model.args, **model.kwargs)
            if keys.seen:
                self.no_density = "the guide draws noise of its own, so its density is unknown"
        return stored, scales if is_traced else []

    def _why_no_density(self, trace: dict) -> str | None:
        if any(isinstance(part, _AUXILIARY_GUIDES) for part in parts_of(self.guide)):
            return "the guide draws auxiliary variables, so its own density is unknown"
        if any(is_latent(site) and masks_of(site) for site in trace.values()):
            return "the guide masks its own density"
        if any(site.get("is_observed") for site in trace.values()):
            return "the guide adds a factor to its own density"
        size = 0
        for name, site in trace.items():
            base: Any = site["fn"] if is_latent(site) else None
            while hasattr(base, "base_dist") and not hasattr(base, "transforms"):
                base = base.base_dist
            if base is None or (isinstance(base, Delta) and not self._is_laplace(name)):
                continue
            if site["fn"].support.is_discrete:
                return f"the guide samples the discrete site {name!r}"
            if name in self.model.latents:
                size += math.prod(self.model.latents[name].free_shape)
            else:
                size += math.prod(biject_to(site["fn"].support).inverse_shape(site["value"].shape))
        if size < self.model.dim:
            return POINT_MASS if size == 0 else "the guide is a point mass in some directions"
        if size > self.model.dim:
            return "the guide draws variables that the model lacks, so its own density is unknown"
        return None

    def _is_laplace(self, site_name: str) -> bool:
        return any(
            isinstance(part, autoguide.AutoLaplaceApproximation) and site_name == latent_site(part)
            for part in parts_of(self.guide)
        )

    def own_params(self, params: Mapping) -> dict[str, Any]:
        """The guide's entries of `params`, checked. NumPyro would use initial values for gaps."""
        own = {}
        for name, initial in self.param_types.items():
            if name not in params:
                raise ValueError(
                    f"params lacks {name!r}, which the guide needs; it holds "
                    f"{sorted(params)[:6]}. Pass the params fitted with this guide and model."
                )
            is_array = jax.tree_util.all_leaves([initial])
            own[name] = np.asarray(params[name], float) if is_array else params[name]
            if not is_array:
                continue
            if (shape := own[name].shape) != initial.shape:
                raise ValueError(
                    f"params[{name!r}] has shape {shape}, but the guide needs {initial.shape}. "
                    + (_STACKED if shape[1:] == initial.shape else _FROM_ELSEWHERE)
                )
            if name in self._positive and not np.all(own[name] > 0):
                raise ValueError(
                    f"params[{name!r}] breaks its constraint to be positive. Pass constrained "
                    "values, as svi.get_params(state) returns them."
                )
        return own

    def traced_params(self, params: Mapping) -> dict[str, Any]:
        """Parameters as arguments for `draw`, with the same types whoever made them."""
        state = {n: params[n] if n in params else self.initial_params[n] for n in self._state_names}
        return inputs.as_float64({**state, **self.own_params(params)})

    def trainable(self, params: Mapping) -> dict[str, Any]:
        """What SVI's runs carry: the params, and mutable state that is all floats."""
        given = self.traced_params(params).items()
        return {n: v for n, v in given if n not in self._state_names or inputs.all_float(v)}

    @property
    def has_state(self) -> bool:
        return bool(self._state_names or self.model.state_names)

    def check_state(self, params: Mapping) -> None:
        """Mutable state may be left out, unless training it would have changed the draws."""
        if not (missing := [name for name in self._state_names if name not in params]):
            return
        given = self.traced_params(params)
        jaxpr = jax.make_jaxpr(lambda p: self.draw(jax.random.key(0), p).z)(given)
        (read,) = inputs_read(jaxpr, slice(1), (given,))
        for name in (name for name in missing if any(jax.tree.leaves(read[name]))):
            raise ValueError(
                f"params lacks the mutable state {name!r}, on which the guide's draws depend. "
                "Pass the SVIRunResult as params, which holds it."
            )

    def is_amortised(self, params: Mapping) -> bool:
        """Whether the draws follow the data, as they do with an encoder."""
        arguments = self.model.args, self.model.kwargs
        if self._is_library_code or not any(arguments):
            return False

        def traced(args: tuple, kwargs: dict) -> str:
            def draw(key: jax.Array, params: Mapping) -> list:
                trace = handlers.trace(self._with(params, key)).get_trace(*args, **kwargs)
                return [trace[name]["value"] for name in self.model.latents]

            return fingerprint(jax.make_jaxpr(draw)(jax.random.key(0), self.traced_params(params)))

        ours = traced(*arguments)
        try:
            return ours != traced(*inputs.other_data(arguments))
        except Exception:  # it looks at the values, then
            return True

    def _with(self, params: Mapping, key: Any) -> Callable:
        stored = {**self.model.fixed, **params}
        guide = handlers.seed(_laplace_posteriors(self._drawing, stored), key)
        return handlers.substitute(guide, substitute_fn=partial(stored_value, stored))

    def log_q(self, values: Mapping, params: Mapping) -> jax.Array:
        """The guide's log density at constrained `values`."""
        given = dict(values)
        for part in parts_of(self.guide):
            if together := vector_sites(part):
                given[latent_site(part)] = _flat_latent(part, given)
                given = {name: v for name, v in given.items() if name not in together}
        return log_density(self._with(params, 0), self.model.args, self.model.kwargs, given)[0]

    def draw(self, key: jax.Array, params: Mapping) -> Draw:
        log_q, trace = log_density(self._with(params, key), self.model.args, self.model.kwargs, {})
        values = {}
        for name, site in self.model.latents.items():
            if jnp.shape(trace[name]["value"]) != site.shape:
                raise ValueError(
                    f"Site {name!r} has shape {jnp.shape(trace[name]['value'])} in the guide but "
                    f"{site.shape} in the model. Pass the data that the guide was fitted to."
                )
            values[name] = jnp.asarray(trace[name]["value"], float)
        z, log_det, inside = self.model.unconstrain(values)
        values = self.model.constrain(z) if self.model.inert.any() else values
        return Draw(values, z, log_q + log_det, inside)
