"""The rows of a report: latent, deterministic, predicted and derived values, with their labels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ..compat.keys import EXAMPLE_KEY, as_key, random_keys
from ..effort import MAX_COMPUTED_ROWS
from ..results.inputs import NewInputs
from ..results.labels import Labels
from .density import Density
from .predictions import Predictions
from .sites import Site

_SAMPLED_ROWS = 1000  # of a site that does not fit into MAX_COMPUTED_ROWS
_ROUNDING = 1e-8  # relative to a row's largest value
_BATCH_ELEMENTS = 2**25  # draws times entries


def _floats(latents: Mapping) -> dict[str, np.ndarray]:
    return {name: np.asarray(value, float) for name, value in latents.items()}


class Quantities:
    """What is asked about. `with_likelihood` adds the parameters of the observed sites.

    Attributes
    ----------
    names
        The sites and derived quantities that give rows.
    restricted
        Whether those were chosen, so that the rest of the posterior does not matter.
    unidentified
        The sites that were left out because the data do not identify them.
    """

    unidentified: tuple[str, ...] = ()

    def __init__(
        self,
        density: Density,
        var_names: str | Sequence[str] | None = None,
        derived: Callable | None = None,
        coords: Mapping | None = None,
        dims: Mapping | None = None,
        predictions: Predictions | None = None,
        with_likelihood: bool = False,
    ) -> None:
        if derived is not None and not callable(derived):
            raise TypeError("derived must be a function from one draw to a dict of quantities.")
        self._arguments = density, var_names, derived, coords, dims, predictions, with_likelihood
        self.density, self._derived, model = density, derived, density.model
        named = (
            [var_names] if isinstance(var_names, str) else () if var_names is None else var_names
        )
        with_likelihood |= any(str(name).rpartition(".")[0] in model.data for name in named)
        self.predictions, self._with_likelihood = predictions, with_likelihood
        self.labels, self.predicted = Labels(coords, dims), predictions.sites if predictions else {}
        self.likelihood = model.likelihood_sites if with_likelihood else {}
        sites: dict[str, Site] = {**model.latents, **model.deterministic, **self.likelihood}
        sites |= self.predicted
        self._shapes = {name: site.shape for name, site in sites.items()}
        self._traceable, self._example = True, (density.example_values, EXAMPLE_KEY)
        self.derived_names = self._read_derived() if derived else []
        self.restricted = var_names is not None or predictions is not None
        self.names = self._selected(var_names)
        for name in self.names if predictions else self._shapes:
            self.labels.add(name, self._shapes[name], sites[name].dims if name in sites else ())
        for name, site in model.latents.items():
            if name not in self.labels.dims:
                self.labels.add(name, site.shape, site.dims)
        self._computed = [n for n in self.names if n not in model.latents or n in self.predicted]
        self.sampled = self._thin_large_sites()
        if self._computed and self._traceable:
            build = partial(density.light_rows, self._compute, self._example)
            is_plain = not (derived or predictions)
            slot = "computed", with_likelihood
            self._program = density.kept(slot, self._computed if is_plain else None, build)

    def __reduce__(self) -> tuple:
        chosen = {name: getattr(self, name) for name in ("names", "restricted", "unidentified")}
        return Quantities, self._arguments, chosen

    def with_likelihood(self) -> Quantities:
        return Quantities(*self._arguments[:-1], with_likelihood=True)

    def only(self, names: Sequence[str], unidentified: Sequence[str]) -> Self:
        narrowed = object.__new__(type(self))
        chosen = {"names": list(names), "restricted": True, "unidentified": tuple(unidentified)}
        vars(narrowed).update(vars(self), **chosen)
        return narrowed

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

    def _with_outputs(self, draw: tuple[Mapping, jax.Array]) -> dict[str, Any]:
        (latents, key), model = draw, self.density.model
        values = {**latents, **model.deterministic_at(latents)}
        if self._with_likelihood:
            values |= model.likelihood_at(latents)
        if self.predictions:
            values |= self.predictions(latents, as_key(key, for_any_sampler=True))
        return values

    def _read_derived(self) -> list[str]:
        density, shapes = self.density, {}

        def read(values: Mapping) -> None:
            shapes.update({n: np.shape(v) for n, v in self._derive(values).items()})

        try:
            jax.eval_shape(lambda draw: read(self._with_outputs(draw)), self._example)
        except jax.errors.JAXTypeError:  # written in NumPy or plain Python
            self._traceable = False
            self._program = density.light_rows(self._with_outputs, self._example)
            latents = density.constrain(density.model.example[None] + 0.5)
            feasible = self._program((latents, EXAMPLE_KEY[None]))
            read({name: value[0] for name, value in feasible.items()})
        if clashes := set(shapes) & set(self._shapes):
            raise ValueError(f"derived returns {clashes.pop()!r}, which is a site of the model.")
        self._shapes.update(shapes)
        return list(shapes)

    def _selected(self, var_names: str | Sequence[str] | None) -> list[str]:
        available = [name for name, shape in self._shapes.items() if math.prod(shape)]
        predicted = [name for name in available if name in self.predicted]
        if var_names is None:
            derived = [name for name in available if name in self.derived_names]
            return [*predicted, *derived] if predicted else available
        wanted = [var_names] if isinstance(var_names, str) else list(dict.fromkeys(var_names))
        unknown = [name for name in wanted if name not in available]
        if unknown or not wanted:
            raise ValueError(
                f"var_names holds {unknown or 'no name'}; choose from {available[:30]}."
            )
        return list(dict.fromkeys([*predicted, *wanted]))

    def _thin_large_sites(self) -> dict[str, np.ndarray]:
        sampled, room = {}, MAX_COMPUTED_ROWS
        for name in sorted(self._computed, key=lambda name: math.prod(self._shapes[name])):
            size = math.prod(self._shapes[name])
            if size > max(room, _SAMPLED_ROWS):
                sampled[name] = np.linspace(0, size - 1, _SAMPLED_ROWS).astype(int)
                self.labels.keep_only(name, self._shapes[name], sampled[name])
            room -= size
        return sampled

    def _kept(self, values: Mapping, array: Callable, indices: Mapping | None) -> dict[str, Any]:
        kept = {name: array(values[name]) for name in self._computed}
        indices = {**self.sampled, **(indices or {})}
        return {**kept, **{name: kept[name].ravel()[index] for name, index in indices.items()}}

    def _compute(self, draw: tuple, indices: Mapping | None = None) -> dict[str, Any]:
        values = self._with_outputs(draw)
        derived = self._derive(values) if self._derived else {}
        return self._kept({**values, **derived}, jnp.asarray, indices)

    def _compute_in_python(
        self, draws: tuple, indices: Mapping | None = None
    ) -> dict[str, np.ndarray]:
        rows, (latents, keys) = [], draws
        for start in range(0, len(keys), 64):
            some = slice(start, start + 64)
            batch = self._program(({n: v[some] for n, v in latents.items()}, keys[some]))
            for values in zip(*batch.values(), strict=True):
                draw = dict(zip(batch, values, strict=True))
                rows.append(self._kept({**draw, **self._derive(draw)}, np.asarray, indices))
        return {name: np.array([row[name] for row in rows]) for name in self._computed}

    def __call__(
        self, latents: Mapping[str, np.ndarray], rng: np.random.Generator | None = None
    ) -> dict[str, np.ndarray]:
        """The selected values, as (draw, ...). With no `rng`, all draws share one noise."""
        values, count = dict(latents), len(next(iter(latents.values())))
        if self._computed:
            is_noisy = rng is not None and self.predictions is not None
            keys = random_keys(rng, count) if rng and is_noisy else np.tile(EXAMPLE_KEY, (count, 1))
            draws = _floats(latents), keys
            values.update((self._program if self._traceable else self._compute_in_python)(draws))
        return {name: values[name] for name in self.names}

    @property
    def entries_of_sampled(self) -> int:
        return sum(math.prod(self._shapes[name]) for name in self.names if name in self.sampled)

    def in_batches(
        self, sides: Sequence[Mapping], rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """All entries of the `sampled` sites: their names, and each side's (draw, entry) values."""
        for name in (name for name in self.names if name in self.sampled):
            shape, keys = (
                self._shapes[name],
                [random_keys(rng, len(next(iter(s.values())))) for s in sides],
            )
            size = min(max(_BATCH_ELEMENTS // max(map(len, keys)), 1), math.prod(shape))
            entries, draws = (
                self._entries(name, size),
                list(zip(map(_floats, sides), keys, strict=True)),
            )
            for start in range(0, math.prod(shape), size):
                index = np.arange(start, min(start + size, math.prod(shape)))
                places = zip(*np.unravel_index(index, shape), strict=True)
                names = np.array([f"{name}[{', '.join(map(str, place))}]" for place in places])
                padded = np.resize(index, size).astype(np.int32)
                yield names, [entries(each, padded)[:, : len(index)] for each in draws]

    def _entries(self, name: str, size: int) -> Callable:
        """From draws and flat indices to those entries of one computed site."""
        if not self._traceable:
            return lambda draws, index: self._compute_in_python(draws, {name: index})[name]

        def entries(draw: tuple, index: jax.Array) -> jax.Array:
            return self._compute(draw, {name: index})[name]

        return self.density.light_rows(entries, self._example, np.zeros(size, np.int32))

    def at(self, z: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
        """The rows at unconstrained points, as (draw, row)."""
        values = self(self.density.constrain(z), rng).values()
        return np.hstack([np.reshape(value, (len(z), -1)) for value in values], dtype=float)

    def sites_that_differ(self, before: Mapping, after: Mapping) -> dict[str, np.ndarray]:
        """By site, the rows that differ between two sets of draws of the latent sites."""
        found = {}
        for (name, first), second in zip(self(before).items(), self(after).values(), strict=True):
            slack = _ROUNDING * np.nan_to_num(np.abs(1.0 * first), posinf=0).max(axis=0)
            found[name] = ~np.isclose(first, second, 0, slack, equal_nan=True).all(axis=0).ravel()
        return found

    def differ(self, before: Mapping, after: Mapping) -> np.ndarray:
        return np.concatenate(list(self.sites_that_differ(before, after).values()))

    def places(self) -> list[tuple[NewInputs, int] | None]:
        """For each row, the new inputs that it is predicted at."""
        inputs, places = self.predictions.inputs if self.predictions else {}, list[Any]()
        for name in self.names:
            shape = self._shapes[name]
            entries = self.sampled.get(name, np.arange(math.prod(shape))) // math.prod(shape[1:])
            places += [(inputs[name], index) if name in inputs else None for index in entries]
        return places

    def row_names(self) -> list[str]:
        return self.labels.of_all(self(self.density.constrain(self.density.model.example[None])))

    def coordinate_labels(self) -> np.ndarray:
        """For each unconstrained coordinate, the label of the entry that it stands for."""
        sites = self.density.model.latents.items()
        return np.concatenate(
            [np.array(self.labels.of(n, site.shape), object)[site.entries()] for n, site in sites]
        )

    def coordinates(self) -> np.ndarray:
        """The unconstrained coordinates of the selected latent sites."""
        model = self.density.model
        chosen = np.zeros(model.dim, bool)
        for name in set(self.names) & set(model.latents) - set(self.predicted):
            chosen[model.latents[name].span] = True
        return np.flatnonzero(chosen & ~model.inert)
