"""The look that all figures share. It is set on each artist, so rcParams are never touched."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from ..render.text import shortened

GREY = "#8c8c8c"  # the posterior; it shows on light and dark backgrounds
SMALL, MEDIUM = 8, 9.5
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}  # for any name a user chose

# Okabe and Ito's palette. Marker, dash and hatch repeat what the colour says.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vPX"
_DASHES = ("solid", "dashed", "dashdot", "dotted")
_HATCHES = ("", "////", "....", "\\\\\\\\", "xxxx")


class Look(NamedTuple):
    colour: str
    marker: str
    dash: str
    hatch: str

    @classmethod
    def of(cls, index: int) -> Look:
        """The look of a guide, by its place in a comparison."""
        cycles = (_COLOURS, _MARKERS, _DASHES, _HATCHES)
        return cls(*(cycle[index % len(cycle)] for cycle in cycles))

    @property
    def bar(self) -> dict[str, Any]:
        return {"facecolor": self.colour, "hatch": self.hatch, "edgecolor": "white", "lw": 0}

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.dash}


POSTERIOR = Look(GREY, "o", "solid", "")


def ink() -> Any:
    return plt.rcParams["text.color"]


def panel(ax: Axes | None, width: float = 6.0, height: float = 3.2) -> Axes:
    """`ax`, or the axes of a new figure, in the shared style."""
    if ax is None:
        ax = plt.figure(figsize=(width, height), layout="constrained").add_subplot()
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}.")
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=SMALL)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(MEDIUM)
        axis.get_offset_text().set_fontsize(SMALL)
    return ax


def name_rows(ax: Axes, labels: Sequence[str]) -> None:
    """Label y = 0, 1, … from the top down."""
    ax.set_yticks(range(len(labels)), labels, **VERBATIM)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def slots(count: int, width: float = 0.8) -> tuple[np.ndarray, float]:
    """The offsets of `count` marks that share one tick, and the room for each."""
    return (np.arange(count) - (count - 1) / 2) * width / count, width / count


def label_at(ax: Axes, x: float, y: float, text: str, *, leftwards: bool = False) -> None:
    ax.annotate(
        text,
        (x, y),
        xytext=(-6 if leftwards else 6, 0),
        textcoords="offset points",
        ha="right" if leftwards else "left",
        va="center",
        fontsize=SMALL,
        **VERBATIM,
    )


def say(ax: Axes, message: str) -> Axes:
    """Stand in for a panel that has nothing to draw."""
    where = {"ha": "center", "va": "center", "transform": ax.transAxes}
    ax.text(0.5, 0.5, message, fontsize=MEDIUM, **where, **VERBATIM)  # type: ignore[arg-type]
    ax.set(xticks=[], yticks=[])
    return ax


def add_legend(owner: Any, entries: Sequence[tuple[str, Any]], **options: Any) -> None:
    """A legend of (name, handle) pairs, on axes or a figure."""
    handles = [handle for _, handle in entries]
    # Names go in afterwards, as matplotlib drops those that start with an underscore.
    options = {"frameon": False, "fontsize": SMALL, **options}
    legend = owner.legend(handles, ["-"] * len(handles), **options)
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=shortened(name, 44), **VERBATIM)


def legend_above(ax: Axes, entries: Sequence[tuple[str, Any]]) -> None:
    """Where it can hide nothing."""
    columns = 3 if max(len(name) for name, _ in entries) < 20 else 2
    add_legend(ax, entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderpad=0)
