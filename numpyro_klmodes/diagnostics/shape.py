"""Dependence that no mean, covariance or marginal shows: a cross, a curve, a shared scale.

A nearest-neighbour vote is trained on half the draws to tell the guide from the posterior. The gap
between its hit rates on the rest is a lower bound on their total variation distance.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats
from scipy.spatial import KDTree

from ..numerics.gaussian import Gaussian
from .directions import Side, tamed

MAX_AXES = 4  # in more, neighbours are too far apart to see anything
_DRAWS, _NEIGHBOURS = 3000, 15  # in each half of each side


class Distance(NamedTuple):
    value: float
    se: float


def shape_distance(guide: Side, reference: Side, axes: np.ndarray) -> Distance:
    """In the span of the rows `axes`, with each side's own mean and covariance taken out."""
    centre = reference.z.mean(axis=0)
    q, p = ((side.z - centre) @ axes.T for side in (guide, reference))
    common = _whitener(p)
    q, p = (z @ common for z in (q, p))
    q, p = ((z - tamed(z).mean(axis=0)) @ _whitener(z) for z in (q, p))
    return _distance(Side(q, guide.design), Side(p, reference.design))


def radius_distance(guide: Side, reference: Side, frame: Gaussian) -> Distance:
    """Of the distance from the centre, relative to its median. `frame` may use the first half."""
    sides = []
    for side in (guide, reference.halves()[1]):
        centred = side.z - tamed(side.z).mean(axis=0)  # a median is far off along tight axes
        log_radius = np.log(frame.distance2(frame.loc + centred).clip(1e-300))
        sides.append(Side(log_radius[:, None] - np.median(log_radius), side.design))
    return _distance(*sides)


def entangled(guide: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The coordinates whose spread depends on another most differently in the two; worst first."""

    def dependence(z: np.ndarray) -> np.ndarray:
        z = z[:: -(-len(z) // _DRAWS)]
        plain = _standardised(stats.rankdata(z, axis=0))
        return _standardised(plain**2).T @ np.hstack([plain, _standardised(plain**2)]) / len(z)

    dim = guide.shape[1]
    gaps = np.abs(dependence(guide) - dependence(reference)).reshape(dim, 2, dim).max(axis=1)
    worst = np.argsort(-gaps, axis=None)[: MAX_AXES**2]
    return pd.unique(np.column_stack(np.divmod(worst, dim)).ravel())[:MAX_AXES]


def _standardised(z: np.ndarray) -> np.ndarray:
    return (z - z.mean(axis=0)) / z.std(axis=0).clip(1e-300)


def _whitener(z: np.ndarray) -> np.ndarray:
    """The symmetric one, which turns nothing."""
    z = tamed(z)
    _, sds, axes = linalg.svd((z - z.mean(axis=0)) / np.sqrt(len(z)), full_matrices=False)
    return axes.T / sds.clip(1e-14 * sds[0] + 1e-300) @ axes


def _distance(guide: Side, reference: Side) -> Distance:
    count = min(len(guide.z) // 2, len(reference.z) // 2, _DRAWS)
    (q, q_rest), (p, p_rest) = (
        [half.subset(np.arange(count) * len(half.z) // count) for half in side.halves()]
        for side in (guide, reference)
    )
    tree, rates, errors = KDTree(np.concatenate([q.z, p.z])), [], []
    for side in (q_rest, p_rest):
        neighbours = tree.query(side.z, _NEIGHBOURS)[1]
        votes = 1.0 * (np.mean(neighbours < count, axis=1) > 0.5)
        rates.append(votes.mean())
        errors.append(side.design.error_of_mean(votes[None])[0][0])
    return Distance(float(max(rates[0] - rates[1], 0)), float(np.hypot(*errors)))
