"""The largest shift of the mean along any direction, in posterior sds along that direction.

With δ the difference of the means and Σ the posterior's covariance, its square is δ'Σ⁻¹δ, reached
along v = Σ⁻¹δ. Two independent estimates of v come from half of the draws, and are measured on the
rest. Products of independent estimates carry no noise, so this holds with more dimensions than
draws.
"""

from typing import NamedTuple

import numpy as np

from ..numerics.gaussian import Gaussian
from .directions import Side, tamed

_FAILING_ERRORS = 4.5  # about as many as a verdict of "unreliable" needs


class Shift(NamedTuple):
    value: float
    se: float
    direction: np.ndarray


def largest_shift(
    guide: Side, reference: Side, frame: Gaussian, pulls: np.ndarray | None = None
) -> Shift:
    """`frame` stands in for Σ. `pulls` are two more estimates of v, from the guide's first half."""
    q, p = (Side(tamed(side.z), side.design) for side in (guide, reference))
    gaps = _part_means(q) - _part_means(p)
    candidates = [-frame.score(frame.loc + gaps[:2]), *([] if pulls is None else [pulls])]
    found = [_measured(pair, gaps[2], q.halves()[1], p.halves()[1]) for pair in candidates]
    return max(found, key=lambda shift: shift.value + shift.se)


def _part_means(side: Side) -> np.ndarray:
    first, rest = side.halves()
    return np.array([part.z.mean(axis=0) for part in (*first.halves(), rest)])


def _measured(pair: np.ndarray, gap: np.ndarray, guide: Side, reference: Side) -> Shift:
    direction, centre = pair.mean(axis=0), reference.z.mean(axis=0)
    both = pair @ (reference.z - centre).T
    rows = np.stack([both.mean(axis=0), both.prod(axis=0)])
    reference_se, variance_se = reference.design.error_of_mean(rows)[0]
    guide_se = guide.design.error_of_mean(((guide.z - centre) @ direction)[None])[0][0]
    shift, error = direction @ gap, np.hypot(guide_se, reference_se)
    # v'δ is the square itself if v is right. If v is too long, its variance shows by how much.
    excess = max((rows[1].mean() - 2 * variance_se) / (abs(shift) + error + 1e-300), 1)
    # Along the estimate as it stands, noise included, the shift is a lower bound.
    variance = max(rows[0].var(), 1e-300)
    square, square_se = max(
        (shift / excess, error * min(2 / excess, 1)),
        ((shift**2 - error**2) / variance, (2 * abs(shift) + error) * error / variance),
    )
    return Shift(*_root(max(square, 0), square_se), direction)


def _root(square: float, error: float) -> tuple[float, float]:
    """A square root, with an error that neither passes nor fails more than the square's would."""
    value = np.sqrt(square)
    upward = (np.sqrt(square + 2 * error) - value) / 2
    downward = (value - np.sqrt(max(square - _FAILING_ERRORS * error, 0))) / _FAILING_ERRORS
    return float(value), float(max(upward, downward))
