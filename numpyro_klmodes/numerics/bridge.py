"""Bridge sampling (Meng and Wong, 1996), with the error of Frühwirth-Schnatter (2004)."""

import numpy as np
from scipy import optimize, special

from .chains import effective_size

_MIN_OVERLAP = 5.0  # draws in common, below which the error formula means nothing


def bridge(target_log_ratios: np.ndarray, proposal_log_ratios: np.ndarray) -> tuple[float, float]:
    """Log normalising constant of a target, with its standard error.

    Both arguments hold log target − log proposal: at a chain of draws from the target, and at
    independent draws from the proposal.
    """
    proposal_log_ratios = np.nan_to_num(proposal_log_ratios, nan=-np.inf, neginf=-np.inf)
    target_size = float(effective_size(target_log_ratios[None])[0])
    odds = np.log(target_size / proposal_log_ratios.size)

    def shares(log_z: float) -> tuple[np.ndarray, np.ndarray]:
        return (
            special.expit(log_z - odds - target_log_ratios),
            special.expit(proposal_log_ratios + odds - log_z),
        )

    def imbalance(log_z: float) -> float:
        of_target, of_proposal = shares(log_z)
        return target_size * of_target.mean() - of_proposal.sum()

    both = np.concatenate([target_log_ratios, proposal_log_ratios])
    both = both[np.isfinite(both)]
    log_z = optimize.brentq(imbalance, both.min() - 800, both.max() + 800, maxiter=2000)
    of_target, of_proposal = shares(log_z)
    if of_proposal.sum() < _MIN_OVERLAP:
        return log_z, np.inf
    relative_variance = of_proposal.var() / of_proposal.mean() ** 2 / of_proposal.size
    relative_variance += (
        of_target.var() / of_target.mean() ** 2 / effective_size(of_target[None])[0]
    )
    return log_z, float(np.sqrt(relative_variance))
