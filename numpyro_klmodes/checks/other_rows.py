"""Every entry of the computed sites that are too large for the table, a batch at a time."""

from collections.abc import Iterator

import numpy as np

from .base import Check, Context, Fault, Measurement
from .marginals import compare_blocks
from .pairing import Pairing
from .rows import Rows, measure_rows


def _measure(pair: Pairing) -> Measurement | None:
    """In units of the limit that each entry comes closest to."""
    if not (total := pair.quantities.entries_of_sampled):
        return None
    found, designs = [], (pair.guide_design, pair.posterior.design)
    with pair.progress("Checking every entry", "rows", total) as bar:
        for names, (ours, theirs) in pair.quantities.in_batches(pair.latents, pair.rng):
            table = compare_blocks(ours, theirs, *designs, on_rows=bar.update)
            found.append((*_nearest_limit(Rows(table, pair.tolerances, pair.doubted)), names))
    value, se, where = map(np.concatenate, zip(*found, strict=True))
    return Measurement.of(value, se, where, 1.0, spare_share=pair.tolerances.share_of_rows)


def _nearest_limit(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    checks = measure_rows(rows)
    limits = np.array([np.where(m.value > 0, m.high, max(m.low, -1e300)) for m in checks])
    values = np.array([m.value for m in checks]) / limits
    errors = np.array([m.se for m in checks]) / np.abs(limits)
    worst = np.nan_to_num(values + 2 * errors, nan=np.inf).argmax(axis=0), np.arange(len(rows.rows))
    return values[worst], errors[worst]


def _explain(found: Measurement, context: Context) -> Iterator[Fault]:
    worst = found.worst()
    yield Fault(
        "beyond_the_table",
        f"{found.failed.sum():,} entries that the table has no room for fail; {worst.where} is "
        f"{worst.value:.2g} times as far off as its limit allows. {context.remedy}",
        worst.severity,
    )


OTHER_ROWS = Check("other_rows", "Relative to its limit, the error of", _measure, _explain)
