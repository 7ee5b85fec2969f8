"""One mark for each row of the variance table, against its tolerance band."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ..arguments import check_count
from ..render.text import number, shortened
from ._inputs import Rows
from ._style import GREY, Look, label_at, legend_above, name_rows, panel, slots

_WIDEST_RATIO, _WIDEST_SHIFT = 1e3, 1e3  # beyond these, one row would squash all the others
_MARGIN = 0.12  # of the range, on each side
_CROWDED = 200  # rows in the strip, beyond which its dots are made fainter


_Marks = np.ndarray  # (3, row): one guide's values, and the low and high ends of their error bars


def sd_ratios(
    result: Any,
    var_names: str | Sequence[str] | None = None,
    *,
    max_rows: int = 15,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot guide sd over posterior sd, worst row first, against the tolerance band.

    Error bars span two standard errors each way. A heavy-tailed row has an open marker and shows
    `width_ratio`, by which it is judged. A value off the scale is an arrow with its number.

    `result` is a `Report` or a `Comparison`. Rows beyond `max_rows` share one strip at the bottom.
    """
    rows = Rows(result, needs_guide=True)
    marks = [_ratio_marks(report.variance) for report in rows.reports]
    band, order = rows.reports[0].tolerances.sd_ratio, rows.select(var_names)
    low, high = _extent(marks, order, band, 1 / _WIDEST_RATIO, _WIDEST_RATIO)
    margin = (high / low) ** _MARGIN
    ax = _draw(rows, marks, order, (low / margin, high * margin), max_rows, legend, ax)
    _shade(ax, band, 1)
    ax.set_xscale("log")
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 8 else (1, 1.5, 2, 3, 5, 7)
    ticks = LogLocator(subs=steps, numticks=12) if high / low > 3 else MaxNLocator(6)
    ax.xaxis.set(major_locator=ticks, minor_locator=NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.set_xlabel(_caption(rows, order, "guide sd / posterior sd", "95% widths"))
    return ax


def mean_shifts(
    result: Any,
    var_names: str | Sequence[str] | None = None,
    *,
    max_rows: int = 15,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot how far each guide mean is from the posterior's, with the arguments of `sd_ratios`.

    The rows are in the same order. A heavy-tailed row has an open marker and shows `trimmed_shift`,
    by which it is judged.
    """
    rows = Rows(result, needs_guide=True)
    marks = [_shift_marks(report.variance) for report in rows.reports]
    limit, order = rows.reports[0].tolerances.mean_shift, rows.select(var_names)
    low, high = _extent(marks, order, (-limit, limit), -_WIDEST_SHIFT, _WIDEST_SHIFT)
    margin = _MARGIN * (high - low)
    ax = _draw(rows, marks, order, (low - margin, high + margin), max_rows, legend, ax)
    _shade(ax, (-limit, limit), 0)
    ax.set_xlabel(_caption(rows, order, "shift of the mean, in posterior sds", "trimmed means"))
    return ax


def rows_height(count: int, guides: int) -> float:
    """Inches that `count` rows need, with the axis below them."""
    return 0.85 + count * max(0.21, 0.06 + 0.105 * guides)


def _judged(table: pd.DataFrame, usual: str, if_heavy: str) -> tuple[np.ndarray, np.ndarray]:
    """The value that each row is judged by, and two standard errors."""
    heavy = table["heavy_tailed"]
    value, error = (table[usual + end].mask(heavy, table[if_heavy + end]) for end in ("", "_se"))
    return value.to_numpy(float), 2 * error.to_numpy(float)


def _ratio_marks(table: pd.DataFrame) -> _Marks:
    value, reach = _judged(table, "sd_ratio", "width_ratio")
    with np.errstate(all="ignore"):
        factor = np.exp(reach / value)  # the verdict takes errors on the log scale too
        return np.array([value, value / factor, value * factor])


def _shift_marks(table: pd.DataFrame) -> _Marks:
    value, reach = _judged(table, "mean_shift", "trimmed_shift")
    with np.errstate(invalid="ignore"):
        return np.array([value, value - reach, value + reach])


def _extent(
    marks: list[_Marks], order: list[int], band: tuple[float, float], least: float, most: float
) -> tuple[float, float]:
    values = np.append(np.array(marks)[..., order], band)
    values = values[(values >= least) & (values <= most)]
    return values.min(), values.max()


def _shade(ax: Axes, band: tuple[float, float], ideal: float) -> None:
    low, high = np.clip(band, *ax.get_xlim())  # a tolerance may be infinite
    ax.axvspan(low, high, color=GREY, alpha=0.2, lw=0, zorder=0, gid="tolerance")
    ax.axvline(ideal, color=GREY, lw=0.8, zorder=0)


def _caption(rows: Rows, order: list[int], measure: str, if_heavy: str) -> str:
    heavy = any(report.variance["heavy_tailed"].iloc[order].any() for report in rows.reports)
    return f"{measure}\n(band: tolerance{f'; open: heavy tails, by {if_heavy}' if heavy else ''})"


def _draw(
    rows: Rows,
    marks: list[_Marks],
    order: list[int],
    limits: tuple[float, float],
    max_rows: int,
    legend: bool,
    ax: Axes | None,
) -> Axes:
    check_count("max_rows", max_rows)
    named, rest = order[:max_rows], order[max_rows:]
    labels = [shortened(rows.labels[row]) for row in named] + [f"{len(rest):,} more"] * bool(rest)
    ax = panel(ax, 6.5, 0.5 + rows_height(len(labels), len(marks)))
    ax.set_xlim(limits)
    name_rows(ax, labels)
    offsets, room = slots(len(marks))
    entries = []
    for index, (report, own) in enumerate(zip(rows.reports, marks, strict=True)):
        look, y = Look.of(index), np.arange(len(named)) + offsets[index]
        heavy = report.variance["heavy_tailed"].to_numpy(bool)[named]
        entries.append((report.guide_name, _points(ax, own[:, named], y, heavy, look)))
        if rest:
            scatter = np.random.default_rng(0).uniform(-0.4, 0.4, len(rest)) * room
            x, y = own[0, rest].clip(*limits), len(named) + offsets[index] + scatter
            alpha = 0.8 if len(rest) < _CROWDED else 0.3
            ax.plot(x, y, ".", color=look.colour, ms=3, mew=0, alpha=alpha, gid="rest")
    if len(marks) > 1:
        ax.hlines(np.arange(1, len(labels)) - 0.5, *limits, color=GREY, lw=0.4, alpha=0.5)
    if legend:
        legend_above(ax, entries)
    return ax


def _points(ax: Axes, marks: _Marks, y: np.ndarray, heavy: np.ndarray, look: Look) -> Any:
    (low, high), value, ends = ax.get_xlim(), marks[0], marks[1:]
    inside = (value >= low) & (value <= high)
    barred = inside & ~np.isnan(ends[0])
    left, right = ends[:, barred].clip(low, high)
    ax.hlines(y[barred], left, right, color=look.colour, lw=1.2, gid="errors")
    style: dict[str, Any] = {"linestyle": "", "color": look.colour, "ms": 5}
    ax.plot(value[inside & heavy], y[inside & heavy], marker=look.marker, mfc="none", **style)
    (handle,) = ax.plot(value[inside & ~heavy], y[inside & ~heavy], marker=look.marker, **style)
    for off, at in zip(value[~inside], y[~inside], strict=True):
        edge, arrow = (high, ">") if off > high else (low, "<")
        if not np.isnan(off):
            ax.plot(edge, at, marker=arrow, clip_on=False, **style)
        text = "n/a" if np.isnan(off) else number(off).replace("inf", "∞")
        label_at(ax, edge, at, text, leftwards=edge == high)
    return handle
