"""Dependence that no mean, covariance or marginal shows: a cross, a curve, a shared scale.

A nearest-neighbour vote is trained on half the draws to tell the guide from the posterior. The gap
between its hit rates on the rest is a lower bound on their total variation distance.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial import KDTree

from ..gaussian import Gaussian
from ..gaussian.contrasts import normalised
from ..gaussian.moments import tamed, whitener
from ..montecarlo import Estimate
from ..results.verdicts import with_error
from .base import Check, Context, Fault, Measurement
from .kl import suspect_parts
from .mismatch import MAX_AXES
from .pairing import Pairing
from .parts import Part, Side, listed, notable

_DRAWS, _NEIGHBOURS = 3000, 15  # in each half of each side
_MAX_PAIRED = 1000  # dimensions, of which every pair is compared
_MAX_BLOCKS = 8  # sites whose radius is compared, as each costs a vote
_DISTINCT = 0.9  # share of a smooth guide's draws, at least


def _measure(pair: Pairing) -> Measurement | None:
    parts, some = suspect_parts(pair), pair.draws.z[:1000]
    # Particles have no shape of their own.
    if not parts or len(np.unique(some[:, pair.chosen[0]])) <= _DISTINCT * len(some):
        return None
    value, se, where = zip(*(row for part in parts for row in _distances(part)), strict=True)
    return Measurement.of(value, se, where, pair.tolerances.joint_shape)


def _distances(part: Part) -> Iterator[tuple[float, float, str]]:
    for axes in _spans(part):
        for count in range(1, min(len(axes), len(part.chosen)) + 1):
            loadings = np.linalg.norm(normalised(axes[:count] * part.unit), axis=0)
            main = notable(pd.Series(loadings, part.names), 0.4)
            where = listed(list(main.index[:MAX_AXES]), len(main), ", ") + part.place
            yield *_shape_distance(part.guide, part.reference, axes[:count]), where
    for name, columns in _blocks(part).items():
        q, p = part.guide.columns(columns), part.reference.columns(columns)
        distance = _radius_distance(q, p, part.frame.marginal(columns))
        yield *distance, f"{name} about the centre{part.place}"


def _spans(part: Part) -> Iterator[np.ndarray]:
    """Sets of directions to look in, each with the most suspect first."""
    if (dim := len(part.chosen)) <= 2:
        yield np.eye(dim)
        return
    yield part.mismatch.bends()[:, part.chosen]
    # Gradients are blind to hard edges, and to the shape of a guide that has no density.
    if dim <= _MAX_PAIRED:
        worst = _entangled(part.guide.halves()[0].z, part.reference.halves()[0].z)
        yield 1.0 * (np.arange(dim) == worst[:, None])


def _blocks(part: Part) -> dict[str, np.ndarray]:
    """Sets of the judged coordinates that may share a scale: all, and the largest sites."""
    blocks = {"all sites": np.arange(len(part.chosen))}
    for name, site in part.posterior.density.model.latents.items():
        own = np.flatnonzero((part.chosen >= site.span.start) & (part.chosen < site.span.stop))
        blocks = {name: own} if len(own) == len(part.chosen) else {**blocks, name: own}
    largest = sorted(blocks, key=lambda name: -len(blocks[name]))[:_MAX_BLOCKS]
    return {name: blocks[name] for name in largest if len(blocks[name]) > MAX_AXES}


def _shape_distance(guide: Side, reference: Side, axes: np.ndarray) -> Estimate:
    """In the span of the rows `axes`, with each side's own mean and covariance taken out."""
    centre = reference.z.mean(axis=0)
    q, p = ((side.z - centre) @ axes.T for side in (guide, reference))
    common = whitener(tamed(p))
    q, p = (z @ common for z in (q, p))
    q, p = ((z - tamed(z).mean(axis=0)) @ whitener(tamed(z)) for z in (q, p))
    return _distance(Side(q, guide.design), Side(p, reference.design))


def _radius_distance(guide: Side, reference: Side, frame: Gaussian) -> Estimate:
    """Of the distance from the centre, relative to its median. `frame` may use the first half."""
    sides = []
    for side in (guide, reference.halves()[1]):
        centred = side.z - tamed(side.z).mean(axis=0)  # a median is far off along tight axes
        log_radius = np.log(frame.distance2(frame.loc + centred).clip(1e-300))
        sides.append(Side(log_radius[:, None] - np.median(log_radius), side.design))
    return _distance(*sides)


def _entangled(guide: np.ndarray, reference: np.ndarray) -> np.ndarray:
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


def _distance(guide: Side, reference: Side) -> Estimate:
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
    return Estimate(float(max(rates[0] - rates[1], 0)), float(np.hypot(*errors)))


def _explain(found: Measurement, context: Context) -> Iterator[Fault]:
    distance, se, where, severity, _ = found.worst()
    yield Fault(
        "wrong_shape",
        f"Every marginal fits, but the joint shape of {where} does not: the total variation "
        f"distance is at least {with_error(distance, se)}. {context.remedies['shape']}",
        severity,
    )


JOINT_SHAPE = Check("joint_shape", "The distance between the joint shapes of", _measure, _explain)
