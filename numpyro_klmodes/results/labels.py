"""Draws, axes and scalars in ArviZ's conventions."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from arviz_base import from_dict
from arviz_base.labels import BaseLabeller


def stored_name(name: str) -> str:
    """xarray reserves the slash, which `numpyro.handlers.scope` puts in names."""
    return name.replace("/", ".")


class Labels:
    """The dims and coords of a set of sites: the user's first, then the plates' names."""

    def __init__(self, coords: Mapping | None = None, dims: Mapping | None = None) -> None:
        for argument, given in (("coords", coords), ("dims", dims)):
            if given is not None and not isinstance(given, Mapping):
                raise TypeError(f"{argument} must be a dict, not a {type(given).__name__}.")
        self.coords = {dim: np.asarray(values) for dim, values in (coords or {}).items()}
        self.dims: dict[str, list[str]] = {}
        self._given = {n: [d] if isinstance(d, str) else list(d) for n, d in (dims or {}).items()}

    def add(self, name: str, shape: tuple[int, ...], plates: Sequence[str | None] = ()) -> None:
        given = self._given.get(name, [])
        if len(given) > len(shape):
            raise ValueError(f"dims[{name!r}] names {len(given)} axes, but its shape is {shape}.")
        names = [*given, *plates[len(given) :], *[None] * len(shape)][: len(shape)]
        self.dims[name] = [
            f"{name}_dim_{axis}" if dim in (None, "chain", "draw") else str(dim)
            for axis, dim in enumerate(names)
        ]
        for dim, size in zip(self.dims[name], shape, strict=True):
            if len(self.coords.get(dim, range(size))) != size:
                raise ValueError(
                    f"coords[{dim!r}] has {len(self.coords[dim])} labels, but that axis of "
                    f"site {name!r} has length {size}."
                )

    def keep_only(self, name: str, shape: tuple[int, ...], flat_indices: np.ndarray) -> None:
        """Describe a site of which only some entries are kept, along one axis."""
        axes = zip(self._axes(name, shape), np.unravel_index(flat_indices, shape), strict=True)
        entries = zip(*(np.asarray(axis)[index] for axis, index in axes), strict=True)
        self.dims[name] = [f"{name}_entry"]
        self.coords[f"{name}_entry"] = np.array([", ".join(map(str, entry)) for entry in entries])

    def _axes(self, name: str, shape: tuple[int, ...]) -> list[Any]:
        sizes = zip(self.dims[name], shape, strict=True)
        return [self.coords.get(dim, range(size)) for dim, size in sizes]

    def of(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """The label of each scalar, such as `beta[0]`."""
        labeller, dims = BaseLabeller(), self.dims[name]
        selections = (
            dict(zip(dims, entry, strict=True))
            for entry in itertools.product(*self._axes(name, shape))
        )
        return [labeller.make_label_flat(name, selection, selection) for selection in selections]

    def of_all(self, sites: Mapping[str, np.ndarray]) -> list[str]:
        """The labels of (draw, ...) arrays, in order."""
        return [label for name, value in sites.items() for label in self.of(name, value.shape[1:])]


def to_datatree(samples: Mapping[str, np.ndarray], coords: Mapping, dims: Mapping) -> Any:
    used = {dim for name in samples for dim in dims.get(name, ())}
    return from_dict(
        {"posterior": {stored_name(name): value for name, value in samples.items()}},
        coords={stored_name(dim): values for dim, values in coords.items() if dim in used},
        dims={stored_name(n): [*map(stored_name, dims[n])] for n in samples if n in dims},
        sample_dims=["chain", "draw"],
        check_conventions=False,
    )
