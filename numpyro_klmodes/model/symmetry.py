"""Maps of the latent sites that only rename a model's components, factors or hidden units.

A relabelling is a row of `orders`, with a column for each unit of each group. It names the unit
that goes to that place, and is `~unit` where that also changes its sign.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from .density import Density

COMPLEMENT = -1  # stands for the "axis" of a weight p whose partner is 1 - p
_APART = 4.0  # sds between two units that do not overlap
_GATHERINGS = 3  # rounds of moving draws to their mean
_MOSTLY = 0.5  # of a variance
_LOOSE = 0.2  # sd of a log scale; under it, the prior has fixed the scale, as of abilities

Axis = tuple[str, int | None]  # of a site; None if the whole site is one unit
Pivot = tuple[tuple[np.ndarray, np.ndarray], ...]  # by group: mean and sd of each unit's features


def by_unit(value: np.ndarray, axis: int | None) -> np.ndarray:
    """A view of a (draw, ...) array with its units on the second axis."""
    return value[:, None] if axis is None else np.moveaxis(value, axis + 1, 1)


def _flat(value: np.ndarray, axis: int | None) -> np.ndarray:
    units = by_unit(value, axis)
    return units.reshape(*units.shape[:2], -1)


@dataclass(frozen=True)
class Units:
    """A group of exchangeable units, and what else the data cannot tell about them."""

    count: int
    axes: tuple[Axis, ...]  # that run over them
    signed: tuple[Axis, ...] = ()  # along which one unit can change its sign
    turns: bool = False  # any rotation of those leaves the density as it is
    traded: tuple[Axis, ...] = ()  # one can grow as the other shrinks, but for the prior
    is_mixture: bool = False

    @property
    def copies(self) -> int:
        return math.factorial(self.count) * (2**self.count if self.signed else 1)

    @property
    def sites(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.axes))

    def relabelled(self, values: dict, orders: np.ndarray, negated: np.ndarray) -> dict:
        values = dict(values)
        for name, axis in self.axes:
            value = values[name]
            shape = [len(orders)] + [1] * (value.ndim - 1)
            if axis == COMPLEMENT:
                values[name] = np.where(orders[:, 0].reshape(shape) == 0, value, 1 - value)
            elif axis is not None:
                shape[axis + 1] = self.count
                values[name] = np.take_along_axis(value, orders.reshape(shape), axis + 1)
        return _scaled(values, self.signed, 1 - 2 * negated)

    def turned(self, values: dict, rotations: np.ndarray) -> dict:
        """By one (unit, unit) matrix for each draw."""
        values = dict(values)
        for name, axis in self.signed:
            values[name] = value = values[name].copy()
            by_unit(value, axis)[...] = np.einsum(
                "djk,dk...->dj...", rotations, by_unit(value, axis)
            )
        return values

    def rescaled(self, values: dict, factors: np.ndarray) -> dict:
        """By (draw, unit) factors."""
        return _scaled(_scaled(values, self.traded[:1], factors), self.traded[1:], 1 / factors)

    def _balance(self, values: dict) -> np.ndarray:
        first, second = (np.linalg.norm(_flat(values[n], axis), axis=2) for n, axis in self.traded)
        ratio = np.sqrt(second / first)
        return ratio / np.median(ratio, axis=0)

    def balanced(self, values: dict) -> dict:
        """With the two traded sites in the same proportion in every draw."""
        return self.rescaled(values, self._balance(values))

    def is_mostly_traded(self, values: dict) -> bool:
        """Whether the trade goes far, and holds most of a site's spread."""
        if not self.traded or np.log(self._balance(values)).std(axis=0).max() < _LOOSE:
            return False
        held = self.balanced(values)
        shares = (held[name].var(axis=0) / values[name].var(axis=0) for name, _ in self.traded)
        return any(np.median(share) < _MOSTLY for share in shares)

    def features(self, values: dict) -> tuple[np.ndarray, np.ndarray]:
        """What tells units apart, as (draw, unit, feature); and −1 where that has a sign."""
        features, signs = [], []
        for name in self.sites:
            value = values[name]
            first, *others = (axis for site, axis in self.axes if site == name)
            if first == COMPLEMENT:
                value, first = np.stack([value, 1 - value], axis=1), 0
            elif others:  # a transition matrix
                axes: Any = first, others[0]
                value, first = np.diagonal(value, 0, *np.add(axes, 1)), value.ndim - 3
            features.append(_flat(value, first))
            signs += [-1 if (name, first) in self.signed else 1] * features[-1].shape[2]
        return np.concatenate(features, axis=2), np.array(signs)

    def nearest(self, values: dict, means: np.ndarray, sds: np.ndarray) -> np.ndarray:
        """The relabelling of each draw that brings it closest to these features."""
        features, signs = self.features(values)
        with np.errstate(all="ignore"):
            costs = [
                [
                    np.sum(((features - sign * m) / s) ** 2, axis=2)
                    for m, s in zip(means, sds, strict=True)
                ]
                for sign in ((1, signs) if self.signed else (1,))
            ]
        both = np.nan_to_num(np.swapaxes(costs, 1, 2), nan=1e300, posinf=1e300)
        cost = both.min(axis=0)
        orders = cost.argmin(axis=2)
        contested = (np.sort(orders, axis=1) != np.arange(self.count)).any(axis=1)
        for index in np.flatnonzero(contested):
            orders[index] = linear_sum_assignment(cost[index])[1]
        is_negated = np.take_along_axis(both.argmin(axis=0), orders[..., None], 2)[..., 0]
        return np.where(is_negated, ~orders, orders)

    def overlap(self, values: dict, means: np.ndarray, sds: np.ndarray) -> bool:
        """Whether a unit ranges over another's place or its own mirror's, as an empty one does."""
        distance2 = np.sum(((means[:, None] - means) / sds) ** 2, axis=2)
        np.fill_diagonal(distance2, np.inf)
        if self.signed:
            mirrored = self.features(values)[1] * means
            distance2 = np.fmin(distance2, np.sum(((mirrored[:, None] - means) / sds) ** 2, axis=2))
        return bool(distance2.min() < _APART**2)


def _scaled(values: dict, axes: tuple[Axis, ...], factors: np.ndarray) -> dict:
    values = dict(values)
    for name, axis in axes:
        values[name] = values[name].copy()
        units = by_unit(values[name], axis)
        units *= factors.reshape(factors.shape + (1,) * (units.ndim - 2))
    return values


def unsigned(orders: np.ndarray) -> np.ndarray:
    return np.where(orders < 0, ~orders, orders)


def inverse(order: np.ndarray) -> np.ndarray:
    back = np.argsort(unsigned(order))
    return np.where(order[back] < 0, ~back, back)


@dataclass(frozen=True)
class Symmetry:
    density: Density
    groups: tuple[Units, ...]

    @property
    def copies(self) -> int:
        return math.prod(group.copies for group in self.groups)

    @property
    def sites(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.groups for name in group.sites))

    @property
    def identity(self) -> np.ndarray:
        return np.arange(sum(group.count for group in self.groups))

    @property
    def has_labels(self) -> bool:
        """Whether draws can be given one labelling: not in linked layers, nor in a factorisation.

        Factors that can trade their scales can also borrow from each other.
        """
        is_linked = len(self.sites) < sum(len(group.sites) for group in self.groups)
        return not (is_linked or any(g.turns or (g.traded and g.count > 1) for g in self.groups))

    @property
    def is_mixture(self) -> bool:
        return all(group.is_mixture for group in self.groups)

    def _columns(self) -> Iterator[tuple[Units, int]]:
        starts = np.cumsum([0, *(group.count for group in self.groups)])
        return zip(self.groups, starts.tolist(), strict=False)

    def relabel(self, values: dict[str, np.ndarray], orders: np.ndarray) -> dict[str, np.ndarray]:
        for group, start in self._columns():
            own = orders[:, start : start + group.count]
            values = group.relabelled(values, unsigned(own) - start, own < 0)
        return values

    def apply(self, z: np.ndarray, orders: np.ndarray) -> np.ndarray:
        moved, z = (orders != self.identity).any(axis=1), z.copy()
        if moved.any():
            relabelled = self.relabel(self.density.constrain(z[moved]), orders[moved])
            z[moved] = self.density.unconstrain(relabelled)
        return z

    def pivot(self, z: np.ndarray) -> Pivot:
        """The labelling that the draws `z` share."""
        values = self.density.constrain(z)
        features = (group.features(values)[0] for group in self.groups)
        return tuple((each.mean(axis=0), each.std(axis=0).clip(1e-100)) for each in features)

    def orders(self, z: np.ndarray, pivot: Pivot) -> np.ndarray:
        """The relabelling of each draw that brings it closest to `pivot`."""
        values, found = self.density.constrain(z), []
        for (group, start), own in zip(self._columns(), pivot, strict=True):
            orders = group.nearest(values, *own)
            found.append(orders + np.where(orders < 0, -start, start))
        return np.hstack(found)

    def align(self, z: np.ndarray, pivot: Pivot) -> np.ndarray:
        return self.apply(z, self.orders(z, pivot))

    def gathered(self, z: np.ndarray) -> np.ndarray:
        """Draws from anywhere, each moved as near to the others as the data allow."""
        pivot = tuple((means, np.ones_like(sds)) for means, sds in self.pivot(z[-1:]))
        for _ in range(_GATHERINGS):
            values = self.relabel(self.density.constrain(z), self.orders(z, pivot))
            for group, (means, _) in zip(self.groups, pivot, strict=True):
                if group.turns:  # by Procrustes
                    features, signs = group.features(values)
                    left, _, right = np.linalg.svd(means * (signs < 0) @ features.swapaxes(1, 2))
                    values = group.turned(values, left @ right)
                values = group.balanced(values) if group.traded else values
            pivot = self.pivot(z := self.density.unconstrain(values))
        return z

    def overlaps(self, pivot: Pivot) -> bool:
        values = {name: value[None] for name, value in self.density.example_values.items()}
        return any(g.overlap(values, *own) for g, own in zip(self.groups, pivot, strict=True))

    def is_mostly_traded(self, values: dict[str, np.ndarray]) -> bool:
        return any(group.is_mostly_traded(values) for group in self.groups)

    def scrambled(self, values: dict[str, np.ndarray], *, trades: bool = True) -> dict:
        """Moved in every way that the data cannot see, so that what stays is identified."""
        rng, count = np.random.default_rng(0), len(next(iter(values.values())))
        for group in self.groups:
            shape = count, group.count
            steps = np.arange(group.count) + np.arange(1, count + 1)[:, None]
            orders = np.vstack([steps[: count // 2], rng.permuted(steps[count // 2 :], axis=1)])
            negated = np.vstack([np.ones((1, group.count), int), rng.integers(2, size=shape)[1:]])
            values = group.relabelled(values, orders % group.count, negated)
            if group.turns:
                values = group.turned(values, np.linalg.qr(rng.normal(size=(*shape, shape[1])))[0])
            values = group.rescaled(values, rng.uniform(1.1, 1.5, shape)) if trades else values
        return values

    def copies_of(self, z: np.ndarray, count: int) -> np.ndarray:
        """So many draws that are as likely as these, in all sorts of labellings."""
        values = self.density.constrain(z[np.arange(count) * len(z) // count])
        return self.density.unconstrain(self.scrambled(values, trades=False))
