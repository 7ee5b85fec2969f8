"""A fitted guide."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .display import Displayed
from .report import Report


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Displayed):
    """A guide with its best params, and the other optima that SVI reached.

    Attributes
    ----------
    guide, params
        For `Predictive`, `audit` or `svi.run(..., init_params=params)`.
    elbo, elbo_se
        NaN if the guide has no density and was not fitted on the ELBO.
    losses
        The SVI loss at each step of the start that led here; empty for a fit made without SVI.
    optima
        One row per distinct optimum, best first: `elbo`, `elbo_se`, `starts`, `converged`, and
        the guide's mean of each scalar.
    divergence
        "reverse", "forward", "ep" or the name of the loss.
    report
        The audit of the guide, on the result of `repair`.
    """

    guide: Any
    params: dict[str, Any]
    elbo: float
    elbo_se: float
    losses: np.ndarray
    converged: bool
    optima: pd.DataFrame
    divergence: str = "reverse"
    report: Report | None = None
    _solutions: tuple[Fit, ...] = ()

    @property
    def solutions(self) -> tuple[Fit, ...]:
        """A `Fit` for each row of `optima`."""
        return self._solutions or (self,)
