"""Whether sets of draws agree on the rows that are asked for."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from ..gaussian.moments import centre_of, spread
from ..montecarlo import effective_size

ALIKE = 0.2  # posterior sds by which two basins may differ in a row
_FALSE_ALARM_RATE = 0.001
_SUSPECTS = 32  # of the statistics, whose errors are worked out
_REACH = 4.0  # sds, beyond which a draw counts for no more
_MEAN_DEVIATION = np.sqrt(2 / np.pi)  # of a standard normal


def _statistics(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Columns whose means are each row's centre and then its spread, in a shared unit."""
    count = min(len(first), len(second), 500)
    some = np.vstack([each[:: len(each) // count][:count] for each in (first, second)])
    with np.errstate(all="ignore"):
        centre, unit = centre_of(some), spread(some)
        standard = [
            np.nan_to_num((x - centre) / unit).clip(-_REACH, _REACH) for x in (first, second)
        ]
    return [np.hstack([x, np.abs(x) / _MEAN_DEVIATION]) for x in standard]


def gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """By how many sds two sets of (draw, row) values differ in each row's centre or spread."""
    ours, theirs = (each.mean(axis=0) for each in _statistics(first, second))
    return np.abs(ours - theirs).reshape(2, -1).max(axis=0)


def disagree(first: np.ndarray, second: np.ndarray, alike: float = ALIKE) -> bool:
    """Whether two chains differ in some row, beyond their Monte Carlo error."""
    both = _statistics(first, second)
    found = np.abs(both[0].mean(axis=0) - both[1].mean(axis=0))
    suspects = np.argsort(-found)[: min(_SUSPECTS, np.count_nonzero(found > alike))]
    variances = (
        each[:, suspects].var(axis=0) / effective_size(each[:, suspects].T) for each in both
    )
    reach = -special.ndtri(_FALSE_ALARM_RATE / len(found))
    return bool(np.any(found[suspects] - reach * np.sqrt(sum(variances)) > alike))


def classes_of(sets: Sequence[np.ndarray]) -> np.ndarray:
    """Each set of (draw, row) values joins the first class whose draws so far it agrees with."""
    members: list[np.ndarray] = []
    labels = []
    for rows in sets:
        alike = (i for i, known in enumerate(members) if not disagree(known, rows))
        labels.append(label := next(alike, len(members)))
        members[label : label + 1] = [np.vstack([*members[label : label + 1], rows])]
    return np.array(labels)
