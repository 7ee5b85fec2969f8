"""The mass of each mode, by bridge sampling on its own part of the space."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from ..numerics.bridge import bridge
from ..numerics.chains import effective_size
from ..numerics.gaussian import refit
from .sampler import Sampler

_MIN_DRAWS = 16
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
        """Log of the summed mass and its error; NaN if the bridge had too little to stand on."""
        error = float(np.linalg.norm(self.shares * np.minimum(self.log_z_se, 1e3)))
        if not error < _MAX_USEFUL_ERROR:
            return np.nan, np.nan
        return float(special.logsumexp(self.log_z)), error


def weigh(sampler: Sampler) -> Masses:
    estimates = [_log_mass(sampler, mode) for mode in range(len(sampler.tunings))]
    return Masses(*np.array(estimates).T)


def _log_mass(sampler: Sampler, mode: int) -> tuple[float, float]:
    target = sampler.target
    z, log_p = sampler.draws_in(mode)
    if len(z) < _MIN_DRAWS:
        return sampler.partition.shapes[mode].log_mass, np.inf
    # A proposal fitted to the draws that it is judged on would bias the estimate.
    half, frame = len(z) // 2, sampler.tunings[mode].frame
    ess = float(np.median(effective_size(frame.whiten(z[:half]).T[:32] ** 2)))
    proposal = refit(frame, z[:half], ess)
    most = min(max(2 * len(z), 1000), 2**23 // target.dim)
    proposed = proposal.sample(sampler.rng, target.affordable(1e9, min(half, 4000, most), most))
    assignment = sampler.partition.assign(proposed)
    inside = (assignment.labels == mode) & ~assignment.relabelled
    proposed_log_p = np.where(inside, target.log_density(proposed), -np.inf)
    return bridge(
        log_p[half:] - proposal.log_density(z[half:]),
        proposed_log_p - proposal.log_density(proposed),
    )
