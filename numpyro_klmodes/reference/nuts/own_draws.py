"""The user's own MCMC draws: used where they check out, and otherwise only as hints."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...effort import NUM_CHAINS, RELIABLE_ESS
from ...model.density import Density
from ...model.draws import read_draws
from ...model.job import Job
from ...montecarlo import effective_size, spread_effective_size
from ..posterior import Posterior, Request
from ..problems import Problem
from . import Nuts, sample, start, tune_and_sample
from .chains import Chains
from .tuning import probe, unvisited

DIVERGED = Problem("divergences", "it has divergent transitions")
OUTSIDE_SUPPORT = Problem("outside_support", "some of its draws lie outside the model's support")
SEVERAL_MODES = Problem(
    "several_modes",
    "it visits {visited} of {count} modes, and chains weight modes by where they start, "
    "not by mass",
)
POOR_MIXING = Problem("low_ess", "it is too short, or its chains disagree or mix poorly")
UNVISITED = Problem(
    "unvisited_tail", "it seldom reached a tail of {site} that holds {share:.1%} of the mass"
)
OTHER_DENSITY = Problem(
    "other_density", "its draws do not follow this model's density with this data"
)

_MIN_ESS = 200  # for the test below to have any power
_MAX_SCORE_Z = 5.0  # standard errors, as there are two tests for each coordinate
_HARMLESS_SHIFT = 0.2  # sds, in the worst direction


class OwnDraws(Nuts):
    def __init__(self, given: Any, density: Density) -> None:
        draws = read_draws(given, "reference")
        self._values = draws.matching(density.model.shapes, "reference")
        self._diverged, self.coords, self.dims = draws.diverged, draws.coords, draws.dims

    def estimate(self, job: Job, request: Request) -> Posterior:
        z = job.density.unconstrain(self._values)
        chains, budget = start(job, request.with_hints(z, 16))
        if chains.found.is_improper:
            return tune_and_sample(chains, budget)
        if refusal := DIVERGED if self._diverged else _adopt(chains, z):
            return replace(tune_and_sample(chains, budget), replaced=refusal)
        return sample(chains, replace(budget, ess=min(budget.ess, RELIABLE_ESS)), 0)


def _adopt(chains: Chains, z: np.ndarray) -> Problem | None:
    """Record the draws as the chains' own, or return why not."""
    if not np.isfinite(z).all():
        return OUTSIDE_SUPPORT
    labels, z, _ = chains.partition.assign(z)
    if len(chains.tunings) > 1:
        return SEVERAL_MODES(visited=len(np.unique(labels)), count=len(chains.tunings))
    z, frame = z[: len(z) // NUM_CHAINS * NUM_CHAINS], chains.tunings[0].frame
    white = frame.whiten(z)
    if len(z) < _MIN_ESS or spread_effective_size(white.T).min() < max(_MIN_ESS, len(z) / 50):
        return POOR_MIXING
    log_p, gradients = chains.job.density.with_gradients(z)
    if not _scores_vanish(white, frame.pull(gradients)):
        return OTHER_DENSITY
    for chain, rows in enumerate(np.split(np.arange(len(z)), NUM_CHAINS)):
        chains.record(0, chain, z[rows], log_p[rows], 0, 0)
    probe(chains, 0, chains.tunings[0].transport.outer)
    if (tail := unvisited(chains, 0))[0]:
        chains.restart(0)
        return UNVISITED(share=tail[0], site=chains.job.density.model.site_at(tail[1]))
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
