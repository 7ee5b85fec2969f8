"""One mark for each row of the variance table, against its tolerance band."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from ..render.text import number, shortened
from ._inputs import Rows, checked_limit
from ._style import GREY, Look, label_at, legend_above, name_rows, panel, slots

_WIDEST_RATIO, _WIDEST_SHIFT = 1e3, 1e3  # beyond these, one row would squash all the others


class _Marks(NamedTuple):
    """One guide's values, with the ends of their error bars."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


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

    Parameters
    ----------
    result
        A `Report` or a `Comparison`.
    var_names
        Sites, or row labels such as ``"beta[0]"``. By default, all rows.
    max_rows
        Rows to name. The rest share one strip at the bottom.
    legend
        Whether to name the guides.
    ax
        Where to draw. By default, on a new figure.

    Returns
    -------
    Axes
    """
    rows = _audited(result)
    marks = [_ratio_marks(report.variance) for report in rows.reports]
    band, order = rows.reports[0].tolerances.sd_ratio, rows.select(var_names)
    low, high = _extent(marks, order, band, 1 / _WIDEST_RATIO, _WIDEST_RATIO)
    margin = (high / low) ** 0.12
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
    """Plot how far each guide mean is from the posterior's, in the row order of `sd_ratios`.

    A heavy-tailed row has an open marker and shows `median_shift`, by which it is judged.

    Parameters
    ----------
    result, var_names, max_rows, legend, ax
        As for `sd_ratios`.

    Returns
    -------
    Axes
    """
    rows = _audited(result)
    marks = [_shift_marks(report.variance) for report in rows.reports]
    limit, order = rows.reports[0].tolerances.mean_shift, rows.select(var_names)
    low, high = _extent(marks, order, (-limit, limit), -_WIDEST_SHIFT, _WIDEST_SHIFT)
    margin = 0.12 * (high - low)
    ax = _draw(rows, marks, order, (low - margin, high + margin), max_rows, legend, ax)
    _shade(ax, (-limit, limit), 0)
    ax.set_xlabel(_caption(rows, order, "shift of the mean, in posterior sds", "medians"))
    return ax


def rows_height(count: int, guides: int) -> float:
    """Inches that `count` rows need, with the axis below them."""
    return 0.85 + count * max(0.21, 0.06 + 0.105 * guides)


def _audited(result: Any) -> Rows:
    rows = Rows(result)
    if not rows.reports:
        raise TypeError("This plot takes a Report or a Comparison: a Reference has no guide.")
    return rows


def _judged(table: pd.DataFrame, usual: str, if_heavy: str) -> tuple[np.ndarray, np.ndarray]:
    """The value that each row is judged by, and two standard errors."""
    heavy = table["heavy_tailed"]
    value, error = (table[usual + end].mask(heavy, table[if_heavy + end]) for end in ("", "_se"))
    return value.to_numpy(float), 2 * error.to_numpy(float)


def _ratio_marks(table: pd.DataFrame) -> _Marks:
    value, reach = _judged(table, "sd_ratio", "width_ratio")
    with np.errstate(all="ignore"):
        factor = np.exp(reach / value)  # the verdict takes errors on the log scale too
        return _Marks(value, value / factor, value * factor)


def _shift_marks(table: pd.DataFrame) -> _Marks:
    value, reach = _judged(table, "mean_shift", "median_shift")
    with np.errstate(invalid="ignore"):
        return _Marks(value, value - reach, value + reach)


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
    count = checked_limit("max_rows", max_rows)
    named, rest = order[:count], order[count:]
    labels = [shortened(rows.labels[row]) for row in named] + [f"{len(rest):,} more"] * bool(rest)
    ax = panel(ax, 6.5, 0.5 + rows_height(len(labels), len(marks)))
    ax.set_xlim(limits)
    name_rows(ax, labels)
    offsets, room = slots(len(marks))
    entries = []
    for index, (report, own) in enumerate(zip(rows.reports, marks, strict=True)):
        look, y = Look.of(index), np.arange(len(named)) + offsets[index]
        heavy = report.variance["heavy_tailed"].to_numpy(bool)[named]
        handle = _points(ax, _Marks(*(part[named] for part in own)), y, heavy, look)
        entries.append((report.guide_name, handle))
        if rest:
            scatter = np.random.default_rng(0).uniform(-0.4, 0.4, len(rest)) * room
            x, y = own.value[rest].clip(*limits), len(named) + offsets[index] + scatter
            alpha = 0.8 if len(rest) < 200 else 0.3
            ax.plot(x, y, ".", color=look.colour, ms=3, mew=0, alpha=alpha, gid="rest")
    if len(marks) > 1:
        ax.hlines(np.arange(1, len(labels)) - 0.5, *limits, color=GREY, lw=0.4, alpha=0.5)
    if legend:
        legend_above(ax, entries)
    return ax


def _points(ax: Axes, marks: _Marks, y: np.ndarray, heavy: np.ndarray, look: Look) -> Any:
    (low, high), value = ax.get_xlim(), marks.value
    inside = (value >= low) & (value <= high)
    barred = inside & ~np.isnan(marks.low)
    left, right = (end[barred].clip(low, high) for end in (marks.low, marks.high))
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
