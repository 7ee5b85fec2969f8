"""Several guides held against one reference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .display import Displayed
from .fit import Fit
from .report import Report


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Displayed, Mapping[str, Report]):
    """A mapping from each guide's name to its `Report`; `fits` has the `Fit` of each."""

    _reports: dict[str, Report]
    fits: dict[str, Fit]

    def __getitem__(self, name: str) -> Report:
        return self._reports[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    @property
    def table(self) -> pd.DataFrame:
        """One row per guide."""
        rows = {
            name: {
                "verdict": str(report.verdict),
                "divergence": self.fits[name].divergence,
                "min_sd_ratio": report.judged["sd_ratio"].min(),
                "max_sd_ratio": report.judged["sd_ratio"].max(),
                "max_mean_shift": report.judged["mean_shift"].abs().max(),
                "missed_mass": report.missed_mass,
                "captured_mode": report.captured_mode,
                "elbo": report.elbo,
                "kl": np.nan if report.kl.total is None else report.kl.total,
                "khat": report.khat,
            }
            for name, report in self.items()
        }
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("guide")
        return table.astype({"captured_mode": "Int64"})
