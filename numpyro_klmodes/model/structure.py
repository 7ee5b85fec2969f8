"""The sites of a NumPyro model, and where each latent sits in one flat vector."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.util import log_density

from ..compat.identity import refresh_captured_arrays
from ..effort import MAX_LATENTS
from . import inputs
from .sites import (
    Latent,
    Site,
    all_rows,
    feasible_value,
    is_data,
    is_latent,
    is_minibatch,
    is_numeric,
    is_stored,
    observed_in,
    stored_value,
)
from .summing import Summation


def _feasible(model: Callable) -> Callable:
    return handlers.substitute(handlers.seed(model, 0), substitute_fn=feasible_value)


def _frozen(model: Callable, stored: Mapping) -> Callable:
    with_values = handlers.substitute(model, substitute_fn=partial(stored_value, stored))
    return handlers.block(with_values, hide_fn=partial(_is_among, stored))


def _is_among(stored: Mapping, site: dict) -> bool:
    return is_stored(site) and site["name"] in stored


class ModelStructure:
    """One model with its data, read once.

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
        refresh_captured_arrays()
        self.model = _frozen(model, fixed or {}) if frozen else model
        with self._naming_a_minibatch():
            try:
                self._read(inputs.snapshot(given), fixed or {})
            except TypeError, AttributeError, IndexError:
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
            if is_numeric(site):
                self.deterministic[name] = Site.read(site)
            elif is_latent(site) and site["fn"].support.is_discrete:
                discrete[name] = site
            elif is_latent(site):
                self.latents[name] = Latent.of(site, start=self.dim)
                self.dim = self.latents[name].span.stop
        self.summation = Summation.of(discrete, nesting) if discrete else None
        self.data = {name: Site.read(site) for name, site in trace.items() if is_data(site)}
        self.likelihood_terms = [name for name, site in trace.items() if site.get("is_observed")]
        self.summed_out = {name: Site.read(site) for name, site in discrete.items()}
        self.observed = observed_in(trace)
        self.state_names = [name for name, site in trace.items() if site["type"] == "mutable"]
        return {name: site["value"] for name, site in trace.items() if is_stored(site)}

    def holding_still(self, names: Collection[str]) -> Callable:
        """The model, with these params and mutable sites hidden from SVI."""
        return _frozen(self.model, {n: self.fixed[n] for n in names}) if names else self.model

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
    def example(self) -> np.ndarray:
        return np.zeros(self.dim)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: site.shape for name, site in self.latents.items()}

    @cached_property
    def is_real(self) -> np.ndarray:
        return self.by_coordinate("is_real")

    def by_coordinate(self, attribute: str) -> np.ndarray:
        sites = self.latents.values()
        sizes = [math.prod(site.free_shape) for site in sites]
        return np.repeat([getattr(site, attribute) for site in sites], sizes)

    def site_at(self, coordinate: int) -> str:
        return next(name for name, site in self.latents.items() if coordinate < site.span.stop)

    def split(self, z: Any) -> dict[str, Any]:
        """Each site's unconstrained coordinates."""
        return {name: z[site.span].reshape(site.free_shape) for name, site in self.latents.items()}
