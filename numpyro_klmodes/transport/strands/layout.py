"""Which coordinates are global, and how the others line up in units along their plates."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import effort
from ...model.density import Density
from ..hierarchy import smallest_sites

_MAX_REACH, _MAX_LINKED = 4, 8  # steps that a series looks back; entries of its unit
_MAX_UNIT = 24  # entries, as each takes a probe of the curvature
_LINK = 0.02  # change in another unit's gradient, relative to the moved one's
_NUDGE = 1e-4


@dataclass(frozen=True)
class Strand:
    """Sites that share a long axis. Given the globals, a unit touches its two neighbours at most.

    A series that looks back over several steps has so many in each unit.
    """

    sites: tuple[tuple[int, tuple[int, ...], int], ...]  # start, shape and long axis of each
    reach: int = 0  # none, if the units are taken as independent
    has_links: bool = False  # to other units, near or far

    @property
    def length(self) -> int:
        _, shape, axis = self.sites[0]
        return shape[axis]

    @property
    def shape(self) -> tuple[int, int]:
        """(unit, entry)."""
        steps, width = max(self.reach, 1), sum(np.prod(s[1]) for s in self.sites) // self.length
        return -(-self.length // steps), int(steps * width)

    def units(self, z: Any) -> Any:
        """From one flat row, with zeros to fill the last unit."""
        xp, (count, size) = z.__array_namespace__(), self.shape
        parts = [
            xp.moveaxis(z[start : start + np.prod(shape)].reshape(shape), axis, 0)
            for start, shape, axis in self.sites
        ]
        flat = xp.concatenate([part.reshape(self.length, -1) for part in parts], axis=1).ravel()
        return xp.pad(flat, (0, count * size - flat.size)).reshape(count, size)

    def pieces(self, units: Any) -> dict[int, Any]:
        """The inverse, as flat sites by their start."""
        xp, sizes = units.__array_namespace__(), [np.prod(shape) for _, shape, _ in self.sites]
        rows = units.ravel()[: sum(sizes)].reshape(self.length, -1)
        parts = xp.split(rows, np.cumsum(sizes)[:-1] // self.length, axis=1)
        return {
            start: xp.moveaxis(part.reshape(-1, *shape[:axis], *shape[axis + 1 :]), 0, axis).ravel()
            for part, (start, shape, axis) in zip(parts, self.sites, strict=True)
        }


@dataclass(frozen=True)
class Layout:
    spans: tuple[tuple[int, int], ...]  # of the global sites
    strands: tuple[Strand, ...]

    @property
    def shared(self) -> np.ndarray:
        """The global coordinates."""
        return np.concatenate([np.zeros(0, int), *(np.arange(*span) for span in self.spans)])

    def units(self, dim: int) -> list[list[np.ndarray]]:
        """The coordinates of each unit, in layers within which they are independent."""
        apart = (strand for strand in self.strands if not strand.has_links)
        return [list(strand.units(np.arange(dim))) for strand in apart]

    def globals_of(self, z: Any) -> Any:
        return z.__array_namespace__().concatenate([z[:0], *(z[a:b] for a, b in self.spans)])

    def joined(self, shared: Any, units: list) -> Any:
        """One flat row."""
        xp, ends = (
            shared.__array_namespace__(),
            np.cumsum([b - a for a, b in self.spans], dtype=int),
        )
        pieces = dict(zip((a for a, _ in self.spans), xp.split(shared, ends), strict=False))
        for strand, own in zip(self.strands, units, strict=True):
            pieces |= strand.pieces(own)
        return xp.concatenate([pieces[start] for start in sorted(pieces)])


def layout_of(density: Density, z: np.ndarray, scales: np.ndarray) -> Layout:
    """`z` is a typical point, and `scales` are rough conditional sds there."""
    model, spans, by_length = density.model, [], defaultdict[int, list](list)
    shared = smallest_sites(model, np.ones(model.dim, bool), effort.GLOBALS(density))
    for site in model.latents.values():
        start, stop, shape = site.span.start, site.span.stop, site.free_shape or (1,)
        if start in shared or start == stop:
            spans += [(start, stop)] * (start < stop)
            continue
        shape = shape if stop - start <= _MAX_UNIT * max(shape) else (stop - start,)
        by_length[max(shape)].append((start, shape, int(np.argmax(shape))))
    strands = []
    for sites in by_length.values():
        whole = Strand(tuple(sites))
        strands += [whole] if whole.shape[1] <= _MAX_UNIT else [Strand((site,)) for site in sites]
    return Layout(tuple(spans), tuple(_with_reach(density, each, z, scales) for each in strands))


def _with_reach(density: Density, strand: Strand, z: np.ndarray, scales: np.ndarray) -> Strand:
    """Links to far units, as on a map, are left to the sampler."""
    index = strand.units(np.arange(density.dim))
    places = np.linspace(0, strand.length - 1, 6).astype(int)[1:-1]
    points = np.tile(z, (1 + len(places), 1))
    for point, own in zip(points[1:], index[places], strict=True):
        point[own] += _NUDGE * scales[own] * np.linspace(1, 2, len(own))
    before, *after = density.with_gradients(points)[1] * scales
    reach = 0
    for place, slopes in zip(places, after, strict=True):
        change = np.nan_to_num(np.abs(slopes - before))[index].max(axis=1)
        reach = np.abs(np.flatnonzero(change > _LINK * change[place]) - place).max(initial=reach)
    is_series = reach <= _MAX_REACH and reach * strand.shape[1] <= _MAX_LINKED
    return replace(strand, reach=int(reach * is_series), has_links=bool(reach))
