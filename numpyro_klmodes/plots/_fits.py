"""Where SVI ended from its many starts, and how it got there."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..arguments import check_count
from ..render.text import number, shortened
from ..results.fit import Fit
from ._style import GREY, Look, label_at, name_rows, panel, say

_SUMMARY_COLUMNS = 4  # of `Fit.optima`; taken by position, as a site may be named "starts"
_MAX_POINTS = 1000  # more than a panel has pixels across


def optima(fit: Fit, *, max_optima: int = 12, ax: Axes | None = None) -> Axes:
    """Plot how many starts reached each optimum, best ELBO first.

    Each is named by the mean of the scalar that differs most between them. One that did not
    converge is hatched. The starts of those beyond `max_optima` are added up in a last bar.
    """
    check_count("max_optima", max_optima)
    table = _checked(fit).optima
    summary, means = table.iloc[:, :_SUMMARY_COLUMNS], table.iloc[:max_optima, _SUMMARY_COLUMNS:]
    shown, rest = summary.iloc[:max_optima], summary.iloc[max_optima:]
    ax = panel(ax, height=1.0 + 0.3 * (len(shown) + 1))
    labels = [str(index) for index in shown.index]
    if means.shape[1]:
        telling = means.iloc[:, (means.max() - means.min()).fillna(0).argmax()]
        name = shortened(telling.name, 20)
        labels = [f"{index}: {name} = {number(mean)}" for index, mean in telling.items()]
    for y, row in enumerate(shown.itertuples()):
        ax.barh(y, row.starts, 0.7, **Look.of(0 if row.converged else 1).bar)
        elbo = f"ELBO {row.elbo:z,.2f} ± {row.elbo_se:.2f}" if np.isfinite(row.elbo) else "no ELBO"
        label_at(ax, row.starts, y, elbo if row.converged else f"{elbo}\nnot converged")
    if len(rest):
        ax.barh(len(shown), rest["starts"].sum(), 0.7, color=GREY)
        labels.append(f"{len(rest):,} more")
    name_rows(ax, labels)
    ax.set_ylim(max(len(labels), 3) - 0.5, -0.5)  # or a lone bar fills the panel
    ax.set(xlim=(0, 1.6 * ax.get_xlim()[1]), xlabel="starts that reached the optimum")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return ax


def losses(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot the SVI loss of the start that led to a fit, scaled to show how it ends."""
    values, ax = np.asarray(_checked(fit).losses, float), panel(ax)
    ax.set(xlabel="SVI step", ylabel="loss")
    steps = np.flatnonzero(np.isfinite(values))
    if not len(steps):
        return say(ax, "No SVI losses were recorded.")
    steps = steps[:: -(-len(steps) // _MAX_POINTS)]
    ax.plot(steps, values[steps], lw=0.8, **Look.of(0).line)
    # The first steps can be orders of magnitude higher, and would flatten the rest.
    low, high = np.quantile(values[steps], [0, 0.9])
    if high > low:
        ax.set_ylim(low - 0.1 * (high - low), min(high + 3 * (high - low), ax.get_ylim()[1]))
    return ax


def _checked(fit: Any) -> Fit:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"This plot takes a Fit, from klm.fit or comparison.fits, not a {type(fit).__name__}."
        )
    return fit
