"""What to draw from a result: its reports, its rows and their draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..render.summary import worst_rows
from ..results.comparison import Comparison
from ..results.fit import Fit
from ..results.labels import Labels
from ..results.reference import Reference
from ..results.report import Report
from ..results.verdicts import Verdict

Sites = Mapping[str, np.ndarray]  # as (chain, draw, ...)


def reports_of(result: Any, *, needs_guide: bool = False) -> list[Report]:
    if isinstance(result, Reference):
        if needs_guide:
            raise TypeError("This plot takes a Report or a Comparison: a Reference has no guide.")
        return []
    if isinstance(result, Comparison):
        return list(result.values())
    report = result.report if isinstance(result, Fit) else result
    if not isinstance(report, Report):
        raise TypeError(
            f"This plot takes a Report or a Comparison, not a {type(result).__name__}. "
            "klm.audit and klm.compare make them."
        )
    return [report]


def reference_label(result: Any) -> str:
    """Unconfirmed estimates are never called the posterior."""
    reports = reports_of(result)
    reference = reports[0].reference if reports else result
    return "local estimate" if reference._posterior.is_unconfirmed else "posterior"


class Rows:
    """The scalars of a result. They go by position, because the user's coords may repeat."""

    def __init__(self, result: Any, *, needs_guide: bool = False) -> None:
        self.reports = reports_of(result, needs_guide=needs_guide)
        self.reference_label = reference_label(result)
        self.guides: list[Sites] = [report._samples["guide"] for report in self.reports]
        self.posterior: Sites = (
            self.reports[0]._samples["reference"] if self.reports else result.samples
        )
        shapes = {n: v.shape[2:] for n, v in [*self.guides, self.posterior][0].items()}
        self._entries = [(n, i) for n, shape in shapes.items() for i in range(math.prod(shape))]
        self.labels = (
            list(self.reports[0].variance.index) if self.reports else _labels(result, shapes)
        )

    def select(self, var_names: str | Sequence[str] | None = None) -> list[int]:
        """The rows of some sites or labels, in the order asked for and otherwise worst first."""
        order = self._worst_first()
        if var_names is None:
            return order
        chosen = []
        for name in [var_names] if isinstance(var_names, str) else var_names:
            found = [row for row in order if name in (self.labels[row], self._entries[row][0])]
            if not found:
                raise ValueError(
                    f"var_names holds {name!r}, which is no site or row. The rows start with "
                    f"{self.labels[:10]}."
                )
            chosen += found
        if not chosen:
            raise ValueError("var_names is empty; leave it out to draw the worst rows.")
        return list(dict.fromkeys(chosen))

    def site_of(self, row: int) -> str:
        return self._entries[row][0]

    def _worst_first(self) -> list[int]:
        if not self.reports:
            return list(range(len(self.labels)))
        # Guides at fault take turns, so that one very bad guide does not choose every row.
        faulty = [r for r in self.reports if r.verdict is not Verdict.TRUSTWORTHY] or self.reports
        by_position = (replace(r, variance=r.variance.reset_index(drop=True)) for r in faulty)
        ranks = np.argsort([worst_rows(report).index for report in by_position], axis=1)
        return np.lexsort([ranks.sum(axis=0), ranks.min(axis=0)]).tolist()

    def draws(self, sites: Sites, row: int) -> np.ndarray:
        """All of a row's draws in `sites`: none, if the site is not there."""
        name, index = self._entries[row]
        if name not in sites:
            return np.empty(0)
        entry: Any = (..., *np.unravel_index(index, sites[name].shape[2:]))
        return sites[name][entry].astype(float).ravel()


def _labels(reference: Reference, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    labels = Labels(reference.coords, reference.dims)
    for name, shape in shapes.items():
        labels.add(name, shape)
    return [label for name, shape in shapes.items() for label in labels.of(name, shape)]
