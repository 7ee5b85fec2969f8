"""Posterior mass in modes that the guide lacks or underweights."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..montecarlo import Estimate
from ..reference.ambiguous import Ambiguous
from ..results.verdicts import with_error
from .base import Check, Context, Fault, Measurement
from .pairing import Pairing, with_guide_mass
from .parts import listed

_CAPTURED_SHARE = 0.9  # of the guide, from which it is said to sit on one mode
_COMMON = 0.05  # and from which it is said to be often in a combination
_NAMED = 4  # units


def captured_mode(modes: pd.DataFrame) -> int | None:
    top = int(modes["guide_mass"].argmax())
    return top if modes["guide_mass"].iloc[top] >= _CAPTURED_SHARE else None


def _margins(pair: Pairing) -> Iterator[pd.DataFrame]:
    """A product's modes by each unit alone, and by whether the guide is often in them."""
    units = Ambiguous((tuple(pair.telling_units),))
    count, sides = len(pair.guide.z), (pair.guide, pair.reference)
    labels = np.vstack([np.c_[side.design.labels, units.labels(side.z)] for side in sides])
    combinations = np.unique(labels, axis=0, return_inverse=True)[1]
    counts = np.bincount(combinations[:count], minlength=len(labels))
    for cells in (*labels.T, 1 * (counts[combinations] > _COMMON * count)):
        members = 1.0 * (cells[count:] == np.arange(cells.max() + 1)[:, None])
        errors = pair.posterior.design.error_of_mean(members)[0].clip(1 / members.shape[1])
        table = pd.DataFrame({"posterior_mass": members.mean(axis=1), "posterior_mass_se": errors})
        yield with_guide_mass(table, cells[:count])


def missed_mass(pair: Pairing) -> Estimate:
    """Among modes that agree on the asked rows, any will do. Of a product, a lower bound."""
    found = [_missed(pair.modes, pair.answers)]
    if pair.telling_units:
        found += (_missed(table, table.index.to_numpy()) for table in _margins(pair))
    return max(found, key=lambda each: each.value + 2 * each.se)


def _missed(table: pd.DataFrame, answers: np.ndarray) -> Estimate:
    masses = table[["posterior_mass", "guide_mass"]].groupby(answers).sum()
    variances = (table[["posterior_mass_se", "guide_mass_se"]] ** 2).groupby(answers).sum()
    modes = masses.join(variances**0.5)
    gap = (modes["posterior_mass"] - modes["guide_mass"]).to_numpy()
    errors = np.hypot(modes["posterior_mass_se"], modes["guide_mass_se"]).to_numpy()
    # Masses sum to one, so the error of the missed part is also that of the rest.
    error = min(np.linalg.norm(errors[gap > 0]), np.linalg.norm(errors[gap <= 0]))
    # Noise alone leaves a gap in every mode that the guide has right: E[max(N(0, 1), 0)] = 0.4.
    bias = 0.4 * np.minimum(errors, modes["guide_mass"])[np.abs(gap) < 2 * errors].sum()
    return Estimate(float(gap.clip(0).sum()), float(np.hypot(error, bias)))


def _measure(pair: Pairing) -> Measurement | None:
    if not (pair.modes_matter and pair.usable.any()):
        return None
    limit = pair.tolerances.missed_mass
    return Measurement.of(*missed_mass(pair), "all modes", limit, doubted=pair.doubted)


def _explain(found: Measurement, context: Context) -> Iterator[Fault]:
    modes, missed = context.pair.modes, with_error(found.value[0], found.se[0])
    cause = "units" if context.pair.telling_units else "modes"
    if (share := context.pair.stray_share) > found.value[0] / 2:
        who = "The guide" if share > _CAPTURED_SHARE else f"{share:.0%} of the guide"
        what, cause = f"{who} sits on a local optimum that holds next to no mass", "stray"
    elif context.pair.telling_units:
        what = "The guide lacks combinations of the modes of several units"
    elif (mode := captured_mode(modes)) is not None:
        mass = modes["posterior_mass"].iloc[mode]
        what = f"The guide sits on mode {mode} of {len(modes)}, which holds {mass:.0%} of the mass"
    else:
        worst = modes.loc[(modes["posterior_mass"] - modes["guide_mass"]).idxmax()]
        what = (
            f"The guide gives mode {worst.name} {worst['guide_mass']:.0%} where the posterior "
            f"has {worst['posterior_mass']:.0%}"
        )
    told = f"{what}; it misses {missed}.{_about_units(context.pair.units)}"
    yield Fault("missed_mode", f"{told} {context.remedies[cause]}", is_cause=True)


def _about_units(table: pd.DataFrame) -> str:
    gaps = (table["posterior_mass"] - table["guide_mass"]).clip(lower=0)
    missed = gaps.groupby("unit").sum().sort_values(ascending=False)
    named = [f"{share:.0%} of {unit}" for unit, share in missed.items() if share >= 0.005]
    return f" By unit, it misses {listed(named[:_NAMED], len(named), ', ')}." * bool(named)


MISSED_MASS = Check("missed_mass", "The missed mass in", _measure, _explain)
