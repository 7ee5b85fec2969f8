"""The guide's predictive bands over the posterior's."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ..render.text import shortened
from ..results.inputs import NewInputs
from ..results.report import Report
from ._draws import key
from ._inputs import Rows
from ._style import GREY, VERBATIM, Look, ink, legend_above, panel

_LEVELS = 0.025, 0.25, 0.5, 0.75, 0.975
_SMOOTH_FROM = 8  # distinct inputs; fewer are drawn as steps
_BEYOND: dict[str, Any] = {"facecolor": "#e69f00", "alpha": 0.1, "lw": 0}


def predictions(
    result: Any,
    var_name: str | None = None,
    *,
    x: Any = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot the median and the central 95% band of the guide's predictions and the posterior's.

    `result` is a `Report` or `Comparison`, made with `predict_args`. `var_name` is one output, by
    default the one with the worst row. `x` has one number for each of its rows. By default it is
    the input, if there is only one, and otherwise each row's rank by distance from the data.
    Inputs beyond the data are shaded, and a tick marks each row that fails.
    """
    rows = Rows(result, needs_guide=True)
    outputs = rows.reports[0]._predicted
    if not outputs:
        raise ValueError("This report has no predictions. Pass predict_args to audit or compare.")
    name = var_name or next(n for n in map(rows.site_of, rows.select()) if n in outputs)
    if name not in outputs:
        raise ValueError(f"var_name is {name!r}, but the predicted outputs are {list(outputs)}.")
    own = sorted(row for row in rows.select(name) if rows.site_of(row) == name)
    inputs = outputs[name]
    inputs = inputs if inputs and len(inputs.values) == len(own) else None
    places, label = _places(x, inputs, len(own))
    order = np.argsort(places, kind="stable")
    ax, is_ranked = panel(ax), x is None and not (inputs and inputs.values.shape[1] == 1)
    step = is_ranked or len(np.unique(places)) < _SMOOTH_FROM

    def line(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A step is one unit wide, so that a lone prediction shows too."""
        at, values = places[order], values[..., order]
        if not step:
            return at, values
        width = np.diff(np.unique(at)).min(initial=np.ptp(at) or 1)
        return (at[:, None] + [-width / 2, width / 2]).ravel(), values.repeat(2, axis=-1)

    def quantiles(sites: Any) -> tuple[np.ndarray, np.ndarray]:
        return line(np.quantile(1.0 * sites[name].reshape(-1, len(own)), _LEVELS, axis=0))

    at, (low, lower, middle, upper, high) = quantiles(rows.posterior)
    for ends in ((low, high), (lower, upper)):
        ax.fill_between(at, *ends, color=GREY, alpha=0.35, lw=0)
    ax.plot(at, middle, color=GREY, lw=1)
    along = ax.get_xaxis_transform()
    for index, (report, sites) in enumerate(zip(rows.reports, rows.guides, strict=True)):
        look, (_, bands) = Look.of(index), quantiles(sites)
        for band, width in zip(bands[::2], (1.4, 0.7, 1.4), strict=True):
            ax.plot(at, band, lw=width, **look.line)
        failed = places[_failed(report, own)]
        ax.plot(
            failed,
            np.full(len(failed), 0.02 + 0.035 * index),
            "|",
            color=look.colour,
            transform=along,
        )
    if inputs and (is_beyond := inputs.remoteness > 1).any():
        ax.fill_between(at, 0, 1, line(is_beyond)[1], transform=along, zorder=0, **_BEYOND)
    ax.set_xlabel(shortened(label, 60), **VERBATIM)
    ax.set_ylabel(shortened(name), **VERBATIM)
    ax.margins(x=0, y=0.08)
    if legend:
        legend_above(ax, [*key(rows), *marks(rows.reports[0])])
    return ax


def marks(report: Report) -> list[tuple[str, Any]]:
    """Their entries in a legend."""
    is_beyond = any(each and np.any(each.remoteness > 1) for each in report._predicted.values())
    tick = "fails", Line2D([], [], color=ink(), marker="|", ls="")
    return [tick, *[("beyond the data", Patch(**_BEYOND))] * is_beyond]


def _failed(report: Report, rows: list[int]) -> np.ndarray:
    return report.variance["verdict"].to_numpy()[rows] == "unreliable"


def _places(x: Any, inputs: NewInputs | None, count: int) -> tuple[np.ndarray, str]:
    if x is not None:
        if np.size(x) != count:
            raise ValueError(f"x has {np.size(x):,} entries, but the output has {count:,} rows.")
        return np.ravel(np.asarray(x, float)), str(getattr(x, "name", None) or "x")
    if inputs and inputs.values.shape[1] == 1:
        return inputs.values[:, 0], inputs.names[0]
    if inputs and np.isfinite(inputs.remoteness).all():
        return 1.0 * np.argsort(np.argsort(inputs.remoteness)), "rank by distance from the data"
    return np.arange(float(count)), "row"
