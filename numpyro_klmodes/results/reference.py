"""The posterior that guides are held against."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .display import Displayed
from .labels import to_datatree


@dataclass(frozen=True, eq=False, repr=False)
class Reference(Displayed):
    """Draws from the posterior, with its modes in their true proportions.

    Attributes
    ----------
    samples
        Equally weighted draws by site, as (chain, draw, ...).
    modes
        One row per mode, heaviest first: `posterior_mass`, `posterior_mass_se` and `copies`, the
        number of relabellings folded into the row.
    mode_means
        Each mode's mean by site, as (mode, ...).
    log_evidence, log_evidence_se
        NaN where they are out of reach.
    problems
        Every reason not to rely on the draws; `reliable` says that there is none.
    ess
        The least effective sample size of any latent scalar or its squared deviations.
    sound_for
        If not None, `ess` and `problems` are about these quantities alone.
    num_starts
        Blind starts that the mode search followed.
    method
        "nuts" or "local".
    """

    samples: dict[str, np.ndarray]
    modes: pd.DataFrame
    mode_means: dict[str, np.ndarray]
    log_evidence: float
    log_evidence_se: float
    problems: tuple[str, ...]
    ess: float
    num_starts: int
    method: str
    sound_for: tuple[str, ...] | None
    coords: dict[str, Any]
    dims: dict[str, list[str]]
    _method_title: str
    _chains: int  # from different basins, if the modes are not listed
    _posterior: Any

    @property
    def reliable(self) -> bool:
        return not self.problems

    @property
    def smallest_basin(self) -> float:
        """A mode that attracts this share of the starts is found 19 times in 20."""
        return 1 - 0.05 ** (1 / self.num_starts) if self.num_starts else 1.0

    def assign(self, draws: Any) -> np.ndarray:
        """The mode of each draw, chain after chain, or −1 for a draw outside the support."""
        return self._posterior.aligned_draws(draws, "draws")[0]

    def to_datatree(self) -> Any:
        """The draws as an `xarray.DataTree` with a `posterior` group, for ArviZ or netCDF."""
        return to_datatree(self.samples, self.coords, self.dims)
