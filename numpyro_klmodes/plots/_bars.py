"""Bar charts of the mass in each mode and of the causes of the KL."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..arguments import check_count
from ..results.report import CAUSES, Report
from ._inputs import reference_label, reports_of
from ._style import GREY, POSTERIOR, Look, ink, label_at, legend_above, name_rows, panel, say, slots

_EMPTY_MODE = 0.005  # of the tallest bar: any lower and a bar cannot be seen
_ZERO_CAUSE = 1e-9  # nats; less is rounding


def mode_masses(
    result: Any, *, max_modes: int = 16, legend: bool = True, ax: Axes | None = None
) -> Axes:
    """Plot the posterior's mass in each mode beside the guide's, with two standard errors.

    `result` is a `Report`, a `Comparison` or a `Reference`. The `max_modes` with the most mass
    under the posterior or any guide are shown, and the rest are added up in a last group of bars.
    """
    check_count("max_modes", max_modes)
    reports = reports_of(result)
    modes = reports[0].modes if reports else result.modes
    series = [(reference_label(result), POSTERIOR, modes, "posterior_mass")]
    series += [(r.guide_name, Look.of(i), r.modes, "guide_mass") for i, r in enumerate(reports)]
    masses = np.array([table[column] for *_, table, column in series], float)
    ranked = np.argsort(-np.fmax.reduce(masses), kind="stable")
    shown, rest = np.sort(ranked[:max_modes]), ranked[max_modes:]
    labels = [*map(str, modes.index[shown]), *[f"{len(rest):,}\nmore"] * bool(len(rest))]

    ax, (offsets, room), entries = panel(ax), slots(len(series)), []
    for (name, look, table, column), mass, offset in zip(series, masses, offsets, strict=True):
        x = np.arange(len(labels)) + offset
        heights = np.append(mass[shown], mass[rest].sum())[: len(labels)]
        entries.append((name, ax.bar(x, heights, room, **look.bar)))
        reach = 2 * table[f"{column}_se"].to_numpy(float)[shown]
        ends = ((mass[shown] + sign * reach).clip(0, 1) for sign in (-1, 1))
        ax.vlines(x[: len(shown)], *ends, color=ink(), lw=1)
        # An empty mode is the main finding, so it gets a mark where its bar would be.
        empty = x[heights < _EMPTY_MODE * np.nanmax(masses, initial=0)]
        if len(empty):
            ax.plot(empty, 0 * empty, look.marker, color=look.colour, ms=3.5, clip_on=False)
    ax.set_xticks(range(len(labels)), labels)
    ax.set(xlabel="mode", ylabel="mass", ylim=(0, None), xlim=(-0.7, len(labels) - 0.3))
    if legend:
        legend_above(ax, entries)
    return ax


def kl_causes(result: Any, *, legend: bool = True, ax: Axes | None = None) -> Axes:
    """Plot KL(q‖p) and the causes that sum to it, with two standard errors.

    `result` is a `Report` or a `Comparison`. A cause that is absent or exactly zero for every guide
    is left out.
    """
    reports = reports_of(result, needs_guide=True)
    names = _terms(reports)
    ax = panel(ax, height=1.2 + causes_height(reports))
    ax.set_xlabel("KL(q‖p), nats")
    values = np.array([[getattr(r.kl, name) for name in names] for r in reports], float)
    if not np.isfinite(values).any():
        state = "Infinite" if np.isinf(values).any() else "Not available"
        why = reports[0].unavailable.get("kl") or reports[0].unavailable.get("kl.causes")
        return say(ax, textwrap.fill(f"{state}: {why}." if why else f"{state}.", 36, max_lines=6))

    (offsets, room), entries = slots(len(reports)), []
    for index, (report, own) in enumerate(zip(reports, values, strict=True)):
        errors = {"total": report.kl.total_se, **(report.kl.errors or {})}
        reach = 2 * np.array([errors.get(name) for name in names], float)
        y, known = np.arange(len(names)) + offsets[index], np.isfinite(own)
        widths, reach = np.where(known, own, 0), np.where(known & np.isfinite(reach), reach, 0)
        entries.append((report.guide_name, ax.barh(y, widths, room, **Look.of(index).bar)))
        ax.hlines(y, widths - reach, widths + reach, color=ink(), lw=1)
        for value, end, at in zip(own, (widths + reach).clip(0), y, strict=True):
            label_at(ax, end, at, _nats(value))
    name_rows(ax, names)
    ax.axhline(0.5, color=GREY, lw=0.6)
    low, high = ax.get_xlim()
    # Room for the labels, and a floor so that noise about zero does not look like a cause.
    ax.set_xlim(min(low, 0), max(1.25 * high, 0.1))
    if legend:
        legend_above(ax, entries)
    return ax


def _terms(reports: list[Report]) -> list[str]:
    """The total, and each cause that applies: `modes` is exactly 0 with one mode, for instance."""
    present = {name for r in reports for name, kl in r.kl.causes.items() if abs(kl) > _ZERO_CAUSE}
    return ["total", *(name for name in CAUSES if name in present)]


def causes_height(reports: list[Report]) -> float:
    """Inches that the bars of `kl_causes` need."""
    return len(_terms(reports)) * max(0.25, 0.17 * len(reports))


def _nats(value: float) -> str:
    return "n/a" if np.isnan(value) else "∞" if np.isinf(value) else f"{value:z,.2f}"
