"""Short chains from other basins, to check draws that were not made for the asked rows."""

import numpy as np

from ...effort import BASIN_CHAINS
from ..agreement import disagree, gaps
from ..problems import Problem
from .answers import is_negligible
from .basins import Basins
from .walks import extended

MISSED_BASIN = Problem("missed_basin", "a chain from another start disagrees with it on {row}")

_SHORT = (128, 6), (128, 8), (512, 8)  # draws and depth, while they differ
_LONG = (64, 6), (2000, 8)  # for modes that are known to be apart, and must be shown alike
_ALIKE = 0.05  # sds, beyond Monte Carlo error
_COMPARED = 4000  # of the draws


def objection_to(z: np.ndarray, basins: Basins) -> Problem | None:
    """Each chain is compared with the draws `z`, and then all of them together."""
    job, rows = basins.job, basins.rows(z[:: max(len(z) // _COMPARED, 1)])
    is_listed = basins.state.is_listed
    walks = basins.new_walks(len(basins.state.points) if is_listed else BASIN_CHAINS)
    for count, depth in _LONG if is_listed else _SHORT:
        walks = extended(job, [walk.last(0) for walk in walks], [count] * len(walks), depth)
        walks = [walk for walk in walks if not is_negligible(job, [walk.z, z])[0]]
        if is_listed and (count, depth) != _LONG[-1]:
            continue
        found = [basins.rows(walk.z) for walk in walks]
        if not (found and disagree(rows, np.vstack(found), _ALIKE)):
            walks = [w for w, own in zip(walks, found, strict=True) if disagree(rows, own, _ALIKE)]
    if not walks:
        return None
    apart = np.max([gaps(rows, basins.rows(walk.z)) for walk in walks], axis=0)
    return MISSED_BASIN(row=basins.row_names[apart.argmax()])
