"""The masses of the modes, with their errors."""

from dataclasses import dataclass

import numpy as np
from scipy import special

NOTABLE_SHARE = 0.01  # of a mode whose problems are the reference's
NEGLIGIBLE_SHARE = 1e-4  # of one that may be left out
_MAX_USEFUL_ERROR = 0.5


@dataclass(frozen=True)
class Masses:
    log_z: np.ndarray  # of one labelling of each mode
    log_z_se: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        return special.softmax(self.log_z)

    @property
    def share_se(self) -> np.ndarray:
        shares = self.shares
        jacobian = np.diag(shares) - np.outer(shares, shares)
        return np.linalg.norm(jacobian * np.minimum(self.log_z_se, 10), axis=1)

    def total(self) -> tuple[float, float]:
        """Log of the summed mass and its error; NaN if that error is too large to trust."""
        error = float(np.linalg.norm(self.shares * np.minimum(self.log_z_se, 1e3)))
        if not error < _MAX_USEFUL_ERROR:
            return np.nan, np.nan
        return float(special.logsumexp(self.log_z)), error
