"""The distribution along the axes that join the guide's main modes to the posterior's."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..gaussian.contrasts import discriminant
from ..results.verdicts import Verdict
from .base import Check, Context, Fault, Judgement, Measurement
from .pairing import Pairing
from .parts import Side, along
from .rows import misshapen

_MAIN_MODES, _MIN_DRAWS = 4, 20  # of each side; and in a mode that an axis can end in
_STRADDLING_SHARE = 0.05  # of the guide in a valley, from which that is the cause to name


def _measure(pair: Pairing) -> Measurement | None:
    if not (pair.parts and pair.modes_matter):
        return None
    guide, reference = pair.parts[0].guide, pair.parts[0].reference
    guide_mass = pair.modes["guide_mass"].to_numpy()
    known = np.flatnonzero(reference.shares * len(reference.z) >= _MIN_DRAWS)
    held = np.argsort(-guide_mass)[:_MAIN_MODES]
    main = {*known[:_MAIN_MODES], *(mode for mode in held if mode in known and guide_mass[mode])}
    if not (ends := list(itertools.combinations(sorted(map(int, main)), 2))):
        return None
    axes = pd.concat([_axis(guide, reference, *each) for each in ends])
    where = [f"modes {first} and {second}" for first, second in ends]
    distance, valleys = (axes["kolmogorov"], axes["kolmogorov_se"]), axes["valley"].to_numpy()
    return Measurement.of(*distance, where, pair.tolerances.kolmogorov, details=valleys)


def _axis(guide: Side, reference: Side, first: int, second: int) -> pd.DataFrame:
    """`valley` is the share of the guide that lies between the modes, beyond the posterior's."""
    a, b = reference.in_mode(first).z, reference.in_mode(second).z
    axis = discriminant(a, b)
    on_a, on_b = a @ axis, b @ axis
    thirds = np.linspace(on_a.mean(), on_b.mean(), 4)
    low, high = min(np.quantile(on_a, 0.99), thirds[1]), max(np.quantile(on_b, 0.01), thirds[2])

    def between(side: Side) -> float:
        position, labels = side.z @ axis, side.design.labels
        near = (labels == first) | (labels == second)
        return np.mean(near & (position > low) & (position < high))

    return along(axis[None], guide, reference).assign(valley=between(guide) - between(reference))


def straddles(judgement: Judgement) -> bool:
    found, failed = judgement.get(BETWEEN_MODES.name), judgement.verdict is Verdict.UNRELIABLE
    return failed and found is not None and found.details.max() > _STRADDLING_SHARE


def _explain(found: Measurement, context: Context) -> Iterator[Fault]:
    judgement, worst = context.judgement, found.worst()
    explained = judgement.has_failed("missed_mass") or misshapen(judgement).any()
    if straddles(judgement):
        yield Fault(
            "straddles_modes",
            f"{found.details.max():.0%} of the guide lies in the valley between "
            f"{found.where[found.details.argmax()]}, where the posterior does not. "
            + context.remedies["modes"],
            is_cause=True,
        )
    elif found.failed.any() and not explained:
        what = f"On the axis between {worst.where}, the distribution function is off by"
        yield Fault("wrong_shape", f"{what} {worst.value:.2f}. {context.remedy}")


BETWEEN_MODES = Check("between_modes", "The Kolmogorov distance between", _measure, _explain, True)
