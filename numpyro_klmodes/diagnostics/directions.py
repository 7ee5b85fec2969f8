"""Faults that no single coordinate shows: the worst direction, and the axes between modes."""

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, eigsh

from ..numerics.gaussian import DENSE_LIMIT, tame_outliers
from .marginals import Design, compare_rows

_MIN_DRAWS_IN_MODE = 400
_NOTABLE_MASS = 0.1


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
    centre = reference.z.mean(axis=0)
    projections = (directions @ (side.z - centre).T for side in (guide, reference))
    return compare_rows(next(projections), next(projections), guide.design, reference.design)


def spread(z: np.ndarray) -> np.ndarray:
    low, high = np.quantile(z[:: max(len(z) // 1000, 1)], [0.05, 0.95], axis=0)
    return np.where(high > low, (high - low) / 3.29, 1.0)


def tamed(z: np.ndarray) -> np.ndarray:
    """With far draws pulled in, so that heavy tails cannot set a mean or a covariance."""
    centre, unit = np.median(z[:: max(len(z) // 500, 1)], axis=0), spread(z)
    return centre + unit * tame_outliers((z - centre) / unit)


def _extreme_directions(
    guide_z: np.ndarray, reference_z: np.ndarray, suspects: np.ndarray
) -> np.ndarray:
    """Directions in which the guide is narrowest and widest, for standardised draws."""
    q, p = (
        tame_outliers(z - np.median(z[:: max(len(z) // 500, 1)], 0)) for z in (guide_z, reference_z)
    )
    q, p = (q - q.mean(axis=0)) / np.sqrt(len(q)), (p - p.mean(axis=0)) / np.sqrt(len(p))
    count, dim = q.shape
    if dim <= DENSE_LIMIT:
        return _extreme_ratios(q, p)
    # Without a matrix, draws show large differences in variance but not large ratios.
    operator, start = partial(LinearOperator, (dim, dim), dtype=float), np.ones(dim)
    excess = operator(lambda v: q.T @ (q @ v) - p.T @ (p @ v))
    found = [eigsh(excess, 2, which="BE", v0=start, tol=0.05)[1].T]
    if count > dim:
        lifted = operator(lambda v: q.T @ (q @ v) + v)  # the tolerance is relative
        found.append(eigsh(lifted, 1, which="SA", v0=start, tol=0.01)[1].T)
    suspects = suspects / np.linalg.norm(suspects, axis=1, keepdims=True).clip(1e-300)
    if len(basis := linalg.orth(suspects.T).T):
        found.append(_extreme_ratios(q @ basis.T, p @ basis.T) @ basis)
    return np.concatenate(found)


def _extreme_ratios(q: np.ndarray, p: np.ndarray) -> np.ndarray:
    ours = q.T @ q
    both = ours + p.T @ p
    return linalg.eigh(ours, both + 1e-13 * np.trace(both) * np.eye(len(both)))[1][:, [0, -1]].T


def by_mode(guide: Side, reference: Side) -> dict[int | None, tuple[Side, Side]]:
    """Both sides whole, under None, and within each heavy mode that both cover."""
    pairs: dict[int | None, tuple[Side, Side]] = {None: (guide, reference)}
    shares = reference.shares
    for heavy in np.flatnonzero(shares >= _NOTABLE_MASS).tolist() if len(shares) > 1 else ():
        pair = guide.in_mode(heavy), reference.in_mode(heavy)
        if min(len(side.z) for side in pair) >= _MIN_DRAWS_IN_MODE:
            pairs[heavy] = pair
    return pairs


def worst_directions(
    guide: Side, reference: Side, suspects: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """The statistics of the narrowest and widest directions, and those as rows of weights.

    Each is chosen on half the draws and measured on the rest, as the worst of many noisy ratios
    would otherwise be biased. Above the dense limit, the span of the rows `suspects` is searched
    apart.
    """
    unit = spread(reference.z)
    (q, q_rest), (p, p_rest) = guide.halves(), reference.halves()
    found = _extreme_directions(q.z / unit, p.z / unit, suspects * unit)
    found /= np.linalg.norm(found, axis=1, keepdims=True) * unit
    return along(found, q_rest, p_rest), found


def mode_axes(guide: Side, reference: Side) -> pd.DataFrame:
    """Statistics on the axes that join the guide's main modes to the posterior's.

    `valley` is the share of the guide that lies between the two modes, beyond the posterior's.
    """
    shares = reference.shares
    known = np.flatnonzero(shares * len(reference.z) >= 20)
    guide_shares = np.bincount(guide.design.labels, minlength=len(shares))  # type: ignore[arg-type]
    main = {
        *known[:4],
        *(m for m in np.argsort(-guide_shares)[:4] if m in known and guide_shares[m]),
    }
    tables = []
    for first, second in itertools.combinations(sorted(map(int, main)), 2):
        a, b = reference.in_mode(first).z, reference.in_mode(second).z
        axis = _discriminant(a, b)
        on_a, on_b = a @ axis, b @ axis
        thirds = np.linspace(on_a.mean(), on_b.mean(), 4)
        valley = min(np.quantile(on_a, 0.99), thirds[1]), max(np.quantile(on_b, 0.01), thirds[2])
        between = []
        for side in (guide, reference):
            position, near = side.z @ axis, np.isin(side.design.labels, (first, second))  # type: ignore[arg-type]
            between.append(np.mean(near & (position > valley[0]) & (position < valley[1])))
        row = along(axis[None], guide, reference)
        tables.append(row.assign(first=first, second=second, valley=between[0] - between[1]))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _discriminant(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Fisher's direction from cloud `a` to cloud `b`."""
    pooled = np.concatenate([a - a.mean(axis=0), b - b.mean(axis=0)])
    unit = spread(pooled)
    gap = (b.mean(axis=0) - a.mean(axis=0)) / unit
    if len(pooled) < 5 * len(gap) or len(gap) > DENSE_LIMIT:
        return gap / unit
    covariance = (pooled / unit).T @ (pooled / unit) / len(pooled)
    return np.linalg.solve(covariance + 1e-10 * np.eye(len(gap)), gap) / unit


def mean_field_theory(z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Per coordinate: conditional over marginal sd, the most correlated other one, and how much."""
    count, dim = z.shape
    if dim > DENSE_LIMIT or count < 10 * dim + 10 or not np.all(z.std(axis=0) > 0):
        return None
    correlation = np.atleast_2d(np.corrcoef(z, rowvar=False))
    precision = np.linalg.inv(correlation + 1e-13 * np.eye(dim))
    ratio = np.sqrt((count - 1) / (count - dim) / np.diag(precision)).clip(max=1)
    np.fill_diagonal(correlation, 0)
    partner = np.abs(correlation).argmax(axis=1)
    return ratio, partner, correlation[np.arange(dim), partner]
