"""The rows of a report: latent, deterministic and derived values, with their labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..effort import MAX_COMPUTED_ROWS
from ..results.labels import Labels
from .density import Density

_SAMPLED_ROWS = 1000  # of a site that does not fit into MAX_COMPUTED_ROWS


class Quantities:
    def __init__(
        self,
        density: Density,
        var_names: str | Sequence[str] | None = None,
        derived: Callable | None = None,
        coords: Mapping | None = None,
        dims: Mapping | None = None,
    ) -> None:
        if derived is not None and not callable(derived):
            raise TypeError("derived must be a function from one draw to a dict of quantities.")
        self._density, self._derived, model = density, derived, density.model
        self.labels = Labels(coords, dims)
        sites = {**model.latents, **model.deterministic}
        self._shapes = {name: site.shape for name, site in sites.items()}
        self._traceable = True
        self.derived_names = self._read_derived() if derived else []
        self.restricted = var_names is not None
        self.names = self._selected(var_names)
        for name, shape in self._shapes.items():
            self.labels.add(name, shape, sites[name].dims if name in sites else ())
        self._computed = [name for name in self.names if name not in model.latents]
        self.sampled = self._thin_large_sites()
        if self._computed and self._traceable:
            build = partial(density.light_rows, self._compute, density.example_values)
            self._program = density.kept("computed", None if derived else self._computed, build)

    def _derive(self, values: Mapping) -> dict[str, Any]:
        assert self._derived is not None
        try:
            result = self._derived(dict(values))
        except KeyError as error:
            raise ValueError(
                f"derived asks for {error}, but a draw holds {list(values)}."
            ) from error
        if not isinstance(result, Mapping):
            raise TypeError(f"derived must return a dict, not a {type(result).__name__}.")
        return dict(result)

    def _with_deterministic(self, values: Mapping) -> dict[str, Any]:
        return {**values, **self._density.model.deterministic_at(values)}

    def _read_derived(self) -> list[str]:
        density, shapes = self._density, {}

        def read(values: Mapping) -> None:
            shapes.update({n: np.shape(v) for n, v in self._derive(values).items()})

        try:
            jax.eval_shape(lambda v: read(self._with_deterministic(v)), density.example_values)
        except jax.errors.JAXTypeError:  # written in NumPy or plain Python
            self._traceable = False
            self._program = density.light_rows(self._with_deterministic, density.example_values)
            feasible = self._program(density.constrain(density.model.example[None] + 0.5))
            read({name: value[0] for name, value in feasible.items()})
        if clashes := set(shapes) & set(self._shapes):
            raise ValueError(f"derived returns {clashes.pop()!r}, which is a site of the model.")
        self._shapes.update(shapes)
        return list(shapes)

    def _selected(self, var_names: str | Sequence[str] | None) -> list[str]:
        available = [name for name, shape in self._shapes.items() if math.prod(shape)]
        if var_names is None:
            return available
        wanted = [var_names] if isinstance(var_names, str) else list(dict.fromkeys(var_names))
        unknown = [name for name in wanted if name not in available]
        if unknown or not wanted:
            raise ValueError(
                f"var_names holds {unknown or 'no name'}; choose from {available[:30]}."
            )
        return wanted

    def _thin_large_sites(self) -> dict[str, np.ndarray]:
        sampled, room = {}, MAX_COMPUTED_ROWS
        for name in sorted(self._computed, key=lambda name: math.prod(self._shapes[name])):
            size = math.prod(self._shapes[name])
            if size > max(room, _SAMPLED_ROWS):
                sampled[name] = np.linspace(0, size - 1, _SAMPLED_ROWS).astype(int)
                self.labels.keep_only(name, self._shapes[name], sampled[name])
            room -= size
        return sampled

    def _kept(self, values: Mapping, array: Callable) -> dict[str, Any]:
        kept = {name: array(values[name]) for name in self._computed}
        return {**kept, **{name: kept[name].ravel()[index] for name, index in self.sampled.items()}}

    def _compute(self, latents: Mapping) -> dict[str, Any]:
        values = self._with_deterministic(latents)
        return self._kept(
            {**values, **(self._derive(values) if self._derived else {})}, jnp.asarray
        )

    def _compute_in_python(self, latents: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        rows = []
        for start in range(0, len(next(iter(latents.values()))), 64):
            batch = self._program({n: v[start : start + 64] for n, v in latents.items()})
            for values in zip(*batch.values(), strict=True):
                draw = dict(zip(batch, values, strict=True))
                rows.append(self._kept({**draw, **self._derive(draw)}, np.asarray))
        return {name: np.array([row[name] for row in rows]) for name in self._computed}

    def __call__(self, latents: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The selected values, as (draw, ...), from draws of the latent sites."""
        values = dict(latents)
        if self._computed:
            latents = {name: np.asarray(value, float) for name, value in latents.items()}
            values.update((self._program if self._traceable else self._compute_in_python)(latents))
        return {name: values[name] for name in self.names}

    def differ(self, before: Mapping, after: Mapping) -> np.ndarray:
        """The rows that differ between two sets of draws of the latent sites."""
        pairs = zip(self(before).values(), self(after).values(), strict=True)
        same = (np.isclose(a, b, 1e-10, 0, equal_nan=True) for a, b in pairs)
        return ~np.concatenate([each.all(axis=0).ravel() for each in same])

    def coordinate_labels(self) -> np.ndarray:
        """For each unconstrained coordinate, the label of the entry that it stands for."""
        sites = self._density.model.latents.items()
        return np.concatenate(
            [np.array(self.labels.of(n, site.shape), object)[site.entries()] for n, site in sites]
        )

    def coordinates(self) -> np.ndarray:
        """The unconstrained coordinates of the selected latent sites."""
        model = self._density.model
        chosen = np.zeros(model.dim, bool)
        for name in set(self.names) & set(model.latents):
            chosen[model.latents[name].span] = True
        return np.flatnonzero(chosen & ~model.inert)
