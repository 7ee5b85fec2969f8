"""Posterior mass in modes that the guide lacks or underweights."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..montecarlo import Estimate
from ..results.verdicts import with_error
from .base import Check, Context, Fault, Measurement
from .pairing import Pairing

_CAPTURED_SHARE = 0.9  # of the guide, from which it is said to sit on one mode


def captured_mode(modes: pd.DataFrame) -> int | None:
    top = int(modes["guide_mass"].argmax())
    return top if modes["guide_mass"].iloc[top] >= _CAPTURED_SHARE else None


def missed_mass(pair: Pairing) -> Estimate:
    """Among modes that agree on the asked rows, any will do."""
    masses = pair.modes[["posterior_mass", "guide_mass"]].groupby(pair.answers).sum()
    variances = (
        (pair.modes[["posterior_mass_se", "guide_mass_se"]] ** 2).groupby(pair.answers).sum()
    )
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
    if (mode := captured_mode(modes)) is not None:
        mass = modes["posterior_mass"].iloc[mode]
        what = f"The guide sits on mode {mode} of {len(modes)}, which holds {mass:.0%} of the mass"
    else:
        worst = modes.loc[(modes["posterior_mass"] - modes["guide_mass"]).idxmax()]
        what = (
            f"The guide gives mode {worst.name} {worst['guide_mass']:.0%} where the posterior "
            f"has {worst['posterior_mass']:.0%}"
        )
    yield Fault(
        "missed_mode", f"{what}; it misses {missed}. {context.remedies['modes']}", is_cause=True
    )


MISSED_MASS = Check("missed_mass", "The missed mass in", _measure, _explain)
