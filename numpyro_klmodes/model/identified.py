"""What is left to judge when a symmetry takes the meaning from some sites."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .quantities import Quantities
from .symmetry import Symmetry

_DRAWS = 8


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
    if not asked.restricted and (found := _identified(asked, symmetry, values, scrambled)):
        return Focus(found)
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
    found, kept = whole(values), [name for name in asked.names if name not in moved]
    for name in stand_ins:
        if not any(np.array_equal(found[name], found[other]) for other in kept):
            kept.append(name)
    return whole.only(kept, moved)


def unseen_by(asked: Quantities, symmetry: Symmetry, z: np.ndarray) -> Symmetry | None:
    """The part that also holds at the new inputs. Copies that predict differently are modes."""
    if not (asked.predictions and asked.predictions.sampled):
        return symmetry
    values, groups = asked.density.constrain(z), []
    for group in symmetry.groups:
        moved = asked.sites_that_differ(
            values, replace(symmetry, groups=(group,)).scrambled(values)
        )
        if group.is_mixture or not any(moved[name].any() for name in asked.predictions.sampled):
            groups.append(group)
    return replace(symmetry, groups=tuple(groups)) if groups else None
