"""The modes of each unit given the rest, with all the units of a layer redrawn at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...gaussian import Gaussian, from_root
from ...gaussian.swarm import PADDING, climb_blocks
from ...model.density import Density
from ..ambiguous import Unit
from ..partition import MUCH_WIDER, NEGLIGIBLE_SHARE, Shape

_STEPS = 60
_SAME_PLACE = 1.0  # scales
_NUDGE, _OFF_PEAK = 0.1, 0.1  # scales, for the curvature; and squared sds from a peak
_APART, _VALLEY = 4.0, 3.0  # sds and nats between two modes, or NUTS crosses by itself
_RESTLESS = 0.15  # of a unit's climbs
_DOF = 10.0


class Layer:
    """Units that are independent given the rest of the point `z`."""

    def __init__(
        self, density: Density, units: Sequence[np.ndarray], z: np.ndarray, scales: np.ndarray
    ) -> None:
        self._density, self._units, self._z, self._scales = density, units, z, scales
        self._blocks = np.full((len(units), max(map(len, units))), PADDING)
        for block, unit in zip(self._blocks, units, strict=True):
            block[: len(unit)] = unit
        self.has_several_peaks = False  # in some unit, however unequal

    def ends_from(self, starts: np.ndarray) -> np.ndarray:
        """Of climbs in which the units begin as in these rows."""
        z, own = np.tile(self._z, (len(starts), 1)), np.concatenate(self._units)
        z[:, own] = starts[:, own]
        away = ((z - self._z) / self._scales)[:, self._blocks] * (self._blocks != PADDING)
        reach = 1 + np.linalg.norm(away, axis=2) / 10  # so that a climb keeps to its basin
        slopes = self._density.with_gradients
        return climb_blocks(slopes, z, self._blocks, self._scales, reach, _STEPS)

    def restless(self, ends: np.ndarray) -> list[np.ndarray]:
        """The units in which many climbs were alone in their place."""
        return [self._units[i] for i, each in self._places(ends).items() if each.unseen > _RESTLESS]

    def _places(self, ends: np.ndarray) -> dict[int, Places]:
        """For the units whose climbs did not all end where the first did."""
        white = ends / self._scales
        apart = np.abs(white - white[0])[:, self._blocks] * (self._blocks != PADDING)
        spread = np.flatnonzero(apart.max(axis=(0, 2)) > _SAME_PLACE).tolist()
        return {index: _distinct(white[:, self._units[index]]) for index in spread}

    def modes(self, ends: np.ndarray, most: int | None = None) -> list[Unit]:
        """Each unit whose climbs ended apart, with its modes that matter by Laplace's method.

        Given `most`, only so many of those that have several peaks, as each costs evaluations.
        """
        places = self._places(ends)
        peaks: dict[int, list[Gaussian]] = {index: [] for index in places}
        for turn in range(max((len(each.rows) for each in places.values()), default=0)):
            units = {i: self._units[i] for i, each in places.items() if turn < len(each.rows)}
            points = {i: ends[places[i].rows[turn], unit] for i, unit in units.items()}
            for index, gaussian in self._laplace(points).items():
                peaks[index].append(gaussian)
        chosen = [i for i, own in peaks.items() if len(own) > (most is not None)][:most]
        heights = iter(self._heights([(self._units[i], g.loc) for i in chosen for g in peaks[i]]))
        shapes = {
            i: [
                Shape(g, h + g.log_det, dof=_DOF)
                for g in peaks[i]
                if np.isfinite(h := next(heights))
            ]
            for i in chosen
        }
        self.has_several_peaks = any(len(found) > 1 for found in shapes.values())
        return [self._unit(self._units[i], found) for i, found in shapes.items() if found]

    def _heights(self, moves: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """With one unit's coordinates at a time set to these values."""
        z = np.tile(self._z, (len(moves), 1))
        for row, (unit, values) in zip(z, moves, strict=True):
            row[unit] = values
        return self._density.log_density(z)

    @np.errstate(over="ignore")
    def _laplace(self, points: dict[int, np.ndarray]) -> dict[int, Gaussian]:
        """Without the points that are no peak."""
        moves = [(self._units[index], point) for index, point in points.items()]
        z, size = self._z.copy(), self._blocks.shape[1]
        nudges = np.zeros((size, len(z)))
        for unit, point in moves:
            z[unit], nudges[np.arange(len(unit)), unit] = point, _NUDGE * self._scales[unit]
        slopes = self._density.with_gradients(np.vstack([z, z + nudges, z - nudges]))[1]
        slopes, found = np.where(np.isfinite(slopes), slopes, np.nan) * self._scales, {}
        for index, (unit, point) in zip(points, moves, strict=True):
            curvature = (slopes[1 + size :, unit] - slopes[1 : 1 + size, unit])[: len(unit)]
            if not np.isfinite(curvature.sum()):
                continue
            values, axes = np.linalg.eigh((curvature + curvature.T) / (4 * _NUDGE))
            if values[0] > 0 and np.sum((slopes[0, unit] @ axes) ** 2 / values) < _OFF_PEAK:
                root = axes / np.sqrt(values) @ axes.T
                found[index] = from_root(point, self._scales[unit, None] * root)
        return found

    def _unit(self, coordinates: np.ndarray, shapes: list[Shape]) -> Unit:
        first, *others = sorted(shapes, key=lambda shape: -shape.log_mass)
        kept = [first]
        for shape in others:
            matters = shape.log_mass > first.log_mass + np.log(NEGLIGIBLE_SHARE)
            if matters and self._is_cut_off(coordinates, shape, kept):
                kept.append(shape)
        return Unit(coordinates, tuple(kept))

    def _is_cut_off(self, coordinates: np.ndarray, shape: Shape, others: list[Shape]) -> bool:
        ours = shape.gaussian
        theirs = min((other.gaussian for other in others), key=lambda g: g.distance2(ours.loc))
        if max(ours.distance2(theirs.loc), theirs.distance2(ours.loc)) < _APART**2:
            return False
        if abs(ours.log_det - theirs.log_det) > MUCH_WIDER * ours.dim:  # as a spike and its slab
            return True
        # Denser towards the ends, since the valley lies close to a narrow mode.
        shares = np.r_[0, 1, 1 / (1 + np.exp(np.linspace(-4, 4, 11)))]
        path = [(coordinates, ours.loc + share * (theirs.loc - ours.loc)) for share in shares]
        heights = self._heights(path)
        return bool(heights.min() < heights[:2].min() - _VALLEY)


class Places(NamedTuple):
    """Where one unit's climbs ended."""

    rows: list[int]  # one for each place
    unseen: float  # the share of the climbs that were alone in theirs


def _distinct(white: np.ndarray) -> Places:
    rows, alone, left = [], 0, np.arange(len(white))
    while len(left):
        is_near = ~(np.abs(white[left] - white[left[0]]).max(axis=1) > _SAME_PLACE)
        rows.append(int(left[0]))
        alone, left = alone + int(is_near.sum() == 1), left[~is_near]
    return Places(rows, alone / len(white))
