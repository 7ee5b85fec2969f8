"""Basins that differ in the asked rows: how to tell them apart, and what each weighs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ... import effort
from ...gaussian import independent
from ...model.job import Job
from ...model.quantities import Quantities
from ...model.symmetry import Symmetry
from ..agreement import gaps
from ..partition import NO_MODE, Masses, Partition, Shape
from ..search.candidates import NEGLIGIBLE
from ..tempering import tempered

_TELLING_ROWS, _DOF = 4, 10.0  # for each basin; and of the Student-t that stands for it
_MISTAKEN, _STRAY = 0.02, 0.03  # shares of draws: in the wrong basin, and in none that is known
_ROUGH_MASS_SE = 0.03  # enough to show a missed mode, though seldom to pass a guide
_WIDER = 1.5  # than all the draws, for the start of tempering


def is_negligible(job: Job, sets: Sequence[np.ndarray]) -> np.ndarray:
    """Whether each set of draws is far below another, both as it is and allowing for its width."""
    heights = []
    for z in sets:
        log_p, gradients = job.density.with_gradients(z[:: max(len(z) // 128, 1)])
        heights.append(
            [log_p.mean(), log_p.mean() - np.log(gradients.std(axis=0).clip(1e-150)).sum()]
        )
    found = np.array(heights)
    return (found[:, None] < found - NEGLIGIBLE).all(axis=2).any(axis=1)


@dataclass(frozen=True)
class Answers:
    """Modes in the space of the asked rows, so that each holds all its symmetric copies."""

    asked: Quantities
    columns: np.ndarray  # the rows that tell them apart
    partition: Partition

    @classmethod
    def of(cls, asked: Quantities, among: np.ndarray, sets: Sequence[np.ndarray]) -> Self | None:
        """From draws of each; None if they overlap in the rows `among`."""
        rows = [asked.at(z)[:, among] for z in sets]
        pairs = ((first, second) for i, first in enumerate(rows) for second in rows[:i])
        telling = np.unique([np.argsort(-gaps(*pair))[:_TELLING_ROWS] for pair in pairs])
        rows = [each[:, telling] for each in rows]
        floor = 1e-3 * np.vstack(rows).std(axis=0) + 1e-300
        shapes = (
            Shape(independent(r.mean(axis=0), r.std(axis=0) + floor), 0, dof=_DOF) for r in rows
        )
        partition = Partition(tuple(shapes), None)
        mistaken = max(np.mean(partition.assign(r).labels != i) for i, r in enumerate(rows))
        return None if mistaken > _MISTAKEN else cls(asked, among[telling], partition)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        labels = self.partition.assign(self.asked.at(z)[:, self.columns]).labels
        return np.where(np.isfinite(z).all(axis=1), labels, NO_MODE)

    def reordered(self, order: np.ndarray) -> Self:
        shapes = tuple(self.partition.shapes[index] for index in order)
        return type(self)(self.asked, self.columns, Partition(shapes, None))

    def _reach(self, z: np.ndarray) -> np.ndarray:
        rows = self.asked.at(z)[:, self.columns]
        return np.min([shape.gaussian.distance2(rows) for shape in self.partition.shapes], axis=0)

    def masses(self, runs: np.ndarray, known: np.ndarray) -> Masses | None:
        """From tempered runs; None if those end in other basins than the `known` draws."""
        ends = np.vstack([*runs])
        if np.mean(self._reach(ends) > self._reach(known).max()) > _STRAY:
            return None
        labels = self(ends).reshape(runs.shape[:2])
        shares = np.mean(labels[..., None] == np.arange(len(self.partition.shapes)), axis=1)
        share = shares.mean(axis=0).clip(0.5 / len(ends))
        error = (shares.std(axis=0, ddof=1) / np.sqrt(len(runs))).clip(1 / len(ends))
        # So that the error of a share comes out as measured, which for two basins is exact.
        return Masses(np.log(share), error / (share * (1 - share).clip(1e-9)) / np.sqrt(2), False)


def weighed(
    job: Job, answers: Answers, sets: Sequence[np.ndarray], symmetry: Symmetry | None
) -> Masses | np.ndarray | None:
    """The masses of the basins whose draws are `sets`, by tempering.

    If that ends in further basins, its own draws, run after run. None if it fails, or passes by a
    basin that is narrow and high.
    """
    density, z = job.density, np.vstack([each[:: max(len(each) // 256, 1)] for each in sets])
    spanning = symmetry.copies_of(z, len(z)) if symmetry else z
    base = independent(np.nanmean(spanning, axis=0), _WIDER * np.nanstd(spanning, axis=0))
    highest = max(np.median(density.log_density(each[-128:])) for each in sets)
    batches: list[np.ndarray] = []
    while len(batches) < effort.TEMPERED_BATCHES:
        if (batch := tempered(job, base)) is None:
            return None
        batches.append(batch.z)
        ends = np.vstack([*(runs := np.concatenate(batches))])
        if density.log_density(ends).max() < highest:
            return None
        if (masses := answers.masses(runs, z)) is None:
            return ends
        if masses.share_se.max() < _ROUGH_MASS_SE:
            break
    return masses
