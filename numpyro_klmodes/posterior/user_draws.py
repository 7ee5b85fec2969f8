"""The user's own MCMC draws: used where they check out, and otherwise only as hints."""

import numpy as np

from ..numerics.chains import NUM_CHAINS, effective_size, spread_effective_size
from .sampler import Sampler

_MIN_ESS = 200
_MAX_SCORE_Z = 5.0
_HARMLESS_SHIFT = 0.2  # sds, in the worst direction


def adopt(sampler: Sampler, z: np.ndarray) -> str | None:
    """Record the draws as the sampler's own, or return why not."""
    if not np.isfinite(z).all():
        return "some of its draws lie outside the model's support"
    assignment = sampler.partition.assign(z)
    if len(sampler.tunings) > 1:
        visited = len(np.unique(assignment.labels))
        return (
            f"it visits {visited} of {len(sampler.tunings)} modes, and chains weight modes by "
            "where they start, not by mass"
        )
    z = assignment.z[: len(z) // NUM_CHAINS * NUM_CHAINS]
    white = sampler.tunings[0].frame.whiten(z)
    if len(z) < _MIN_ESS or spread_effective_size(white.T).min() < max(_MIN_ESS, len(z) / 50):
        return "it is too short, or its chains disagree or mix poorly"
    log_p, gradients = sampler.target.with_gradients(z)
    if not _scores_vanish(white, sampler.tunings[0].frame.pull(gradients)):
        return "its draws do not follow this model's density with this data"
    for chain, rows in enumerate(np.split(np.arange(len(z)), NUM_CHAINS)):
        sampler.record(0, chain, z[rows], log_p[rows], 0)
    return None


def _scores_vanish(white: np.ndarray, score: np.ndarray) -> bool:
    """Stein's identities: under the posterior, E[score] = 0 and E[x · score] = −1."""
    terms = np.concatenate([score, 1 + (white - white.mean(axis=0)) * score], axis=1).T
    error = terms.std(axis=1) / np.sqrt(effective_size(terms))
    if np.any(np.abs(terms.mean(axis=1)) > _MAX_SCORE_Z * error):
        return False
    # A shift spread over many coordinates shows in none. Its square is that of the mean score.
    first, second = (half.mean(axis=0) for half in np.array_split(score, 2))
    noise = 2 * np.linalg.norm(error[: score.shape[1]] ** 2)
    return bool(first @ second <= max(_MAX_SCORE_Z * noise, _HARMLESS_SHIFT**2))
