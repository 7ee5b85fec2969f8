"""What is left to judge when a symmetry takes the meaning from some sites."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from .quantities import Quantities
from .symmetry import Symmetry

_DRAWS = 8
_NOISES, _MAX_TESTS, _FALSE_ALARM_RATE = 400, 1000, 1e-4  # where predictions are compared by draws


class Focus(NamedTuple):
    quantities: Quantities
    excused: np.ndarray | bool = False  # rows that have no meaning, and so cannot pass


def focus(asked: Quantities, symmetry: Symmetry | None, z: np.ndarray) -> Focus:
    """`z` holds some draws. Rows that were asked for by name always stay."""
    if symmetry is None:
        return Focus(asked)
    values = asked.density.constrain(z[np.linspace(0, len(z) - 1, _DRAWS).astype(int)])
    return asked.density.kept(
        "focus",
        (id(asked), symmetry.groups),  # the id stays its own while it is kept too
        lambda: (_focus(asked, symmetry, values), asked),
    )[0]


def _focus(asked: Quantities, symmetry: Symmetry, values: dict) -> Focus:
    scrambled = symmetry.scrambled(values)
    if not asked.restricted:
        asked = _identified(asked, symmetry, values, scrambled) or asked
    moved = asked.sites_that_differ(values, scrambled)
    # A sampled output follows its noise to another component, and is distributed as before.
    noisy = asked.predictions.sampled if asked.predictions else ()
    return Focus(
        asked, np.concatenate([rows & (name not in noisy) for name, rows in moved.items()])
    )


def _identified(
    asked: Quantities, symmetry: Symmetry, values: dict, scrambled: dict
) -> Quantities | None:
    """The likelihood's own parameters stand in for the sites that are left out.

    Without them a guide could pass on a noise scale alone, so then nothing is left out.
    """
    whole = asked.with_likelihood()
    moved = [n for n, rows in whole.sites_that_differ(values, scrambled).items() if rows.any()]
    others = values | {name: values[name][::-1] for name in symmetry.sites}
    follows = whole.sites_that_differ(values, others)
    stand_ins = [name for name in whole.likelihood if name in follows and follows[name].any()]
    if not stand_ins or not set(stand_ins).isdisjoint(moved):
        return None
    moved = [name for name in moved if name not in asked.derived_names]
    found, kept = whole(values), [name for name in asked.names if name not in moved]
    for name in stand_ins:
        if not any(np.array_equal(found[name], found[other]) for other in kept):
            kept.append(name)
    return whole.only(kept, moved)


def unseen_by(asked: Quantities, symmetry: Symmetry, z: np.ndarray) -> Symmetry | None:
    """The part that also holds at the new inputs. Copies that predict differently are modes."""
    if not asked.predictions:
        return symmetry
    values = asked.density.constrain(z)
    groups = tuple(
        group
        for group in symmetry.groups
        if not _changes_predictions(asked, replace(symmetry, groups=(group,)), values)
    )
    return replace(symmetry, groups=groups) if groups else None


def _changes_predictions(asked: Quantities, symmetry: Symmetry, values: dict) -> bool:
    """Deterministic outputs may follow the labels of several units, as their activations do."""
    assert asked.predictions is not None
    (group,), scrambled = symmetry.groups, symmetry.scrambled(values)
    outputs = asked.predictions.sampled if group.count > 1 else asked.predictions.sites
    moved = asked.sites_that_differ(values, scrambled)
    changed = [name for name in outputs if moved[name].any()]
    if not (changed and group.is_mixture):
        return bool(changed)
    # A draw follows its noise to another component, so only distributions can be compared.
    before, after = (_with_noise(asked, each, changed) for each in (values, scrambled))
    chances = stats.ks_2samp(before, after, method="asymp").pvalue
    return bool(np.nanmin(chances) < _FALSE_ALARM_RATE / chances.size)


def _with_noise(asked: Quantities, values: dict, names: list[str]) -> np.ndarray:
    """As (noise, draw and row)."""
    repeated = {name: np.concatenate([value] * _NOISES) for name, value in values.items()}
    found = asked(repeated, np.random.default_rng(0))
    return np.hstack([found[name].reshape(_NOISES, -1)[:, :_MAX_TESTS] for name in names])
