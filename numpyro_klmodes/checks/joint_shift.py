"""The largest shift of the mean along any direction, in posterior sds along that direction.

With δ the difference of the means and Σ the posterior's covariance, its square is δ'Σ⁻¹δ, reached
along v = Σ⁻¹δ. Two independent estimates of v come from half of the draws, and are measured on the
rest. Products of independent estimates carry no noise, so this holds with more dimensions than
draws.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..gaussian.moments import tamed
from ..results.verdicts import with_error
from .base import Check, Context, Fault, Measurement
from .kl import suspect_parts
from .pairing import Pairing
from .parts import FEW_DIMENSIONS, Part, Side, draws_suffice

_FAILING_ERRORS = 4.5  # about as many as a verdict of "unreliable" needs


class Shift(NamedTuple):
    value: float
    se: float
    direction: np.ndarray


def _measure(pair: Pairing, closer: Sequence[Part] = ()) -> Measurement | None:
    """The parts that get a `closer` look use the guide's gradient too, which has less noise."""
    rows = []
    for part in pair.parts:
        mismatch = None if draws_suffice(part.reference) else part.mismatch_with(None)
        mismatch = part.mismatch if part in closer else mismatch
        shift = _largest_shift(part, [mismatch.pulls()[:, pair.chosen]] if mismatch else [])
        rows.append((shift.value, shift.se, part.describe(*part.loadings(shift.direction[None]))))
    if not rows:
        return None
    value, se, where = zip(*rows, strict=True)
    return Measurement.of(value, se, where, pair.tolerances.joint_shift)


def _look_closer(pair: Pairing) -> Measurement | None:
    parts = suspect_parts(pair) if len(pair.chosen) > FEW_DIMENSIONS else []
    return _measure(pair, parts) if parts else None


def _largest_shift(part: Part, pulls: list[np.ndarray]) -> Shift:
    """The part's frame stands in for Σ. `pulls` are more estimates of v, in pairs."""
    q, p = (Side(tamed(side.z), side.design) for side in (part.guide, part.reference))
    gaps = _part_means(q) - _part_means(p)
    candidates = [-part.frame.score(part.frame.loc + gaps[:2]), *pulls]
    found = [_measured(pair, gaps[2], q.halves()[1], p.halves()[1]) for pair in candidates]
    return max(found, key=lambda shift: shift.value + shift.se)


def _part_means(side: Side) -> np.ndarray:
    first, rest = side.halves()
    return np.array([part.z.mean(axis=0) for part in (*first.halves(), rest)])


def _measured(pair: np.ndarray, gap: np.ndarray, guide: Side, reference: Side) -> Shift:
    direction, centre = pair.mean(axis=0), reference.z.mean(axis=0)
    both = pair @ (reference.z - centre).T
    along = both.mean(axis=0)
    rows = np.stack([along, both.prod(axis=0), along**2])
    reference_se, product_se, variance_se = reference.design.error_of_mean(rows)[0]
    guide_se = guide.design.error_of_mean(((guide.z - centre) @ direction)[None])[0][0]
    shift, error = direction @ gap, np.hypot(guide_se, reference_se)
    # v'δ is the square itself if v is right. If v is too long, its variance shows by how much.
    excess = max((rows[1].mean() - 2 * product_se) / (abs(shift) + error + 1e-300), 1)
    # Along the estimate as it stands, noise included, the shift is a lower bound.
    variance = max(along.var(), 1e-300)
    square, square_se = max(
        (shift / excess, error * min(2 / excess, 1)),
        ((shift**2 - error**2) / variance, (2 * abs(shift) + error) * error / variance),
    )
    square_se = np.hypot(square_se, square * variance_se / variance)  # the unit is estimated too
    return Shift(*_root(max(square, 0), square_se), direction)


def _root(square: float, error: float) -> tuple[float, float]:
    """A square root, with an error that neither passes nor fails more than the square's would."""
    value = np.sqrt(square)
    upward = (np.sqrt(square + 2 * error) - value) / 2
    downward = (value - np.sqrt(max(square - _FAILING_ERRORS * error, 0))) / _FAILING_ERRORS
    return float(value), float(max(upward, downward))


def _explain(found: Measurement, context: Context) -> Iterator[Fault]:
    worst, rows = found.worst(), context.judgement["mean_shift"]
    is_one_row = worst.value < 2 * np.abs(rows.value[rows.failed]).max(initial=0)
    if not (is_one_row or context.judgement.has_failed("missed_mass")):
        what = f"the mean is off by {with_error(worst.value, worst.se)} {context.sds}"
        message = f"Along {worst.where}, {what}. {context.remedy}"
        yield Fault("shifted_jointly", message, worst.severity)


JOINT_SHIFT = Check("joint_shift", "The mean shift along", _measure, _explain)
CLOSER_SHIFT = JOINT_SHIFT._replace(measure=_look_closer)
