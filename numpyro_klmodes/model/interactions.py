"""The blocks of coordinates that are independent given the rest, read off the gradient."""

import itertools

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from .. import effort
from ..effort import BLOCK_ROWS, MAX_LAYERS_OF_UNITS, MAX_UNIT, MAX_UNIT_LINKS
from .density import Density

_ROUNDING = 1e-9  # relative to a gradient's entry


def layers_of(
    density: Density, z: np.ndarray, far: np.ndarray, scales: np.ndarray, among: np.ndarray
) -> list[list[np.ndarray]]:
    """Groups of units, such as the entries of a plate. No two units in a group interact.

    `among` masks the coordinates that may be in one. Links are sought at a typical point `z`, and
    among `far` ones, since those that have died away in one place may show in another.
    """
    among, every, points = among.copy(), np.arange(density.dim), np.vstack([z, far[:1]])
    if among.sum() * len(points) > effort.LINK_PROBES(density):
        return []
    for site in density.model.latents.values():
        if len(own := every[site.span]) > MAX_UNIT:  # so that a dense site costs two probes
            ends = _links(density, points[:1], scales, own[[0, -1]])
            among[own] &= ends.sum(axis=1)[own[[0, -1]]].min() <= MAX_UNIT_LINKS
    links = _links(density, points, scales, every[among])
    degrees = np.where(among, links.sum(axis=1), np.inf)
    links = ((links + links.T + sparse.eye_array(density.dim)) > 0).tocsr()
    limits = np.unique(degrees[degrees <= MAX_UNIT_LINKS])
    options = (_islands(links, every[degrees <= limit]) for limit in limits)
    units = max(options, key=lambda found: sum(map(len, found)), default=[])
    coupled = np.setdiff1d(every[degrees <= MAX_UNIT_LINKS], np.concatenate([[], *units]))
    layers = _coloured(links, units + _twins(links, coupled))
    return [layer for layer in layers if _keep_apart(density, layer, z, far, scales)]


def _keep_apart(
    density: Density, units: list[np.ndarray], z: np.ndarray, far: np.ndarray, scales: np.ndarray
) -> bool:
    """Whether half the units ignore far moves of the rest, as those of a mixture do not."""
    held, moved = np.concatenate(units[::2]), np.concatenate(units[1::2])
    points = np.tile(z, (1 + len(far), 1))
    points[1:, moved] = far[:, moved]
    return not _changes(density, points, scales)[:, held].any()


def _changes(density: Density, points: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The entries of the gradient that differ from those at the first point."""
    before, *after = density.with_gradients(points)[1]
    with np.errstate(all="ignore"):
        gaps = np.abs(after - before)
    return np.isfinite(gaps) & (gaps > _ROUNDING * (np.abs(before) + 1 / scales))


def _links(
    density: Density, points: np.ndarray, scales: np.ndarray, moved: np.ndarray
) -> sparse.csr_array:
    """For each moved coordinate, those whose gradient changes with it."""
    pairs = [np.empty((2, 0), int)]
    for z, start in itertools.product(points, range(0, len(moved), BLOCK_ROWS)):
        some = moved[start : start + BLOCK_ROWS]
        steps = scales * (np.r_[-1, some][:, None] == np.arange(density.dim))
        rows, columns = np.nonzero(_changes(density, z + steps, scales))
        pairs.append(np.array([some[rows], columns]))
    found = np.hstack(pairs)
    return sparse.csr_array((np.ones(found.shape[1]), tuple(found)), (density.dim,) * 2) > 0


def _islands(links: sparse.csr_array, kept: np.ndarray) -> list[np.ndarray]:
    """The small pieces into which these coordinates fall, without the others."""
    labels = connected_components(links[kept][:, kept], directed=False)[1]
    pieces = np.split(kept[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels))[:-1])
    small = [piece for piece in pieces if len(piece) <= MAX_UNIT]
    return small if len(small) > 1 else []


def _twins(links: sparse.csr_array, coupled: np.ndarray) -> list[np.ndarray]:
    """Coordinates with the same links belong together, as those of one point in a network do."""
    groups: dict[bytes, list[int]] = {}
    for index in coupled:
        groups.setdefault(np.sort(_linked(links, index)).tobytes(), []).append(index)
    return [np.array(group) for group in groups.values() if len(group) <= MAX_UNIT]


def _linked(links: sparse.csr_array, index: int) -> np.ndarray:
    return links.indices[links.indptr[index] : links.indptr[index + 1]]


def _coloured(links: sparse.csr_array, units: list[np.ndarray]) -> list[list[np.ndarray]]:
    colours, layers = np.full(links.shape[0], -1), dict[int, list[np.ndarray]]()
    for unit in units:
        taken = {colour for index in unit for colour in colours[_linked(links, index)].tolist()}
        colours[unit] = colour = next(free for free in itertools.count() if free not in taken)
        layers.setdefault(colour, []).append(unit)
    return [layer for layer in layers.values() if len(layer) > 1][:MAX_LAYERS_OF_UNITS]
