"""The posterior that guides are held against."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .display import Displayed
from .labels import to_datatree


@dataclass(frozen=True)
class Searched:
    """What the search for modes covered. What it did not do or measure is 0 or NaN.

    Attributes
    ----------
    starts, unseen_share
        Blind starts that were followed to their end, and the estimated share of further ones
        that would end in a basin not yet seen, however poor.
    units
        Blocks of coordinates, such as the entries of a plate, that were each redrawn.
    coordinates, points
        Those that were scanned across their priors, and the points that took.
    log_evidence, log_evidence_se
        By tempering from the prior, which knows nothing of the modes.
    """

    starts: int = 0
    unseen_share: float = np.nan
    units: int = 0
    coordinates: int = 0
    points: int = 0
    log_evidence: float = np.nan
    log_evidence_se: float = np.nan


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
    units
        One row for each mode of each unit that is ambiguous on its own, with its mass.
    searched
        What the search for modes covered.
    method
        "nuts", "hmc" or "local".
    """

    samples: dict[str, np.ndarray]
    modes: pd.DataFrame
    mode_means: dict[str, np.ndarray]
    log_evidence: float
    log_evidence_se: float
    problems: tuple[str, ...]
    ess: float
    units: pd.DataFrame
    searched: Searched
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
    def num_starts(self) -> int:
        return self.searched.starts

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
