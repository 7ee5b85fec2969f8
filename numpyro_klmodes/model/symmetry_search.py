"""Which symmetries a density has, by trying them.

Symmetry alone is not enough: an eggbox's modes mirror each other, and each is a different answer.
A map only renames units if the model sums over them for each observation, whatever the data are.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import jax
import numpy as np

from ..compat.jaxprs import component_counts, inputs_read, outer_products, summed_counts
from ..compat.precision import evaluate
from .density import Density
from .symmetry import COMPLEMENT, Axis, Symmetry, Units

_MAX_SUBSETS = 256  # of the axes or sites, as their number explodes
_MIN_FLIPPED = 3  # coordinates: the two signs of a number or two are different answers


def find_symmetry(density: Density, z: np.ndarray, heights: np.ndarray) -> Symmetry | None:
    """All that holds at some of the highest of the points `z`."""
    model, trials = density.model, _Trials(density, z[np.argsort(-heights)[:16:4]])
    mixed, groups = component_counts(model.jaxpr), list[Units]()
    for count in sorted(mixed | summed_counts(model.jaxpr), reverse=True):
        groups += trials.groups(count, is_mixture=count in mixed)
    taken = {name for group in groups for name in group.sites}
    groups += trials.single_factors([name for name in model.latents if name not in taken])
    return Symmetry(density, tuple(groups)) if groups else None


def _subsets(pool: Sequence, sizes: Iterable[int]) -> Iterator[tuple]:
    found = (subset for size in sizes for subset in itertools.combinations(pool, size))
    return itertools.islice(found, _MAX_SUBSETS)


def _unchanged(before: np.ndarray, after: np.ndarray) -> bool:
    return bool(np.isfinite(before).all()) and np.allclose(after, before, rtol=1e-9, atol=1e-5)


class _Trials:
    def __init__(self, density: Density, z: np.ndarray) -> None:
        self._density, self._model, self._z = density, density.model, z

    @cached_property
    def _log_p(self) -> np.ndarray:
        return self._density.log_density(self._z)

    def _moved(self, units: Units, move: Callable[[dict], dict]) -> np.ndarray:
        """Where the unconstrained coordinates have the same axes, nothing needs compiling."""
        latents = self._model.latents
        if all(latents[n].is_elementwise and axis != COMPLEMENT for n, axis in units.axes):
            free = {n: self._z[:, s.span].reshape(-1, *s.free_shape) for n, s in latents.items()}
            return np.hstack([value.reshape(len(self._z), -1) for value in move(free).values()])
        return self._density.unconstrain(move(self._density.constrain(self._z)))

    def _relabelled(self, units: Units, order: np.ndarray, negated: int = -1) -> np.ndarray:
        orders = np.tile(order, (len(self._z), 1))
        return self._moved(
            units, lambda values: units.relabelled(values, orders, orders == negated)
        )

    def _holds(self, z: np.ndarray) -> bool:
        return _unchanged(self._log_p, self._density.log_density(z))

    def _permutes(self, units: Units) -> bool:
        """A swap and a cycle generate every relabelling, so checking the two checks all."""
        identity = np.arange(units.count)
        orders = np.r_[1, 0, identity[2:]], np.roll(identity, 1)
        return all(self._holds(self._relabelled(units, order)) for order in orders)

    def _flips(self, units: Units) -> bool:
        return self._holds(self._relabelled(units, np.arange(units.count), negated=0))

    def groups(self, count: int, *, is_mixture: bool) -> Iterator[Units]:
        """Smallest first, so that two layers or mixtures of one size are told apart."""
        latents = self._model.latents
        pool: list[Axis] = [
            (name, axis)
            for name, site in latents.items()
            for axis, size in enumerate(site.shape)
            if size == count
        ]
        if is_mixture and count == 2:
            pool += [
                (n, COMPLEMENT) for n, s in latents.items() if s.is_probability and 2 not in s.shape
            ]
        # With too many axes to try every subset, all of them together are the likeliest.
        sizes = [*range(1, len(pool) + 1)]
        taken: set[Axis] = set()
        for axes in _subsets(pool, sizes if 2 ** len(pool) <= _MAX_SUBSETS else sizes[::-1]):
            units = Units(count, axes, is_mixture=is_mixture)
            is_new = taken.isdisjoint(axes) and any(axis != COMPLEMENT for _, axis in axes)
            if is_new and self._permutes(units):
                taken.update(axes)
                if self._reach_the_data(units) and (is_mixture or self._holds_for_any_data(units)):
                    yield units if is_mixture else self._with_trade(self._with_signs(units))

    def _with_signs(self, units: Units) -> Units:
        real = [axis for axis in units.axes if self._model.latents[axis[0]].is_real]
        options = (replace(units, signed=axes) for axes in _subsets(real, range(len(real), 0, -1)))
        if (found := next(filter(self._flips, options), None)) is None:
            return units
        rotation = np.eye(units.count)
        rotation[:2, :2] = [[0.8, -0.6], [0.6, 0.8]]
        rotations = np.tile(rotation, (len(self._z), 1, 1))
        turned = self._moved(found, lambda values: found.turned(values, rotations))
        return replace(found, turns=self._holds(turned))

    def single_factors(self, names: list[str]) -> Iterator[Units]:
        """Whole sites that change sign together, or trade their scales, as in a rank-one model."""
        latents, observations = self._model.latents, sum(s.size for s in self._model.data.values())
        real, taken = [name for name in names if latents[name].is_real], set[str]()
        for sites in _subsets(real, range(1, 4)):
            axes = tuple((name, None) for name in sites)
            size = sum(latents[name].size for name in sites)
            is_array = max(latents[name].size for name in sites) >= _MIN_FLIPPED
            is_new = is_array and size < observations and taken.isdisjoint(sites)
            if is_new and self._flips(units := Units(1, axes, axes)):
                taken.update(sites)
                if self._reach_the_data(units):
                    yield self._with_trade(units)
        free = [name for name in names if name not in taken and latents[name].size > 1]
        for sites in _subsets(free, [2]):
            units = self._with_trade(Units(1, tuple((name, None) for name in sites)))
            if units.traded and taken.isdisjoint(sites):
                taken.update(sites)
                yield units

    @cached_property
    def _outer_products(self) -> set[frozenset]:
        return set(map(frozenset, outer_products(self._model.jaxpr)))

    def _with_trade(self, units: Units) -> Units:
        """Of single sites, only in an outer product: in `tau * z`, people do read `tau`."""
        density, latents = self._density, self._model.latents
        for pair in itertools.combinations(units.axes, 2):
            sizes = frozenset(latents[name].size for name, _ in pair)
            is_plain = all(latents[name].is_elementwise for name, _ in pair)
            if is_plain and (units.count > 1 or sizes in self._outer_products):
                trial, factors = replace(units, traded=pair), np.ones((len(self._z), units.count))
                factors[:, 0] = 1.01
                moved = density.unconstrain(trial.rescaled(density.constrain(self._z), factors))
                if _unchanged(*map(density.log_likelihood, (self._z, moved))):
                    return trial
        return units

    @cached_property
    def _informed(self) -> set[str]:
        """The sites that the likelihood reads, or that a prior of those does."""
        values, model = self._density.example_values, self._model

        def read_by(names: set[str]) -> set[str]:
            def terms(values: dict) -> list:
                trace = model.trace(data=values)
                return [trace[name]["fn"].log_prob(trace[name]["value"]) for name in names]

            found = inputs_read(jax.make_jaxpr(terms)(values), slice(None), (values,))[0]
            return {name for name, is_read in found.items() if is_read}

        found = read_by(set(model.likelihood_terms))
        while not (more := read_by(found)) <= found:
            found |= more
        return found

    def _reach_the_data(self, units: Units) -> bool:
        """As a site with only a prior does not, however symmetric that is."""
        return bool(self._model.summation) or not self._informed.isdisjoint(units.sites)

    def _holds_for_any_data(self, units: Units) -> bool:
        """It does not if data only happen to be symmetric, as two equal columns are."""
        model, rng = self._model, np.random.default_rng(0)
        consts = [_disturbed(const, units.count, rng) for const in model.jaxpr.consts]
        if all(new is old for new, old in zip(consts, model.jaxpr.consts, strict=True)):
            return True
        program = self._density.rows(
            lambda z: evaluate(model.jaxpr, consts, model.traced_inputs(z))[0],
            model.example,
            max_batch=len(self._z),
        )
        swapped = self._relabelled(units, np.roll(np.arange(units.count), 1))
        return _unchanged(program(self._z), program(swapped))


def _disturbed(const: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A table with an axis of this length, with its first slice along that unlike the others."""
    shape = np.shape(const)
    if count not in shape or len(set(shape)) == 1 or const.dtype.kind not in "biuf":
        return const
    table = np.array(const)
    first = np.moveaxis(table, shape.index(count), 0)[0]
    if table.dtype.kind == "f" and np.ptp(table):
        first *= 1.01
    else:
        first[...] = rng.permutation(first.ravel()).reshape(first.shape)
    return const if np.array_equal(table, const) else table
