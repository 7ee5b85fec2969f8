"""The sd ratio along the narrowest and the widest direction, which no coordinate need show.

Each direction is chosen on half the draws and measured on the rest, as the worst of many noisy
ratios would otherwise be biased.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from .. import effort
from ..gaussian.contrasts import extreme_directions
from ..gaussian.curvature import unexplained_axes
from ..gaussian.moments import moments_of
from .base import Check, Context, Fault, Judgement, Measurement
from .kl import suspect_parts
from .pairing import Pairing
from .parts import FEW_DIMENSIONS, Part, along, largest_first
from .rows import ratios_of

_Ratios = tuple[pd.DataFrame, list[pd.Series]]  # the statistics and loadings of some directions
_MODES, _AXES = 4, 96  # searched for steep directions, and the directions in all


def _suspects(pair: Pairing) -> np.ndarray:
    """Rows of weights: each mode's notable axes, and those along which its density is steepest."""
    density, half, found = pair.posterior.density, pair.reference.halves()[0], []
    modes = pair.posterior.modes[:_MODES]
    for index, mode in enumerate(modes):
        found.append(mode.frame.notable_axes)
        if len(z := half.in_mode(index).z) > _AXES:
            some = z[:: -(-len(z) // effort.STEEP_DRAWS(density))]
            frame = moments_of(z, correlated=False)
            found.append(unexplained_axes(density.with_gradients, frame, some, _AXES // len(modes)))
    return np.concatenate(found)[:, pair.chosen]


def _ratios(part: Part, directions: np.ndarray) -> _Ratios:
    loadings = part.loadings(directions)
    rows = along(directions, part.guide.halves()[1], part.reference.halves()[1])
    return rows.set_axis(list(map(part.describe, loadings))), loadings


def _from_draws(pair: Pairing) -> list[_Ratios]:
    def extremes(part: Part) -> np.ndarray:
        q, p = (side.halves()[0].z / part.unit for side in (part.guide, part.reference))
        found = extreme_directions(q, p, lambda: pair.once(_suspects) * part.unit)
        return found / (np.linalg.norm(found, axis=1, keepdims=True) * part.unit)

    return [_ratios(part, extremes(part)) for part in pair.parts]


def _measure(pair: Pairing, more: Sequence[_Ratios] = ()) -> Measurement | None:
    if not pair.parts:
        return None
    rows, loadings = zip(*pair.once(_from_draws), *more, strict=True)
    return ratios_of(pd.concat(rows), pair.tolerances.joint_sd_ratio, details=[*chain(*loadings)])


def _look_closer(pair: Pairing) -> Measurement | None:
    """Also along the directions in which the two curvatures differ most."""
    parts = suspect_parts(pair) if len(pair.chosen) > FEW_DIMENSIONS else []
    more = [_ratios(part, part.mismatch.extremes(pair.rng)[:, pair.chosen]) for part in parts]
    return _measure(pair, more) if more else None


def worst_direction(judgement: Judgement) -> pd.Series:
    if (found := judgement.get(JOINT_SD_RATIO.name)) is None:
        return pd.Series(dtype=float)
    return largest_first(found.details[found.severity.argmax()])


def _explain(found: Measurement, context: Context) -> Iterator[Fault]:
    if context.pair.posterior.density.dim == 1 and context.judgement.has_failed("sd_ratio"):
        return
    # Too wide only blurs a combination, so it ranks after anything too narrow.
    for code, side, weight in (("too_narrow_jointly", -1, 1), ("too_wide_jointly", 1, 0.1)):
        if (among := found.failed & (side * found.value > 0)).any():
            ratio, _, where, severity, _ = found.worst(among)
            what = f"Along {where}, the sd is {ratio:.3g} times {context.theirs}"
            yield Fault(code, f"{what}. {context.remedy}", weight * severity)


JOINT_SD_RATIO = Check("joint_sd_ratio", "The sd ratio along", _measure, _explain)
CLOSER_SD_RATIO = JOINT_SD_RATIO._replace(measure=_look_closer)
