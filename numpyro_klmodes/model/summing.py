"""The log density of a model with its discrete sites summed out."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpyro
from numpyro import handlers
from numpyro.infer import TraceEnum_ELBO

from ..compat.traces import is_in_scan
from .sites import all_rows, is_latent, is_minibatch, is_stored


@dataclass(frozen=True)
class Summation:
    sites: tuple[str, ...]
    plate_nesting: int
    is_scaled: bool  # `handlers.scale` or a minibatch applies to a discrete site
    is_chain: bool  # one is drawn inside `scan`, which `TraceEnum_ELBO` cannot sum

    @classmethod
    def of(cls, sites: Mapping[str, dict], plate_nesting: int) -> Summation:
        for name, site in sites.items():
            if not site["fn"].has_enumerate_support:
                raise ValueError(
                    f"Site {name!r} is discrete and cannot be summed out. If it is data, pass "
                    "it in model_args or model_kwargs so that it is observed."
                )
        return cls(
            tuple(sites),
            plate_nesting,
            any(site["scale"] is not None for site in sites.values()),
            any(map(is_in_scan, sites.values())),
        )

    @property
    def _funsor(self) -> Any:
        try:
            return importlib.import_module("numpyro.contrib.funsor")
        except ImportError as error:
            raise ImportError(
                f"Summing out the discrete site {self.sites[0]!r} needs funsor: install "
                "numpyro-klmodes with its 'discrete' extra."
            ) from error

    def enumerable(self, model: Callable) -> Callable:
        return self._funsor.config_enumerate(model)

    def log_density(self, model: Callable, args: tuple, kwargs: dict, values: Mapping) -> jax.Array:
        model, values = self.enumerable(model), dict(values)
        if self.is_scaled and not self.is_chain:  # SVI scales the sum, and NUTS its terms
            loss = TraceEnum_ELBO(max_plate_nesting=self.plate_nesting).loss
            observed = handlers.condition(model, values)
            return -loss(
                jax.random.key(0), values, observed, lambda *_, **__: None, *args, **kwargs
            )
        enumerated = self._funsor.enum(model, -self.plate_nesting - 1)
        return self._funsor.log_density(enumerated, args, kwargs, values)[0]

    def without_sites(self, model: Callable) -> Callable:
        return handlers.block(handlers.seed(model, 0), hide=list(self.sites))

    def marginal(self, model: Callable) -> Callable:
        """A model of the continuous sites alone, which any guide and any loss can take."""

        def summed(*args: Any, **kwargs: Any) -> None:
            weightless = handlers.mask(handlers.block(model, hide=list(self.sites)), mask=False)
            sites = handlers.trace(weightless).get_trace(*args, **kwargs).values()
            given = {s["name"]: s["value"] for s in sites if is_stored(s) or is_latent(s)}
            batches = {s["name"]: s["value"] for s in sites if is_minibatch(s)}
            plates = {frame.name for s in sites if is_latent(s) for frame in s["cond_indep_stack"]}
            # All the rows, unless the guide draws its latents for a minibatch of them.
            is_local = not plates.isdisjoint(batches)
            summation = replace(self, is_scaled=self.is_scaled or is_local)
            inner, given = (model, given | batches) if is_local else (all_rows(model), given)
            with handlers.block():
                log_p = summation.log_density(handlers.seed(inner, 0), args, kwargs, given)
            numpyro.factor("_summed_out", log_p)

        return summed
