"""The one figure of each result: its printed verdict above the panels that show why."""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from ..arguments import check_count
from ..render.summary import blocks
from ..render.text import shortened
from ..results.comparison import Comparison
from ..results.fit import Fit
from ..results.verdicts import Finding
from ._bars import causes_height, kl_causes, mode_masses
from ._draws import draw_marginal, draw_pair, key, pair_of
from ._fits import losses, optima
from ._inputs import Rows
from ._predictions import marks, predictions
from ._rows import mean_shifts, rows_height, sd_ratios
from ._style import MEDIUM, VERBATIM, add_legend, panel

_WIDTH = 9.5  # inches
_CHARACTERS, _LINE = 134, 0.19  # in a line of text, and its height in inches
_ACROSS = 4  # panels that fit side by side


class _Band(NamedTuple):
    """Panels side by side, each a function of `ax`."""

    height: float
    panels: Sequence[Callable]
    share_rows: bool = False


def overview(
    result: Any, var_names: str | Sequence[str] | None = None, *, max_rows: int = 10
) -> Figure:
    """Draw a result as one figure, headed by what it prints. This is ``result.plot()``.

    A `Report` or `Comparison` gets `sd_ratios`, `mean_shifts`, `marginals`, `pair`, `kl_causes`
    and, where they apply, `predictions` and `mode_masses`. A `Reference` gets those that need no
    guide. A `Fit` gets `optima` and `losses`, or its report's figure if it came from `repair`.

    `var_names` is the sites, or row labels such as ``"beta[0]"``, to draw; the verdict stays that
    of all rows. `max_rows` is how many rows to name in the sd ratios and mean shifts, or optima to
    show.
    """
    check_count("max_rows", max_rows)
    if isinstance(result, Fit) and result.report is None:
        if var_names is not None:
            raise ValueError("A Fit's figure has no rows for var_names; plot its audit instead.")
        panels: list[Callable] = [partial(optima, result, max_optima=max_rows)]
        panels += [partial(losses, result)] * bool(len(result.losses))
        return _compose(result, [_Band(max(2.4, 0.3 * min(len(result.optima), max_rows)), panels)])

    result = result.report if isinstance(result, Fit) else result
    rows = Rows(result)
    order, guides, bands = rows.select(var_names), len(rows.reports), []
    shown_sites = dict.fromkeys(map(rows.site_of, order))
    if outputs := [name for name in shown_sites if guides and name in rows.reports[0]._predicted]:
        panels = [partial(predictions, result, name, legend=False) for name in outputs[:2]]
        bands.append(_Band(2.6, panels))
    if guides:
        options: dict[str, Any] = {"max_rows": max_rows, "legend": False}
        panels = [partial(plot, result, var_names, **options) for plot in (sd_ratios, mean_shifts)]
        bands.append(_Band(rows_height(min(len(order), max_rows + 1), guides), panels, True))
    both = pair_of(rows, var_names)
    shown = order[: _ACROSS - bool(both)]
    draws: list[Callable] = [partial(draw_marginal, rows=rows, row=row) for row in shown]
    draws += [partial(draw_pair, rows=rows, chosen=both)] * bool(both)
    modes = rows.reports[0].modes if guides else result.modes
    bars: list[Callable] = []
    if len(modes) > 1 or not draws:
        bars.append(partial(mode_masses, result, max_modes=10, legend=False))
    # The text above says why there is no KL, so an empty panel need not.
    if any(math.isfinite(v) for r in rows.reports for v in r.kl.causes.values()):
        bars.append(partial(kl_causes, result, legend=False))
    bars_height = max(0.6 + causes_height(rows.reports), 1.8)
    if len(draws) + len(bars) < _ACROSS:
        bands.append(_Band(0.6 + bars_height, draws + bars))
    else:
        bands += [_Band(2.0, draws), _Band(bars_height, bars)]
    entries = key(rows)
    if isinstance(result, Comparison):
        verdicts = [f"{shortened(r.guide_name)}: {r.verdict}" for r in rows.reports]
        pairs = zip(verdicts, entries[-guides:], strict=True)
        entries[-guides:] = [(name, handle) for name, (_, handle) in pairs]
    entries += marks(rows.reports[0]) if outputs else []
    return _compose(result, [band for band in bands if band.panels], entries if guides else [])


def _wording(result: Any) -> tuple[str, list[str]]:
    """The headline, and the lines under it: what the result prints, less its tables."""
    headline, *rest = blocks(result)
    lines = []
    for block in rest:
        if isinstance(block, Finding):
            lines += textwrap.wrap(f"• {block}", _CHARACTERS, subsequent_indent="   ", max_lines=3)
        elif isinstance(block, str):
            # How to index a comparison is no use to the reader of a picture.
            kept = (line for line in block.splitlines() if "comparison[" not in line)
            lines += [part for line in kept for part in textwrap.wrap(line, _CHARACTERS)]
    return shortened(headline, 84), lines


def _compose(result: Any, bands: list[_Band], entries: Sequence[tuple[str, Any]] = ()) -> Figure:
    headline, lines = _wording(result)
    columns = 3 if any(len(name) > 28 for name, _ in entries) else 4
    top = 0.5 + _LINE * len(lines) + 0.22 * -(-len(entries) // columns)
    heights = [top, *(band.height for band in bands)]
    layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06)
    figure = plt.figure(figsize=(_WIDTH, sum(heights)), layout=layout)
    # Subfigures keep one band's long labels from narrowing the panels of the others.
    header, *parts = figure.subfigures(len(heights), height_ratios=heights)  # type: ignore[misc]
    write = partial(header.text, 0.01, va="top", **VERBATIM)
    write(1 - 0.08 / top, headline, fontsize=13, fontweight="bold")
    write(1 - 0.38 / top, "\n".join(lines), fontsize=MEDIUM - 0.5, linespacing=1.4)
    if entries:
        place = {"loc": "lower left", "borderaxespad": 0.1, "ncols": columns, "handlelength": 3}
        add_legend(header, entries, fontsize=MEDIUM - 0.5, **place)
    for part, band in zip(parts, bands, strict=True):
        axes = part.subplots(1, len(band.panels), squeeze=False, sharey=band.share_rows)[0]
        for ax, draw in zip(axes, band.panels, strict=True):
            draw(ax=panel(ax))
    return figure
