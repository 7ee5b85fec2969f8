"""One side of a comparison: the guide's draws or the reference's."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..montecarlo import Design
from .marginals import compare_rows


@dataclass(frozen=True)
class Side:
    """Unconstrained draws, all finite, and how they were made."""

    z: np.ndarray
    design: Design

    def subset(self, keep: np.ndarray | slice) -> "Side":
        return Side(self.z[keep], self.design.subset(keep))

    def halves(self) -> tuple["Side", "Side"]:
        """One to find something on, and one to measure it on."""
        middle = len(self.z) // 2
        return self.subset(slice(middle)), self.subset(slice(middle, None))

    def columns(self, chosen: np.ndarray) -> "Side":
        return self if len(chosen) == self.z.shape[1] else Side(self.z[:, chosen], self.design)

    def in_mode(self, mode: int) -> "Side":
        return Side(self.z[self.design.labels == mode], Design(self.design.independent))

    @property
    def shares(self) -> np.ndarray:
        assert self.design.labels is not None
        return np.bincount(self.design.labels) / len(self.z)


def along(directions: np.ndarray, guide: Side, reference: Side) -> pd.DataFrame:
    """The row statistics of both sides along these rows of weights."""
    centre = reference.z.mean(axis=0)
    projections = (directions @ (side.z - centre).T for side in (guide, reference))
    return compare_rows(next(projections), next(projections), guide.design, reference.design)
