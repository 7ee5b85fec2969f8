"""Partial centring: each hierarchical site, standardised by its conditional posterior."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np

from ..gaussian.coordinates import Image
from .hierarchy import Evidence, Hierarchy, PseudoData

_PASSES = 3  # of reweighting
_RESOLVED = 1e-10  # of a site's largest scale; under it, a gradient is all rounding
_DRAWS_PER_TERM = 3  # of a joint regression, at least
_RIDGE = 1e-12


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Centring:
    """It takes NumPy rows, or one row in JAX."""

    hierarchy: Hierarchy = field(metadata={"static": True})
    data: dict[str, PseudoData]

    @classmethod
    def fitted(
        cls,
        hierarchy: Hierarchy,
        z: np.ndarray,
        gradients: np.ndarray,
        roaming: Collection[str] = (),
    ) -> Self:
        """By regression of the gradients on the draws, which is exact for Gaussian data.

        Data can hold a `roaming` site tightly without holding it in any one place.
        """
        start, shared = hierarchy.no_data, z[:, hierarchy.shared]
        evidence = hierarchy.programs[1]((z, gradients), start)[1]
        centre, unit = shared.mean(axis=0), shared.std(axis=0) + 1e-300
        terms = np.column_stack([np.ones(len(z)), (shared - centre) / unit])
        data = {}
        for name, empty in start.items():
            own = Evidence(*(np.nan_to_num(part, posinf=0, neginf=0) for part in evidence[name]))
            with np.errstate(all="ignore"):
                fit = _jointly if empty.precision.ndim == 2 else _by_entry
                fit = _by_information if name in roaming else fit
                precision, loadings = (np.nan_to_num(part) for part in fit(own, terms))
            slopes = loadings[:, 1:] / unit
            intercepts = loadings[:, 0] - slopes @ centre
            data[name] = PseudoData(precision, np.column_stack([intercepts, slopes]))
        return cls(hierarchy, data)

    def image(self, white: Any) -> Image:
        if isinstance(white, jax.Array):
            return Image(*self.hierarchy.image(white, self.data))

        def run(gradient: np.ndarray) -> list[np.ndarray]:
            return _on_rows(self.hierarchy.programs[0], white, gradient, self.data)

        z, log_jacobian, _ = run(np.zeros_like(white))
        return Image(z, log_jacobian, lambda gradient: run(gradient)[2])

    def whiten(self, z: Any) -> Any:
        if isinstance(z, jax.Array):
            return self.hierarchy.read(z, z, self.data)[0]
        return _on_rows(self.hierarchy.programs[1], z, np.zeros_like(z), self.data)[0]

    def as_argument(self) -> Self:
        _ = self.hierarchy.programs  # now, since chains use them on other threads
        return self


def _on_rows(program: Any, points: np.ndarray, gradients: np.ndarray, data: dict) -> Any:
    results = program((np.atleast_2d(points), np.atleast_2d(gradients)), data)
    return jax.tree.map(lambda rows: rows[0], results) if points.ndim == 1 else results


def weighted_solutions(weights: np.ndarray, terms: np.ndarray, *moments: np.ndarray) -> np.ndarray:
    """Least squares on the `terms` for each column of `weights`, given the weighted `moments`."""
    count = terms.shape[1]
    grams = weights.T @ (terms[:, :, None] * terms[:, None]).reshape(-1, count**2)
    return solve_each(grams.reshape(-1, count, count), np.stack(moments, axis=-1))


def solve_each(grams: np.ndarray, moments: np.ndarray, ridge: Any = _RIDGE) -> np.ndarray:
    """Stacks of normal equations, with a ridge relative to each diagonal."""
    unit = np.sqrt(np.diagonal(grams, axis1=-2, axis2=-1))[..., None] + 1e-150
    scaled = grams / unit / np.swapaxes(unit, -1, -2) + ridge * np.eye(grams.shape[-1])
    return np.linalg.solve(np.nan_to_num(scaled), moments / unit) / unit


def _calmed(squares: np.ndarray) -> np.ndarray:
    """Weights that keep a few wild gradients from deciding a regression."""
    return 1 / np.maximum(1, squares / (10 * np.quantile(squares, 0.9, axis=0) + 1e-300))


def _by_entry(evidence: Evidence, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """pull = scale · (terms @ loadings − precision · x), in units of the conditional sd."""
    (x, scale, pull), centre = evidence, evidence.x.mean(axis=0)
    x, weights = x - centre, 1 / (1 + (scale / x.std(axis=0).clip(1e-150)) ** 2)
    for _ in range(_PASSES):
        moments = ((weights * scale * each).T @ terms for each in (pull, scale * x))
        of_pull, of_x = np.moveaxis(weighted_solutions(weights * scale**2, terms, *moments), -1, 0)
        pull_left, x_left = pull - scale * (terms @ of_pull.T), scale * (x - terms @ of_x.T)
        slope = np.sum(weights * pull_left * x_left, axis=0) / np.sum(weights * x_left**2, axis=0)
        precision = np.nan_to_num(-slope).clip(0)
        weights = 1 / (1 + precision * scale**2)
        weights *= _calmed(weights * (pull_left + precision * x_left) ** 2)
    loadings = of_pull + precision[:, None] * of_x
    loadings[:, 0] += precision * centre
    return precision, loadings


def _by_information(evidence: Evidence, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    precision = np.sum(evidence.pull**2, axis=0) / np.sum(evidence.scale**2, axis=0)
    loadings = np.zeros((len(precision), terms.shape[1]))
    loadings[:, 0] = precision * evidence.x.mean(axis=0)
    return precision, loadings


def _jointly(evidence: Evidence, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With one weight for a whole draw, so that directions the data say nothing on stay free."""
    diagonal, loadings = _by_entry(evidence, terms)
    sizes = np.abs(evidence.scale)
    usable = sizes.min(axis=1) > _RESOLVED * np.maximum(sizes.max(axis=1), np.median(sizes))
    if usable.sum() < _DRAWS_PER_TERM * (len(diagonal) + terms.shape[1]):
        return np.diag(diagonal), loadings
    (x, scale, pull), terms = (part[usable] for part in evidence), terms[usable]
    centre, unit = x.mean(axis=0), x.std(axis=0)
    x, slopes = (x - centre) / unit, pull / scale * unit
    weights = np.mean((scale / unit) ** 2 / (1 + diagonal * scale**2), axis=1)[:, None]
    weights = natural = np.minimum(weights, np.median(weights))

    def regressed(design: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        return solve_each(design.T @ (weights * design), design.T @ (weights * outcomes))

    for _ in range(_PASSES):
        design = np.hstack([x, terms])
        found = regressed(design, slopes)
        weights = natural * _calmed(natural * np.sum((slopes - design @ found) ** 2, 1)[:, None])
    values, vectors = np.linalg.eigh(-(found[: len(unit)] + found[: len(unit)].T) / 2)
    precision = vectors * values.clip(0) @ vectors.T
    loadings = regressed(terms, slopes + x @ precision).T / unit[:, None]
    precision /= np.outer(unit, unit)
    loadings[:, 0] += precision @ centre
    return precision, loadings
