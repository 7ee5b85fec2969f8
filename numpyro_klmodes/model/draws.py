"""Draws in any of the usual containers, as arrays by site."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpyro.infer import MCMC

from ..results.labels import stored_name

_LIKELY_MAX_CHAINS = 64  # a longer first axis is taken for draws


@dataclass(frozen=True)
class RawDraws:
    sites: dict[str, np.ndarray]
    has_chains: bool | None  # None where the container does not say
    divergence_rate: float = 0.0
    coords: dict[str, Any] = field(default_factory=dict)
    dims: dict[str, list[str]] = field(default_factory=dict)

    def layouts(self) -> list[int]:
        """The possible numbers of leading draw axes, likeliest first."""
        if self.has_chains is not None:
            return [1 + self.has_chains]
        leads = {value.shape[:2] for value in self.sites.values()}
        lead = leads.pop()
        if leads or len(lead) < 2:
            return [1]
        return [2, 1] if lead[0] <= min(_LIKELY_MAX_CHAINS, lead[1]) else [1, 2]

    def shapes(self, axes: int) -> dict[str, tuple[int, ...]]:
        return {name: value.shape[axes:] for name, value in self.sites.items()}

    def _flattened(self, axes: int, argument: str) -> dict[str, np.ndarray]:
        leads = {value.shape[:axes] for value in self.sites.values()}
        count = int(np.prod(next(iter(leads))))
        if len(leads) > 1 or count < 2:
            raise ValueError(
                f"{argument} must hold the same number of draws, at least 2, of every site, "
                f"along the leading axes; it has {sorted(leads)}."
            )
        return {n: value.reshape(count, *value.shape[axes:]) for n, value in self.sites.items()}

    def matching(self, shapes: Mapping[str, tuple], argument: str) -> dict[str, np.ndarray]:
        """The sites in `shapes`, as (draw, ...) with one chain after another."""
        sites = {}
        for name in shapes:
            stored = name if name in self.sites else stored_name(name)
            if stored not in self.sites:
                raise ValueError(
                    f"{argument} has no draws of site {name!r}; it holds {list(self.sites)[:8]}. "
                    "Does it come from this model?"
                )
            sites[name] = self.sites[stored]
        chosen = RawDraws(sites, self.has_chains)
        for axes in chosen.layouts():
            if chosen.shapes(axes) == dict(shapes):
                return chosen._flattened(axes, argument)
        found = chosen.shapes(chosen.layouts()[0])
        name = next(name for name in shapes if found[name] != shapes[name])
        raise ValueError(
            f"Site {name!r} has shape {shapes[name]}, but {argument} holds an array of shape "
            f"{sites[name].shape} for it. Expected (draw, ...) or (chain, draw, ...)."
        )


def read_draws(source: Any, argument: str) -> RawDraws:
    """From an MCMC, DataTree, InferenceData, Dataset or dict."""
    if isinstance(source, MCMC):
        if source.last_state is None:
            raise ValueError(f"{argument} is an MCMC that has not been run.")
        sites = {n: np.asarray(v) for n, v in source.get_samples(group_by_chain=True).items()}
        return RawDraws(sites, True, float(np.mean(source.get_extra_fields().get("diverging", 0))))
    stats = getattr(source, "sample_stats", {})
    source = getattr(source, "posterior", source)
    if hasattr(source, "data_vars") and "draw" in source.dims:
        lead = [dim for dim in ("chain", "draw") if dim in source.dims]
        sites = {str(n): v.transpose(*lead, ...).values for n, v in source.data_vars.items()}
        rate = float(stats["diverging"].mean()) if "diverging" in stats else 0.0
        dims = {str(n): [d for d in v.dims if d not in lead] for n, v in source.data_vars.items()}
        coords = {dim: source[dim].values for dim in source.dims if dim not in lead}
        return RawDraws(sites, len(lead) == 2, rate, coords, dims)
    if isinstance(source, Mapping) and source and not hasattr(source, "data_vars"):
        return RawDraws({name: np.asarray(value) for name, value in source.items()}, None)
    raise TypeError(
        f"{argument} must be draws: an MCMC, a DataTree or InferenceData with a posterior group, "
        f"or a dict of arrays by site. It is a {type(source).__name__} with none."
    )


def shared_shapes(guide: RawDraws, reference: RawDraws) -> dict[str, tuple[int, ...]]:
    """The shape of each site that both sets hold; one set may be all that shows a chain axis."""
    stored = {stored_name(name): value for name, value in reference.sites.items()}
    names = [name for name in guide.sites if stored_name(name) in stored]
    if not names:
        raise ValueError(
            f"guide_draws holds {list(guide.sites)[:8]} and reference_draws "
            f"{list(reference.sites)[:8]}: they share no site."
        )
    ours = RawDraws({name: guide.sites[name] for name in names}, guide.has_chains)
    theirs = RawDraws({name: stored[stored_name(name)] for name in names}, reference.has_chains)
    for our_axes, their_axes in itertools.product(ours.layouts(), theirs.layouts()):
        if ours.shapes(our_axes) == theirs.shapes(their_axes):
            return ours.shapes(our_axes)
    return ours.shapes(ours.layouts()[0])  # `matching` names the site that differs
