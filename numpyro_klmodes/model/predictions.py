"""The model run at new inputs: its deterministic and sampled outputs, for one draw."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..compat.traces import is_in_scan
from ..results.inputs import NewInputs
from . import inputs
from .flat import FlatModel
from .new_inputs import inputs_behind
from .sites import Site, feasible_value, is_data, is_latent, is_numeric


class Predictions:
    """As NumPyro's `Predictive` makes them, with the same arguments.

    Attributes
    ----------
    sites
        The outputs by name.
    sampled, discrete
        Those that carry noise of their own, and those of them that are whole numbers.
    """

    def __init__(self, model: FlatModel, args: Any, kwargs: Any) -> None:
        self._model = model
        given = inputs.checked_arguments(
            model.model, () if args is None else args, kwargs, "predict"
        )
        try:
            self._read(inputs.snapshot(given))
        except TypeError, AttributeError, IndexError:  # as for the model's own data
            self._read(inputs.as_jax_arrays(given))
        if not any(site.size for site in self.sites.values()):
            raise ValueError(
                "At predict_args the model has no deterministic or sampled output to judge. Its "
                "likelihood may be a numpyro.factor: add a numpyro.deterministic to predict."
            )
        if inputs.has_nan(self.arguments):
            self._refuse_missing_inputs()

    def __reduce__(self) -> tuple:
        return Predictions, (self._model, *self.arguments)

    def _read(self, arguments: tuple) -> None:
        self.arguments, self._replicated = arguments, list[str]()
        try:
            with inputs.naming_the_data(arguments[0], arguments[1], "predict"):
                jax.eval_shape(lambda: self._read_sites())
                self._replicated = self._to_replicate()
                if self._replicated:
                    jax.eval_shape(lambda: self._read_sites())  # anew, past JAX's cache
        except Exception as error:
            error.add_note("This happened when the model was run at predict_args.")
            raise

    def _read_sites(self) -> None:
        trace = self._model.trace(0, self.arguments, substitute_fn=feasible_value)
        drawn = [name for name, site in trace.items() if is_latent(site) and self._is_new(site)]
        self._observed = [name for name, site in trace.items() if is_data(site)]
        self.sampled = [n for n in (*drawn, *self._replicated) if n not in self._model.summed_out]
        self.discrete = [name for name in self.sampled if trace[name]["fn"].support.is_discrete]
        self.sites: dict[str, Site] = {
            name: Site.read(_replicate(site, jax.random.key(0)) if is_data(site) else site)
            for name, site in trace.items()
            if is_numeric(site) or name in self.sampled
        }

    def _to_replicate(self) -> list[str]:
        """Beside a site that is left open, observations that new inputs do not reach are data."""
        if not (self.sampled and self._observed):
            return self._observed
        old, new = (self._terms(each, self._observed) for each in (None, self.arguments))
        return [n for n in self._observed if not inputs.same_values(old.get(n), new[n])]

    def _terms(self, arguments: tuple | None, names: Collection[str]) -> dict[str, jax.Array]:
        """At one point: a deterministic site's value, or a sampled one's log probability."""

        def terms() -> dict[str, jax.Array]:
            latents = self._model.constrain(self._model.example + 0.3)
            trace = self._trace(arguments, latents, jax.random.key(0))
            return {
                name: site["value"] if is_numeric(site) else site["fn"].log_prob(site["value"])
                for name, site in trace.items()
                if name in names
            }

        return jax.jit(terms)()

    def _refuse_missing_inputs(self) -> None:
        for name, terms in self._terms(self.arguments, self.sites).items():
            if count := np.sum(~np.isfinite(np.asarray(terms))):
                raise ValueError(
                    f"predict_args or predict_kwargs hold NaN, which leaves {count:,} of the "
                    f"predictions of {name!r} undefined. Drop or fill in those inputs."
                )

    def _is_new(self, site: dict) -> bool:
        """Whether the site is drawn at these inputs. Refuses one that cannot be."""
        name, shape, model = site["name"], jnp.shape(site["value"]), self._model
        if (summed := model.summed_out.get(name)) is not None:
            rows = {data.shape[: len(summed.shape)] for data in model.data.values()}
            if not summed.shape or summed.shape not in rows:
                raise ValueError(
                    f"predict_args cannot be used: the discrete site {name!r} is summed out and "
                    "shared between observations, so predictions would draw it from its prior. "
                    "Compute them with derived= instead."
                )
        if name not in model.latents:
            return True
        fitted = model.latents[name].shape
        is_longer = is_in_scan(site) and shape[1:] == fitted[1:] and shape[0] > fitted[0]
        if shape != fitted and not is_longer:
            raise ValueError(
                f"Site {name!r} was fitted with shape {fitted}, but has shape {shape} at "
                "predict_args. Give new groups or steps a site of their own, which is then drawn "
                "from its prior."
            )
        return is_longer

    @cached_property
    def inputs(self) -> dict[str, NewInputs]:
        """By output, where those are found among the arguments."""
        counts = {name: site.shape[0] for name, site in self.sites.items() if site.shape}
        found = {n: inputs_behind(self._model, self.arguments, n) for n in set(counts.values())}
        return {name: own for name, count in counts.items() if (own := found[count])}

    def _trace(self, arguments: tuple | None, latents: Mapping, key: jax.Array) -> dict:
        model_key, *keys = jax.random.split(key, 1 + len(self._replicated))
        trace = self._model.trace(model_key, arguments, data=dict(latents))
        for name, own_key in zip(self._replicated, keys, strict=True):
            trace[name] = _replicate(trace[name], own_key)
        return trace

    def __call__(self, latents: Mapping, key: jax.Array) -> dict[str, jax.Array]:
        trace = self._trace(self.arguments, latents, key)
        return {name: jnp.asarray(trace[name]["value"]) for name in self.sites}


def _replicate(site: dict, key: jax.Array) -> dict:
    return {**site, "value": site["fn"].sample(key)}
