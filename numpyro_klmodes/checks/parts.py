"""What the joint checks work on: both sides' judged coordinates, whole or within one mode."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ..gaussian import Gaussian
from ..gaussian.contrasts import normalised
from ..gaussian.moments import moments_of, shows_covariance, spread, tamed
from ..guides.sampler import Score
from ..montecarlo import Design
from ..reference.ambiguous import Ambiguous, Unit
from ..reference.posterior import Posterior
from .marginals import compare_rows
from .mismatch import Mismatch

FEW_DIMENSIONS = 10  # up to which draws find the worst direction with no help from gradients
_MIN_DRAWS_IN_MODE = 400  # of each side, for errors small enough to say anything
_NOTABLE_MASS = 0.1  # of a mode that is checked by itself


@dataclass(frozen=True)
class Side:
    """Unconstrained draws, all finite, and how they were made."""

    z: np.ndarray
    design: Design

    def subset(self, keep: np.ndarray | slice) -> Side:
        return Side(self.z[keep], self.design.subset(keep))

    def halves(self) -> tuple[Side, Side]:
        """One to find something on, and one to measure it on."""
        middle = len(self.z) // 2
        return self.subset(slice(middle)), self.subset(slice(middle, None))

    def columns(self, chosen: np.ndarray) -> Side:
        return self if len(chosen) == self.z.shape[1] else Side(self.z[:, chosen], self.design)

    def in_mode(self, mode: int) -> Side:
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


def by_mode(
    posterior: Posterior, guide: Side, reference: Side, units: list[Unit]
) -> Iterator[tuple[tuple[Side, Side], Gaussian, str]]:
    """Both sides whole, and within each heavy mode that both cover. `units` are a product's."""
    yield (guide, reference), posterior.modes[0].frame, ""
    shares = reference.shares
    for heavy in np.flatnonzero(shares >= _NOTABLE_MASS).tolist() if len(shares) > 1 else ():
        pair = guide.in_mode(heavy), reference.in_mode(heavy)
        if min(len(side.z) for side in pair) >= _MIN_DRAWS_IN_MODE:
            yield pair, posterior.modes[heavy].frame, f" in mode {heavy}"
    if units and len(shares) == 1:
        q, p = (
            Side(Ambiguous((tuple(units),)).gathered(s.z), s.design) for s in (guide, reference)
        )
        yield (q, p), moments_of(p.z, correlated=False).correlated(), " within the units' modes"


@dataclass(eq=False)
class Part:
    posterior: Posterior
    whole: tuple[Side, Side]  # with the coordinates that are not judged
    rough: Gaussian  # for its covariance, if draws are few
    place: str
    chosen: np.ndarray
    names: np.ndarray  # of those
    make_score: Callable[[], Score | None]

    def __post_init__(self) -> None:
        self.guide, self.reference = (side.columns(self.chosen) for side in self.whole)
        self.unit = spread(self.reference.z)

    @cached_property
    def frame(self) -> Gaussian:
        """The reference's covariance, from the first half of its draws if they suffice."""
        return self._frame(self.reference, self.chosen)

    def _frame(self, reference: Side, chosen: np.ndarray) -> Gaussian:
        if draws_suffice(reference):
            frame = moments_of(tamed(reference.halves()[0].z))
            if np.isfinite(frame.log_det):  # as it is not, if the chains are stuck
                return frame
        return self.rough.marginal(chosen)

    def mismatch_with(self, score: Score | None) -> Mismatch:
        (guide, reference), density = self.whole, self.posterior.density
        is_all = len(self.chosen) == density.dim
        frame = self.frame if is_all else self._frame(reference, np.arange(density.dim))
        return Mismatch(density, frame, guide.z, score)

    @cached_property
    def mismatch(self) -> Mismatch:
        """With the guide's own gradient, which may take a compilation."""
        return self.mismatch_with(self.make_score())

    def loadings(self, directions: np.ndarray) -> list[pd.Series]:
        """Rows of weights, as weights on standardised coordinates."""
        return [pd.Series(row, self.names) for row in normalised(directions * self.unit)]

    def describe(self, loadings: pd.Series) -> str:
        main = notable(loadings, 0.25)
        if len(main) == 1:
            return f"unconstrained {main.index[0]}{self.place}"
        terms = [f"{weight:+.2f} {name}" for name, weight in main.head(3).items()]
        return listed(terms, len(main), " ").lstrip("+") + self.place


def draws_suffice(reference: Side) -> bool:
    return shows_covariance(len(reference.z) / 2, reference.z.shape[1])


def largest_first(loadings: pd.Series) -> pd.Series:
    ordered = loadings.iloc[np.argsort(-loadings.abs().to_numpy())]
    return ordered * np.sign(ordered.iloc[0])


def notable(loadings: pd.Series, share: float) -> pd.Series:
    ordered = largest_first(loadings)
    return ordered.iloc[: max(np.count_nonzero(ordered.abs() > share * ordered.iloc[0]), 1)]


def listed(terms: list[str], count: int, separator: str) -> str:
    more = f" and {count - len(terms):,} more" if count > len(terms) else ""
    return separator.join(terms) + more
