"""Quadrature for Gaussian bumps crossed by one sharp bend.

Between the mixture's components, log p turns from one parabola to the other within a distance of
about 1/a. Gauss-Hermite nodes step over that bend when the Gaussian is wide. Gauss-Legendre panels,
with edges that follow both the bump and the bend, keep full precision at any width.
"""

import numpy as np
from numpy.typing import ArrayLike

LOG_SQRT_2PI = float(np.log(2 * np.pi) / 2)

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_BUMP_EDGES = np.arange(-10.0, 11.0, 2.0)  # in sds
_BEND_EDGES = np.array([-80.0, -40, -20, -10, -5, -2, 0, 2, 5, 10, 20, 40, 80])  # in log odds
_UNDERFLOW = 40.0  # a normal density is zero in float64 beyond this many sds


def rule(centers: ArrayLike, offset: ArrayLike, slope: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Nodes z and weights, on a new last axis, for an integral over the real line.

    The integrand may have bumps of unit width at `centers` (last axis), and a bend of unit width
    in the log odds ``offset + slope * z``, where ``slope >= 0``.
    """
    centers = np.asarray(centers)
    bumps = (centers[..., None] + _BUMP_EDGES).reshape(
        *centers.shape[:-1], centers.shape[-1] * len(_BUMP_EDGES)
    )
    with np.errstate(over="ignore"):  # a bend that is far away or absent is clipped off below
        bend = (_BEND_EDGES - np.asarray(offset)[..., None]) / np.maximum(slope, 1e-300)[..., None]
    low, high = centers.min(-1, keepdims=True), centers.max(-1, keepdims=True)
    bend = np.clip(bend, low - _UNDERFLOW, high + _UNDERFLOW)
    edges = np.sort(np.concatenate([bumps, bend], axis=-1))[..., None]
    half = np.diff(edges, axis=-2) / 2
    shape = (*half.shape[:-2], half.shape[-2] * len(_NODES))
    nodes = edges[..., :-1, :] + half * (_NODES + 1)
    return nodes.reshape(shape), (half * _WEIGHTS).reshape(shape)


def normal_rule(offset: ArrayLike, slope: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Nodes z and weights for an expectation over a standard normal, with a bend as in `rule`."""
    z, weights = rule(np.zeros((*np.shape(offset), 1)), offset, slope)
    return z, weights * np.exp(-(z**2) / 2 - LOG_SQRT_2PI)
