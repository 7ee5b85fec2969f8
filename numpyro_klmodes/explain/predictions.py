"""Where a guide's predictions are overconfident, in terms of the user's inputs."""

from collections.abc import Iterator

import numpy as np

from ..checks.base import Judgement
from ..checks.pairing import Pairing
from ..results.verdicts import Finding

_LOW_COVERAGE = 0.92  # of a 95% interval; one that is 0.85 times too narrow covers 0.904


def overconfidence(pair: Pairing, judgement: Judgement) -> Iterator[Finding]:
    sizes = {name: value[0].size for name, value in pair.values["guide"].items()}
    is_predicted = np.repeat(
        [name in pair.quantities.predicted for name in sizes], [*sizes.values()]
    )
    coverage = pair.rows["coverage"].to_numpy()
    failed = judgement["sd_ratio"].failed | judgement["mean_shift"].failed
    if not (among := is_predicted & failed & (coverage < _LOW_COVERAGE)).any():
        return
    places = pair.quantities.places()
    remoteness = np.array([place[0].remoteness[place[1]] if place else np.nan for place in places])
    beyond, within = remoteness > 1, remoteness <= 1
    split = (
        f" ({np.sum(among & beyond):,} of the {beyond.sum():,} beyond the data, "
        f"{np.sum(among & within):,} of the {within.sum():,} within)"
        if beyond.any() and within.any()
        else ", beyond the data" * bool(beyond[among].all())
    )
    worst = int(np.where(among, coverage, np.inf).argmin())
    at = f", at {place[0].describe(place[1])}" if (place := places[worst]) else ""
    yield Finding(
        "overconfident",
        f"The guide is too sure of {among.sum():,} of {is_predicted.sum():,} predictions{split}. "
        f"Worst is {pair.rows.index[worst]}{at}: its 95% interval holds {coverage[worst]:.0%} of "
        "the posterior's.",
    )
