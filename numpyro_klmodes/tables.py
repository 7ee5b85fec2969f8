"""The two tables of a report, from draws alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .checks.marginals import compare_sites
from .checks.pairing import with_guide_mass
from .checks.rows import Rows, judge_rows
from .model.draws import RawDraws, read_draws, shared_shapes
from .model.job import one_at_a_time
from .montecarlo import Design
from .results.labels import Labels
from .results.reference import Reference
from .results.verdicts import Tolerances


@one_at_a_time
def variance_table(
    guide_draws: Any,
    reference_draws: Any,
    *,
    tolerances: Tolerances | Mapping | None = None,
    coords: Mapping | None = None,
    dims: Mapping | None = None,
) -> pd.DataFrame:
    """Compare two sets of draws on every scalar that they share, as `Report.variance` does.

    Each set is an `MCMC`, `DataTree`, `InferenceData`, or dict of (draw, ...) or (chain, draw, ...)
    arrays. The second may be a `Reference`, whose modes then fill the columns that need them.
    Other reference draws are taken as they are, since there is no model to check them against.
    """
    limits, guide = Tolerances.of(tolerances), read_draws(guide_draws, "guide_draws")
    known = reference_draws if isinstance(reference_draws, Reference) else None
    if known:
        reference = RawDraws(known.samples, True, coords=known.coords, dims=known.dims)
    else:
        reference = read_draws(reference_draws, "reference_draws")
    shapes = shared_shapes(guide, reference)
    ours = guide.matching(shapes, "guide_draws")
    theirs = reference.matching(shapes, "reference_draws")
    designs = [Design(), Design()]
    if known:
        posterior = known._posterior
        designs[1] = Design(False, posterior.labels, posterior.masses.log_z_se)
        if posterior.density.model.latents.keys() <= ours.keys():
            labels, aligned = posterior.aligned_draws(ours, "guide_draws")
            ours, designs[0] = {**ours, **aligned}, Design(False, labels)
    labeller = Labels(
        coords or guide.coords | reference.coords, dims or guide.dims | reference.dims
    )
    for name, shape in shapes.items():
        labeller.add(name, shape)
    rows = compare_sites(ours, theirs, designs[0], designs[1], labeller)
    doubted = known is not None and not known.reliable
    return judge_rows(Rows(rows, limits, doubted, known is not None and _unsound(known, ours)))


def _unsound(reference: Reference, sites: Mapping[str, np.ndarray]) -> np.ndarray:
    """Where modes are not listed, the rows on which the chains were never compared."""
    is_listed, sound_for = not reference._posterior.unlisted, reference.sound_for or ()
    is_unsound = [not (is_listed or name in sound_for) for name in sites]
    return np.repeat(is_unsound, [value[0].size for value in sites.values()])


def mode_table(guide_draws: Any, reference: Reference) -> pd.DataFrame:
    """The reference's modes with the guide's mass in each, as `Report.modes` has them."""
    if not isinstance(reference, Reference):
        raise TypeError(
            f"reference must be a Reference from nuts_reference, not a {type(reference).__name__}: "
            "mode masses cannot be read from draws alone."
        )
    labels, _ = reference._posterior.aligned_draws(guide_draws, "guide_draws")
    return with_guide_mass(reference.modes, labels)
