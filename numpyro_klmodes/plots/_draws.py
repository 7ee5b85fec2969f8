"""The guide's draws laid over the posterior's."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..arguments import check_count
from ..render.text import shortened
from ._density import curve, is_discrete, surface, visible_range
from ._inputs import Rows
from ._style import GREY, POSTERIOR, VERBATIM, Look, add_legend, legend_above, panel, say, slots

_MASSES = [0.5, 0.9]
_TALLEST = 6  # posterior peaks; a very narrow guide runs off the top instead of flattening it
_FILL = 0.35  # opacity of the posterior
_MAX_DOTS = 500  # more would hide the other guides
_MARGIN = 0.04  # of the range, on each side


_Series = dict[Look, np.ndarray]  # the finite draws of the posterior and each guide, as (row, draw)


def marginals(
    result: Any,
    var_names: str | Sequence[str] | None = None,
    *,
    max_rows: int = 6,
    legend: bool = True,
    ax: Axes | Sequence[Axes] | np.ndarray | None = None,
) -> np.ndarray:
    """Plot the guide's density over the posterior's, one panel for each of the worst rows.

    `result` is a `Report`, a `Comparison` or a `Reference`. A row with few distinct values shows
    the share of each. A point mass is a vertical line.

    `ax` is one axes or several, which sets how many rows are drawn. Without it, a new figure has up
    to `max_rows` panels. Returns the axes that were drawn on, in a one-dimensional array.
    """
    rows = Rows(result)
    order = rows.select(var_names)
    if not order:
        raise ValueError("This reference has no draws to plot.")
    if ax is None:
        check_count("max_rows", max_rows)
        count = min(len(order), max_rows)
        across, down = min(count, 3), -(-count // 3)
        size = (max(3.2 * across, 5), 0.6 + 2.2 * down)
        figure = plt.figure(figsize=size, layout="constrained")
        axes = [figure.add_subplot(down, across, index + 1) for index in range(count)]
        if legend:
            add_legend(figure, key(rows), loc="outside upper left", ncols=across + 1)
    else:
        axes = list(np.ravel(np.array(ax, object))[: len(order)])
    for each, row in zip(axes, order, strict=False):
        draw_marginal(panel(each), rows, row)
    if legend and ax is not None and axes:
        legend_above(axes[0], key(rows))
    return np.array(axes, object)


def pair(
    result: Any,
    var_names: str | Sequence[str] | None = None,
    *,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot the contours that hold 50% and 90% of the posterior and of the guide, for two rows.

    `result` is a `Report`, a `Comparison` or a `Reference`. `var_names` is two row labels, or sites
    to choose two rows from: by default, the worst row and the one most correlated with it.
    """
    rows = Rows(result)
    chosen = rows.select(var_names)
    if len(chosen) < 2:
        raise ValueError(f"A pair plot needs two rows, not {len(chosen)}. Use marginals.")
    ax = panel(ax, 5.2, 4.6)
    draw_pair(ax, rows, pair_of(rows, var_names) or chosen[:2])
    if legend:
        legend_above(ax, key(rows))
    return ax


def key(rows: Rows) -> list[tuple[str, Any]]:
    """Legend entries for the posterior and each guide."""
    entries: list[tuple[str, Any]] = [(rows.reference_label, Patch(color=GREY, alpha=0.6, lw=0))]
    for index, report in enumerate(rows.reports):
        look = Look.of(index)
        entries.append((report.guide_name, Line2D([], [], marker=look.marker, ms=4, **look.line)))
    return entries if rows.posterior else entries[1:]


def pair_of(rows: Rows, var_names: str | Sequence[str] | None) -> list[int]:
    """Two rows or none: those asked for, or the worst that has a density and its partner."""
    order = rows.select(var_names)
    if var_names is not None:
        return order[:2] if len(order) > 1 else []
    sites = rows.posterior or [*rows.guides, {}][0]
    found: list[int] = []
    for row in order:
        draws = rows.draws(sites, row)
        if np.isfinite(draws).all() and not is_discrete(draws):
            found.append(row)
        if len(found) == 2:
            table = rows.reports[0].variance.iloc[found[0]] if rows.reports else {}
            partner: Any = table.get("correlated_with")
            known = isinstance(partner, str) and partner in rows.labels
            return [found[0], rows.labels.index(partner)] if known else found
    return []


def _series(rows: Rows, chosen: list[int]) -> _Series:
    looks = [POSTERIOR, *map(Look.of, range(len(rows.guides)))]
    series = {}
    for look, sites in zip(looks, [rows.posterior, *rows.guides], strict=True):
        draws = np.array([rows.draws(sites, row) for row in chosen])
        draws = draws[:, np.isfinite(draws).all(axis=0)]
        if draws.size:
            series[look] = draws
    return series


def _view(series: _Series, axis: int) -> tuple[float, float]:
    along = (draws[axis] for draws in series.values())
    ends = [(x.min(), x.max()) if is_discrete(x) else visible_range(x) for x in along]
    low, high = np.min(ends), np.max(ends)
    room = _MARGIN * ((high - low) or abs(low) or 1)
    return low - room, high + room


def draw_marginal(ax: Axes, rows: Rows, row: int) -> None:
    whole = all(np.isfinite(rows.draws(s, row)).all() for s in (rows.posterior, *rows.guides))
    caveat = "" if whole else "\n(finite draws only)"
    ax.set_xlabel(shortened(rows.labels[row]) + caveat, **VERBATIM)
    series = _series(rows, [row])
    if not series:
        say(ax, "No finite draws.")
        return
    ax.xaxis.set_major_locator(MaxNLocator(4))
    if all(map(is_discrete, series.values())):
        _shares(ax, series)
        return
    ax.set(xlim=_view(series, 0), yticks=[])
    ax.spines["left"].set_visible(False)
    peaks = []
    for look, (draws,) in series.items():
        if is_discrete(draws):
            for value in np.unique(draws):
                ax.axvline(value, lw=1.5, **look.line)
            continue
        x, density = curve(draws)
        peaks.append(density.max())
        if look is POSTERIOR:
            ax.fill_between(x, density, color=GREY, alpha=_FILL + 0.1, lw=0, gid="posterior")
        else:
            ax.plot(x, density, lw=1.5, gid="guide", **look.line)
    tallest = _TALLEST * peaks[0] if POSTERIOR in series else np.inf
    ax.set_ylim(0, 1.05 * min(max(peaks), tallest))


def _shares(ax: Axes, series: _Series) -> None:
    values = np.unique(np.hstack(list(series.values())))
    gap = np.diff(values).min() if len(values) > 1 else abs(values[0]) or 1.0
    offsets, room = slots(len(series), 0.6 * max(gap, np.ptp(values) / 40))
    for (look, (draws,)), offset in zip(series.items(), offsets, strict=True):
        own, counts = np.unique(draws, return_counts=True)
        ax.bar(own + offset, counts / len(draws), room, **look.bar)
    ax.set(ylabel="share of draws", xlim=(values[0] - gap, values[-1] + gap))
    if len(values) <= 4:
        ax.set_xticks(values)


def draw_pair(ax: Axes, rows: Rows, chosen: list[int]) -> None:
    ax.set_xlabel(shortened(rows.labels[chosen[0]]), **VERBATIM)
    ax.set_ylabel(shortened(rows.labels[chosen[1]], 22), **VERBATIM)
    series = _series(rows, chosen)
    if not series:
        say(ax, "No finite draws.")
        return
    for look, points in series.items():
        if any(map(is_discrete, points)):  # no density in the plane, so show the draws
            dots = np.unique(points[:, :: -(-points.shape[1] // _MAX_DOTS)], axis=1)
            size = 6 if is_discrete(dots) else 2
            ax.plot(*dots, look.marker, color=look.colour, ms=size, mew=0, zorder=3)
            continue
        mesh, heights, levels = surface(points, _MASSES)
        if look is POSTERIOR:
            for level in levels:
                ax.contourf(*mesh, heights, [level, np.inf], colors=GREY, alpha=_FILL)
        else:
            ax.contour(*mesh, heights, levels, colors=look.colour, linestyles=look.dash)
    ax.set(xlim=_view(series, 0), ylim=_view(series, 1))
    ax.locator_params(nbins=4)
