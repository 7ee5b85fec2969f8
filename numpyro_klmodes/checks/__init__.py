"""The checks on a guide. Each is there because some bad guide passes the others."""

from collections.abc import Iterator

from ..effort import MANY_JUDGED
from ..results.verdicts import Verdict
from .base import Check, Context, Fault, Judgement, Measurement
from .between_modes import BETWEEN_MODES
from .empty_space import EMPTY_SPACE
from .joint_sd_ratio import CLOSER_SD_RATIO, JOINT_SD_RATIO
from .joint_shape import JOINT_SHAPE
from .joint_shift import CLOSER_SHIFT, JOINT_SHIFT
from .kl import KL
from .missed_mass import MISSED_MASS
from .other_rows import OTHER_ROWS
from .pairing import Pairing
from .rows import ROW_CHECKS
from .support import OUTSIDE_SUPPORT, OVERFLOW

_JOINT = BETWEEN_MODES, MISSED_MASS, JOINT_SD_RATIO, JOINT_SHIFT

# A later stage costs model evaluations and can only turn a pass into a failure, so it runs only
# while nothing has failed. A check's measurement takes the place of an earlier one of its name.
CHECKS: tuple[tuple[Check, ...], ...] = (
    (*ROW_CHECKS, OUTSIDE_SUPPORT, OVERFLOW, *_JOINT),
    (EMPTY_SPACE,),
    (CLOSER_SD_RATIO, CLOSER_SHIFT, JOINT_SHAPE),
    (KL,),
    (OTHER_ROWS,),
)


def judge(pair: Pairing) -> Judgement:
    found: dict[str, tuple[Check, Measurement]] = {}
    for stage in CHECKS:
        for check in stage:
            if check in _JOINT and _is_settled_early(pair, found):
                continue
            if (measurement := check.run(pair)) is not None:
                found[check.name] = check, measurement
        judgement = Judgement(found.values())
        if judgement.verdict is Verdict.UNRELIABLE:
            break
    return judgement


def _is_settled_early(pair: Pairing, found: dict[str, tuple[Check, Measurement]]) -> bool:
    """Over so many coordinates, the joint checks cost more than all the rest."""
    return (
        len(pair.chosen) > MANY_JUDGED and Judgement(found.values()).verdict is Verdict.UNRELIABLE
    )


def faults(context: Context) -> Iterator[Fault]:
    for name, check in context.judgement.checks.items():
        measurement = context.judgement[name]
        if check.explains_a_pass or measurement.failed.any():
            yield from check.explain(measurement, context)
