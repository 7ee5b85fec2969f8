"""The search by block: from a good point, one unit or one coordinate moves at a time.

A blind start needs all of them to land well at once, which is rare where there are many.
"""

from collections.abc import Sequence

import numpy as np

from ... import effort
from ...gaussian import Gaussian, independent
from ...model.interactions import layers_of
from ...model.job import Job
from ...model.starts import Starts
from ..ambiguous import Ambiguous
from .redraws import Layer
from .scans import scan

_FROM_SCANS = 16  # summits of a unit that are weighed
_UNRESOLVED = 0.02  # of a prior, from which its scan counts as unfinished


class Blocks:
    """`scales` are the conditional sds at a mode.

    Attributes
    ----------
    has_rugged_units
        Whether some unit has several peaks, however unequal.
    scanned, rugged, unfinished
        Coordinates: all that were scanned, those with many peaks, and those not seen in full.
    """

    def __init__(
        self,
        job: Job,
        starts: Starts,
        z: np.ndarray,
        scales: np.ndarray,
        left_out: Sequence[str],
        known: Sequence[list[np.ndarray]] = (),
    ) -> None:
        """The sites `left_out` are in no unit, as their modes would only be relabellings.

        `known` are layers that serve where it would cost too much to find them.
        """
        self._density, self._starts, model = job.density, starts, job.density.model
        among, sizes = ~model.inert, np.zeros(model.dim)
        for name, site in model.latents.items():
            among[site.span] &= name not in left_out
            sizes[site.span] = site.size
        typical = z + scales * job.rng.normal(size=model.dim)
        far = starts.blind(effort.REDRAWS(job.density))
        self.layers = layers_of(job.density, typical, far, scales, among) or list(known)
        in_units = np.concatenate([[], *(unit for layer in self.layers for unit in layer)])
        others = np.setdiff1d(np.flatnonzero(~model.inert), in_units)
        count = effort.SCANNED_COORDINATES(job.density, effort.SCAN_PILOT)
        self._others = others[np.argsort(sizes[others], kind="stable")][:count]
        self._ripples = np.full(model.dim, np.inf)
        self.has_rugged_units, self.scan_points = False, 0
        self.scanned, self.rugged, self.unfinished = set[int](), set[int](), set[int]()

    @property
    def has_rugged_globals(self) -> bool:
        return not self.rugged.isdisjoint(self._others.tolist())

    def refined(self, scales: np.ndarray) -> np.ndarray:
        """No wider than the ripples that scans have shown, which a broad mode smooths over."""
        return np.fmin(scales, self._ripples)

    def redrawn(
        self,
        z: np.ndarray,
        scales: np.ndarray,
        hints: Sequence[np.ndarray],
        *,
        may_scan: bool = True,
        most: int | None = None,
    ) -> tuple[np.ndarray, Ambiguous]:
        """With each unit that has several peaks at its heaviest, and those that are ambiguous."""
        z, found, scales = z.copy(), [], self.refined(scales)
        for units in self.layers:
            starts = np.vstack([z, -z, *hints, self._starts.blind(effort.REDRAWS(self._density))])
            layer = Layer(self._density, units, z.copy(), scales)
            ends = layer.ends_from(starts)
            if may_scan and len(more := self._from_scans(layer.restless(ends), ends[0], scales)):
                layer = Layer(self._density, units, z.copy(), self.refined(scales))
                ends = np.vstack([ends, layer.ends_from(more)])
            modes = layer.modes(ends, most)
            self.has_rugged_units |= layer.has_several_peaks
            for unit in modes:
                z[unit.coordinates] = unit.shapes[0].gaussian.loc
            found.append(tuple(unit for unit in modes if unit.shapes[1:]))
        return z, Ambiguous(tuple(filter(None, found)))

    def _from_scans(self, units: list[np.ndarray], z: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Further starts for these units."""
        starts, spent = np.tile(z, (_FROM_SCANS * bool(units), 1)), self.scan_points
        for unit in units:
            if self.scan_points - spent > effort.SCAN_POINTS(self._density):
                self.unfinished.update(unit.tolist() if self.rugged else ())
                continue
            summits = [summit for summit, _ in self._summits(z, scales, unit, unit)]
            for row, summit in zip(starts, summits, strict=False):
                row[unit] = summit.loc[unit]
            if summits and not self.rugged.isdisjoint(unit):
                self._ripples[unit] = summits[0].sd[unit]
        return starts

    def summits(self, z: np.ndarray, scales: np.ndarray) -> list[tuple[Gaussian, float]]:
        """Of scans along the coordinates that are in no unit, and their heights; highest first."""
        return self._summits(z, scales, self._others, np.arange(len(z)))

    def _summits(
        self, z: np.ndarray, scales: np.ndarray, indices: np.ndarray, among: np.ndarray
    ) -> list[tuple[Gaussian, float]]:
        density, found = self._density, list[Gaussian]()
        nudges = scales * (np.r_[-1, indices][:, None] == np.arange(len(z)))
        slopes = density.with_gradients(z + 30 * nudges)[1][:, among] * scales[among]
        for index, slope in zip(indices.tolist(), slopes[1:], strict=True):
            pull = np.nan_to_num(np.abs(slope - slopes[0])) * (among != index)
            partners = among[np.argsort(-pull)[: np.count_nonzero(pull)]]
            result = scan(density, z, scales, index, self._starts.prior_of(index), partners)
            found += map(independent, result.summits, result.scales, strict=True)
            self.scan_points += result.points
            self.scanned.add(index)
            self.rugged.update([index] * result.is_rugged)
            self.unfinished.update([index] * (result.unresolved > _UNRESOLVED))
        heights = density.log_density(np.reshape([each.loc for each in found], (-1, len(z))))
        return sorted(zip(found, heights.tolist(), strict=True), key=lambda pair: -pair[1])
