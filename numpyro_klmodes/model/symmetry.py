"""Relabellings of a mixture's components that leave the density unchanged."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..compat.jaxprs import component_counts
from .density import Density

_MAX_SUBSETS = 128  # of the axes, largest first, as their number explodes
_FLIP = -1  # stands for the "axis" of a weight p whose partner is 1 - p

Pivot = tuple[np.ndarray, np.ndarray]  # mean and sd of each component's features


@dataclass(frozen=True)
class Symmetry:
    density: Density
    num_components: int
    axes: tuple[tuple[str, int], ...]  # the site axes that run over components

    @property
    def copies(self) -> int:
        return math.factorial(self.num_components)

    @property
    def sites(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.axes))

    def relabel(self, values: dict[str, np.ndarray], orders: np.ndarray) -> dict[str, np.ndarray]:
        """Put component `orders[i, k]` of draw i in place k."""
        values = dict(values)
        for name, axis in self.axes:
            value = values[name]
            shape = [len(orders)] + [1] * (value.ndim - 1)
            if axis == _FLIP:
                values[name] = np.where(orders[:, 0].reshape(shape) == 0, value, 1 - value)
            else:
                shape[axis + 1] = self.num_components
                values[name] = np.take_along_axis(value, orders.reshape(shape), axis + 1)
        return values

    def apply(self, z: np.ndarray, orders: np.ndarray) -> np.ndarray:
        moved = (orders != np.arange(self.num_components)).any(axis=1)
        z = z.copy()
        if moved.any():
            relabelled = self.relabel(self.density.constrain(z[moved]), orders[moved])
            z[moved] = self.density.unconstrain(relabelled)
        return z

    def _features(self, z: np.ndarray) -> np.ndarray:
        """What tells components apart, as (draw, component, feature)."""
        values, features = self.density.constrain(z), []
        for name in self.sites:
            value = values[name]
            first, *others = (axis + 1 for site, axis in self.axes if site == name)
            if first == _FLIP + 1:
                value = np.stack([value, 1 - value], axis=1)
            elif others:  # a transition matrix
                value = np.moveaxis(np.diagonal(value, 0, first, others[0]), -1, 1)
            else:
                value = np.moveaxis(value, first, 1)
            features.append(value.reshape(len(z), self.num_components, -1))
        return np.concatenate(features, axis=2)

    def pivot(self, z: np.ndarray) -> Pivot:
        """The labelling that the draws `z` share."""
        features = self._features(z)
        return features.mean(axis=0), np.maximum(features.std(axis=0), 1e-100)

    def orders(self, z: np.ndarray, pivot: Pivot) -> np.ndarray:
        """The relabelling of each draw that brings it closest to `pivot`."""
        features = self._features(z)
        with np.errstate(all="ignore"):
            costs = [np.sum(((features - m) / s) ** 2, axis=2) for m, s in zip(*pivot, strict=True)]
        cost = np.nan_to_num(np.stack(costs, axis=1), nan=1e300, posinf=1e300)
        orders = cost.argmin(axis=2)
        contested = (np.sort(orders, axis=1) != np.arange(self.num_components)).any(axis=1)
        for index in np.flatnonzero(contested):
            orders[index] = linear_sum_assignment(cost[index])[1]
        return orders

    def align(self, z: np.ndarray, pivot: Pivot) -> np.ndarray:
        return self.apply(z, self.orders(z, pivot))

    def holds_at(self, z: np.ndarray, log_p: np.ndarray) -> bool:
        """A swap and a cycle generate every relabelling, so checking the two checks all."""
        identity = np.arange(self.num_components)
        for order in (np.r_[1, 0, identity[2:]], np.roll(identity, 1)):
            relabelled = self.density.log_density(self.apply(z, np.tile(order, (len(z), 1))))
            if not np.allclose(relabelled, log_p, rtol=1e-7, atol=1e-5):
                return False
        return True


def components_overlap(pivot: Pivot) -> bool:
    """Whether some component ranges over another's place, as an empty one does."""
    means, sds = pivot
    distance2 = np.sum(((means[:, None] - means) / sds) ** 2, axis=2)
    np.fill_diagonal(distance2, np.inf)
    return bool(distance2.min() < 4**2)


def find_symmetry(density: Density, z: np.ndarray, heights: np.ndarray) -> Symmetry | None:
    """The widest relabelling along a mixture's component axis that holds at the highest of `z`."""
    z = z[np.argsort(-heights)[:16:4]]
    for count in sorted(component_counts(density.model.jaxpr), reverse=True):
        latents = density.model.latents.items()
        axes = [(n, i) for n, site in latents for i, size in enumerate(site.shape) if size == count]
        flips = [(n, _FLIP) for n, site in latents if site.is_probability and 2 not in site.shape]
        pool = axes + flips * (count == 2)
        subsets = (s for n in range(len(pool), 0, -1) for s in itertools.combinations(pool, n))
        log_p = density.log_density(z) if axes else None
        for subset in itertools.islice(subsets, _MAX_SUBSETS):
            symmetry = Symmetry(density, count, subset)
            if log_p is not None and set(subset) & set(axes) and symmetry.holds_at(z, log_p):
                return symmetry
    return None
