"""The checks on several unconstrained coordinates at once: spread, shift and shape."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ..diagnostics import directions, shape
from ..diagnostics.directions import Side
from ..diagnostics.shift import Shift, largest_shift
from ..diagnostics.verdict import Check, ratio_check, share_check
from ..fitting.draws import GuideDraws, Score
from ..numerics.gaussian import DENSE_LIMIT, Gaussian
from ..numerics.mixture import moments_of
from ..posterior.pooled import Posterior
from ..results.verdicts import Tolerances
from .suspects import Mismatch, suspect_directions

_DRAWS_PER_DIMENSION = 10  # from which draws give a covariance that is good enough to whiten by
_FEW_DIMENSIONS = 10  # up to which they also find the narrowest direction unaided
_MAX_PAIRED = 1000  # dimensions, of which every pair is compared
_MAX_BLOCKS = 8


@dataclass
class _Part:
    """The two sides, whole or within one mode, and what has been measured on them."""

    mode: int | None
    guide: Side
    reference: Side
    frame: Gaussian
    whole: tuple[Side, Side]  # with the coordinates that are not judged
    ratios: list[tuple[pd.DataFrame, np.ndarray]]
    shift: Shift
    shapes: list[tuple[shape.Distance, str]] = field(default_factory=list)

    @property
    def place(self) -> str:
        return "" if self.mode is None else f" in mode {self.mode}"


class JointComparison:
    """Measures spread and shift when made; `look_closer` adds what needs the guide's gradient."""

    def __init__(
        self,
        guide: Side,
        reference: Side,
        posterior: Posterior,
        chosen: np.ndarray,
        names: np.ndarray,
    ) -> None:
        self._posterior, self._chosen, self._names = posterior, chosen, names[chosen]
        large = len(chosen) > DENSE_LIMIT
        suspects = (suspect_directions(posterior, reference) if large else guide.z[:0])[:, chosen]
        self._parts = []
        for mode, whole in directions.by_mode(guide, reference).items():
            q, p = (side.columns(chosen) for side in whole)
            frame, ratios = (
                self._frame(p, mode, chosen),
                directions.worst_directions(q, p, suspects),
            )
            pulls = None
            if not _draws_suffice(p):
                pulls = self._mismatch(whole, mode, None).pulls()[:, chosen]
            shift = largest_shift(q, p, frame, pulls)
            self._parts.append(_Part(mode, q, p, frame, whole, [ratios], shift))

    def _frame(self, reference: Side, mode: int | None, chosen: np.ndarray) -> Gaussian:
        if _draws_suffice(reference):
            frame = moments_of(directions.tamed(reference.halves()[0].z))
            if np.all(np.diag(frame.root) != 0):  # as it is not, if the chains are stuck
                return frame
        return self._posterior.frame(mode or 0).marginal(chosen)

    def _mismatch(
        self, whole: tuple[Side, Side], mode: int | None, score: Score | None
    ) -> Mismatch:
        target = self._posterior.target
        return Mismatch(
            target, self._frame(whole[1], mode, np.arange(target.dim)), whole[0].z, score
        )

    def look_closer(self, draws: GuideDraws, rng: np.random.Generator) -> None:
        dim = len(self._chosen)
        score = draws.make_score() if dim > 2 else None
        # Particles have no shape of their own.
        is_smooth = len(np.unique(draws.z[:1000, self._chosen[0]])) > 0.9 * len(draws.z[:1000])
        for part in self._parts[1:] or self._parts:
            axes = [np.eye(dim)]
            if dim > 2:
                mismatch = self._mismatch(part.whole, part.mode, score)
                axes = list(self._bends(part, mismatch))
            if dim > _FEW_DIMENSIONS:
                found = mismatch.extremes(rng)[:, self._chosen]
                rests = part.guide.halves()[1], part.reference.halves()[1]
                part.ratios.append((directions.along(found, *rests), found))
                pulls = mismatch.pulls()[:, self._chosen]
                part.shift = largest_shift(part.guide, part.reference, part.frame, pulls)
            if is_smooth:
                part.shapes = list(self._shapes(part, axes))

    def _bends(self, part: _Part, mismatch: Mismatch) -> Iterator[np.ndarray]:
        yield mismatch.bends()[:, self._chosen]
        # Gradients are blind to hard edges, and to the shape of a guide that has no density.
        if len(self._chosen) <= _MAX_PAIRED:
            worst = shape.entangled(part.guide.halves()[0].z, part.reference.halves()[0].z)
            yield 1.0 * (np.arange(len(self._chosen)) == worst[:, None])

    def _shapes(self, part: _Part, spans: list[np.ndarray]) -> Iterator[tuple[shape.Distance, str]]:
        unit, dim = directions.spread(part.reference.z), len(self._chosen)
        for axes in spans:
            for count in range(1, min(len(axes), dim) + 1):
                loadings = np.linalg.norm(_normalised(axes[:count] * unit), axis=0)
                notable = _notable(pd.Series(loadings, self._names), 0.4)
                where = _listed(list(notable.index[: shape.MAX_AXES]), len(notable), ", ")
                yield shape.shape_distance(part.guide, part.reference, axes[:count]), where
        for name, columns in self._blocks().items():
            q, p = part.guide.columns(columns), part.reference.columns(columns)
            distance = shape.radius_distance(q, p, part.frame.marginal(columns))
            yield distance, f"{name} about the centre"

    def _blocks(self) -> dict[str, np.ndarray]:
        """Sets of the judged coordinates that may share a scale: all, and the largest sites."""
        model, blocks = self._posterior.target.model, {"all sites": np.arange(len(self._chosen))}
        for name, site in model.latents.items():
            own = np.flatnonzero(
                (self._chosen >= site.span.start) & (self._chosen < site.span.stop)
            )
            blocks = {name: own} if len(own) == len(self._chosen) else {**blocks, name: own}
        largest = sorted(blocks, key=lambda name: -len(blocks[name]))[:_MAX_BLOCKS]
        return {name: blocks[name] for name in largest if len(blocks[name]) > shape.MAX_AXES}

    def checks(
        self, tolerances: Tolerances, *, doubted: bool
    ) -> tuple[dict[str, Check], pd.Series]:
        """The checks so far, and the direction with the worst sd ratio."""
        tables, loadings, shifts, shapes = [], [], [], []
        for part in self._parts:
            for table, found in part.ratios:
                own = self._loadings(part, found)
                tables.append(table.set_axis([_describe(each) + part.place for each in own]))
                loadings += own
            (along,) = self._loadings(part, part.shift.direction[None])
            shifts.append((*part.shift[:2], _describe(along) + part.place))
            shapes += [(*distance, where + part.place) for distance, where in part.shapes]
        spread = ratio_check(pd.concat(tables), tolerances.joint_sd_ratio, doubted=doubted)
        checks = {"joint_sd_ratio": spread}
        for name, found_ in (("joint_shift", shifts), ("joint_shape", shapes)):
            if found_:
                value, se, where = zip(*found_, strict=True)
                limit = getattr(tolerances, name)
                checks[name] = share_check(value, se, limit, where, doubted=doubted)
        return checks, _largest_first(loadings[spread.severity.argmax()])

    def _loadings(self, part: _Part, found: np.ndarray) -> list[pd.Series]:
        """Weights on standardised coordinates."""
        rows = _normalised(found * directions.spread(part.reference.z))
        return [pd.Series(row, self._names) for row in rows]


def _draws_suffice(reference: Side) -> bool:
    count, dim = reference.z.shape
    return dim <= min(count / 2 / _DRAWS_PER_DIMENSION, DENSE_LIMIT)


def _normalised(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)


def _largest_first(loadings: pd.Series) -> pd.Series:
    ordered = loadings.iloc[np.argsort(-loadings.abs().to_numpy())]
    return ordered * np.sign(ordered.iloc[0])


def _notable(loadings: pd.Series, share: float) -> pd.Series:
    ordered = _largest_first(loadings)
    return ordered.iloc[: max(np.count_nonzero(ordered.abs() > share * ordered.iloc[0]), 1)]


def _listed(terms: list[str], count: int, separator: str) -> str:
    return separator.join(terms) + (
        f" and {count - len(terms):,} more" if count > len(terms) else ""
    )


def _describe(loadings: pd.Series) -> str:
    notable = _notable(loadings, 0.25)
    if len(notable) == 1:
        return f"unconstrained {notable.index[0]}"
    terms = [f"{weight:+.2f} {name}" for name, weight in notable.head(3).items()]
    return _listed(terms, len(notable), " ").lstrip("+")
