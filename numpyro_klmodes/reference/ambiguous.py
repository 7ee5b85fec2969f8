"""Units that each have several modes, held as a product, and a Markov step between those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..effort import DENSE_LIMIT
from ..gaussian import Gaussian, from_root, independent
from ..model.job import Job
from ..montecarlo import Design
from .partition import NEGLIGIBLE_SHARE, Partition, Shape

_EVEN = 0.2  # of the proposals ignore the rough masses, which may be far off
_ROUNDING = 1e-3  # nats
_SHOWN_SHARE = 0.002  # outside its first mode, from which a unit is reported


@dataclass(frozen=True, eq=False)
class Unit:
    coordinates: np.ndarray
    shapes: tuple[Shape, ...]  # heaviest first, by a rough mass

    @cached_property
    def shares(self) -> np.ndarray:
        return special.softmax([shape.log_mass for shape in self.shapes])

    @property
    def precision(self) -> np.ndarray:
        """The mean of its modes'."""
        roots = [shape.gaussian.weights(np.eye(len(self.coordinates))) for shape in self.shapes]
        return np.mean([root.T @ root for root in roots], axis=0)

    def labels(self, own: np.ndarray) -> np.ndarray:
        return Partition(self.shapes, None).assign(own).labels

    def carried(self, own: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Each row to the like place in another mode."""
        white, moved = np.zeros((2, *own.shape))
        for label in np.unique(old):
            white[old == label] = self.shapes[label].gaussian.whiten(own[old == label])
        for label in np.unique(new):
            moved[new == label] = self.shapes[label].gaussian.colour(white[new == label])
        return moved

    def name(self, labels: np.ndarray) -> str:
        """From the labels of all coordinates: `x[7, 0]` and `x[7, 1]` make `x[7]`."""
        rows: dict[str, list[str]] = {}
        for label in labels[self.coordinates]:
            rows.setdefault(label.rpartition(", ")[0] or label, []).append(label)
        return ", ".join(f"{row}]" if own[1:] else own[0] for row, own in rows.items())


class Ambiguous(NamedTuple):
    layers: tuple[tuple[Unit, ...], ...] = ()  # within one, units are independent given the rest

    @property
    def units(self) -> list[Unit]:
        return [unit for layer in self.layers for unit in layer]

    def labels(self, z: np.ndarray) -> np.ndarray:
        """As (draw, unit)."""
        found = [unit.labels(z[:, unit.coordinates]) for unit in self.units]
        return np.array(found, int).reshape(len(found), len(z)).T

    def combinations(self, most: int) -> np.ndarray:
        """The likeliest labels as (combination, unit), without those that are negligible."""
        labels, shares = np.empty((1, 0), int), np.ones(1)
        for unit in self.units:
            joint = np.outer(shares, unit.shares / unit.shares[0]).ravel()
            kept = np.argsort(-joint)[: min(most, np.sum(joint > NEGLIGIBLE_SHARE))]
            earlier, own = np.divmod(kept, len(unit.shapes))
            labels, shares = np.c_[labels[earlier], own], joint[kept]
        return labels

    def carried(self, z: np.ndarray, labels: np.ndarray) -> np.ndarray:
        z = z.copy()
        for unit, old, new in zip(self.units, self.labels(z).T, labels.T, strict=True):
            z[:, unit.coordinates] = unit.carried(z[:, unit.coordinates], old, new)
        return z

    def gathered(self, z: np.ndarray) -> np.ndarray:
        """With each unit in its first mode."""
        return self.carried(z, np.zeros((len(z), len(self.units)), int))

    def shuffled(self, rng: np.random.Generator, z: np.ndarray) -> np.ndarray:
        """With each unit in any of its modes, all alike."""
        counts = np.array([len(unit.shapes) for unit in self.units], int)
        return self.carried(z, rng.integers(counts, size=(len(z), len(counts))))

    def frame(self, at_one: Gaussian) -> Gaussian:
        """A Gaussian at one combination, made tight enough for each unit's other modes."""
        if at_one.dim > DENSE_LIMIT:
            sd = at_one.conditional_sd.copy()
            for unit in self.units:
                sd[unit.coordinates] = np.diag(unit.precision) ** -0.5
            return independent(at_one.loc, sd)
        covariance = (root := at_one.cholesky()) @ root.T
        for unit in self.units:
            covariance[unit.coordinates] = covariance[:, unit.coordinates] = 0
            covariance[np.ix_(*[unit.coordinates] * 2)] = np.linalg.inv(unit.precision)
        return from_root(at_one.loc, np.linalg.cholesky(covariance))

    def jumped(self, job: Job, z: np.ndarray, log_p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """After a Metropolis step of each unit of each draw."""
        for layer in self.layers:
            moved, expected = z.copy(), log_p.copy()
            for unit in layer:
                rows, own, gains = _accepted(job, unit, z, log_p)
                moved[np.ix_(rows, unit.coordinates)] = own
                expected[rows] += gains
            # The units' gains add up unless they interact somewhere that was not probed.
            holds = np.abs(job.density.log_density(moved) - expected) < _ROUNDING
            z, log_p = np.where(holds[:, None], moved, z), np.where(holds, expected, log_p)
        return z, log_p

    def table(
        self, names: np.ndarray, z: np.ndarray, design: Design, guide: np.ndarray | None = None
    ) -> pd.DataFrame:
        """Each unit's modes with their shares of the draws `z`, and of the guide's."""
        rows, columns = [], ["unit", "mode", "posterior_mass", "posterior_mass_se", "guide_mass"]
        for unit in self.units:
            modes = np.arange(len(unit.shapes))
            theirs, ours = (
                1.0 * (unit.labels(each[:, unit.coordinates]) == modes[:, None])
                for each in (z, z if guide is None or not len(guide) else guide)
            )
            masses, held = theirs.mean(axis=1), ours.mean(axis=1)
            if min(masses[0], held[0]) < 1 - _SHOWN_SHARE:
                errors = design.error_of_mean(theirs)[0].clip(1 / len(z))
                found = np.c_[masses, errors, held][np.argsort(-masses, kind="stable")]
                rows += [(unit.name(names), mode, *row) for mode, row in enumerate(found)]
        table = pd.DataFrame(rows, columns=columns).set_index(columns[:2])
        return table.drop(columns="guide_mass") if guide is None else table


NO_UNITS = Ambiguous()


def _accepted(job: Job, unit: Unit, z: np.ndarray, log_p: np.ndarray) -> Sequence[np.ndarray]:
    """The draws in which the unit jumps, its new values there, and the gains in log density."""
    chances = (1 - _EVEN) * unit.shares + _EVEN / len(unit.shares)
    own = z[:, unit.coordinates]
    old, new = unit.labels(own), job.rng.choice(len(chances), len(z), p=chances)
    own = unit.carried(own, old, new)
    rows = np.flatnonzero((new != old) & (unit.labels(own) == new))  # or there is no way back
    trial = z[rows]
    trial[:, unit.coordinates] = own[rows]
    gains = job.density.log_density(trial) - log_p[rows]
    offsets = np.array([shape.gaussian.log_det for shape in unit.shapes]) - np.log(chances)
    is_taken = gains + offsets[new[rows]] - offsets[old[rows]] > -job.rng.exponential(
        size=len(rows)
    )
    return rows[is_taken], own[rows[is_taken]], gains[is_taken]
