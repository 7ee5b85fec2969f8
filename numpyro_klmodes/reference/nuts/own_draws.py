"""The user's own MCMC draws: used where they check out, and otherwise only as hints."""

from dataclasses import replace
from typing import Any

import numpy as np
from arviz_stats.base import array_stats

from ...effort import NUM_CHAINS, OWN_RUN_ESS
from ...gaussian import Gaussian
from ...model.density import Density
from ...model.draws import read_draws
from ...model.job import Job
from ...montecarlo import effective_size, spread_effective_size
from ...transport.choose import blank_transport
from ..posterior import Posterior, Request
from ..problems import MAX_DIVERGENCE_RATE, Problem
from . import Nuts, from_scratch, sample, searched
from .basins import Basins
from .chains import Chains
from .probes import objection_to
from .tuning import probe, unvisited
from .walks import Walk

DIVERGED = Problem("divergences", "1 in {period:,.0f} of its transitions diverged")
OUTSIDE_SUPPORT = Problem("outside_support", "some of its draws lie outside the model's support")
SEVERAL_MODES = Problem(
    "several_modes",
    "it visits {visited} of {count} modes, and chains weight modes by where they start, "
    "not by mass",
)
AMBIGUOUS_UNITS = Problem(
    SEVERAL_MODES.code, "{count} units have several modes each, between which chains do not move"
)
POOR_MIXING = Problem(
    "low_ess",
    "it is too short, or its chains disagree or mix poorly (ESS {ess:,.0f} and r̂ {rhat:.2f} on "
    "{row})",
)
UNVISITED = Problem(
    "unvisited_tail", "it seldom reached a tail of {site} that holds {share:.1%} of the mass"
)
OTHER_DENSITY = Problem(
    "other_density", "its draws do not follow this model's density with this data"
)

_MIN_ESS = 200  # for the test below to have any power
_MAX_SCORE_Z = 5.0  # standard errors, as there are two tests for each coordinate
_HARMLESS_SHIFT, _HARMLESS_STRETCH = 0.2, 0.05  # sds, in the worst direction; of all variances


class OwnDraws(Nuts):
    def __init__(self, given: Any, density: Density) -> None:
        draws = read_draws(given, "reference")
        self._values = draws.matching(density.model.shapes, "reference")
        self._divergence_rate, self.coords, self.dims = (
            draws.divergence_rate,
            draws.coords,
            draws.dims,
        )

    def estimate(self, job: Job, request: Request) -> Posterior:
        z = job.density.unconstrain(self._values)
        found, budget = searched(job, request.with_hints(z, 16))
        if found.is_improper:
            return from_scratch(job, found, budget)
        own = replace(budget, ess=min(budget.ess, OWN_RUN_ESS))
        z, modes = z[: len(z) // NUM_CHAINS * NUM_CHAINS], len(found.partition.shapes)
        if self._divergence_rate > MAX_DIVERGENCE_RATE:
            refusal: Problem | None = DIVERGED(period=1 / self._divergence_rate)
        elif not np.isfinite(z).all():
            refusal = OUTSIDE_SUPPORT
        elif found.unlisted is not None and found.ambiguous.units:
            refusal = AMBIGUOUS_UNITS(count=len(found.ambiguous.units))
        elif found.unlisted is not None or (modes > 1 and job.asked.restricted):
            basins = Basins.start(job, Nuts(), found)
            if not (refusal := _adopt_unlisted(basins, z)):
                return basins.sample(own, 0)
        elif modes > 1:
            visited = len(np.unique(found.partition.assign(z).labels))
            refusal = SEVERAL_MODES(visited=visited, count=modes)
        elif not (refusal := _adopt(chains := Chains.start(job, found), z)):
            return sample(chains, own, 0)
        return replace(from_scratch(job, found, budget), replaced=refusal)


def _adopt(chains: Chains, z: np.ndarray) -> Problem | None:
    """Record the draws of one mode as the chains' own, or return why not."""
    job, z, frame = chains.job, chains.partition.assign(z).z, chains.tunings[0].frame
    asked = job.asked
    rows = asked.at(z, job.rng) if asked.restricted else frame.whiten(z)
    names = asked.row_names() if asked.restricted else asked.coordinate_labels()
    log_p, gradients = job.density.with_gradients(z)
    if refusal := _poor_mixing(rows, names) or _other_density(frame, z, gradients):
        return refusal
    for chain, own in enumerate(np.split(np.arange(len(z)), NUM_CHAINS)):
        chains.record(0, chain, z[own], log_p[own], 0, 0)
    probe(chains, 0, chains.tunings[0].transport.outer)
    share, coordinate = unvisited(chains, 0)
    return UNVISITED(share=share, site=job.density.model.site_at(coordinate)) if share else None


def _adopt_unlisted(basins: Basins, z: np.ndarray) -> Problem | None:
    """Likewise, if short chains from other basins agree with them on the asked rows."""
    job, rows = basins.job, basins.rows(z)
    log_p, gradients = job.density.with_gradients(z)
    frame = basins.state.frame.mean_field()
    if refusal := _poor_mixing(rows, basins.row_names) or _other_density(frame, z, gradients):
        return refusal
    if refusal := objection_to(z, basins):
        return refusal
    for own in np.split(np.arange(len(z)), NUM_CHAINS):
        walk = Walk(blank_transport(job.density), z[own[-1]], z[own], log_p[own])
        basins.walks.append(walk.rescaled(job, walk.z[-200:], basins.state.symmetry))
    return None


def _poor_mixing(rows: np.ndarray, names: Any) -> Problem | None:
    sizes = spread_effective_size(rows.T)
    if sizes.min() >= max(_MIN_ESS, min(len(rows) / 50, OWN_RUN_ESS)):
        return None
    chains = rows[:, sizes.argmin()].reshape(NUM_CHAINS, -1)
    with np.errstate(all="ignore"):
        rhat = array_stats.rhat(chains, chain_axis=0, draw_axis=1)
    return POOR_MIXING(ess=sizes.min(), rhat=float(rhat), row=names[sizes.argmin()])


def _other_density(frame: Gaussian, z: np.ndarray, gradients: np.ndarray) -> Problem | None:
    """Stein's identities: under the posterior, E[score] = 0 and E[x · score] = −1."""
    white, score = frame.whiten(z), frame.pull(gradients)
    stretches = 1 + (white - white.mean(axis=0)) * score
    terms = np.column_stack([score, stretches, stretches.mean(axis=1)]).T
    error = terms.std(axis=1) / np.sqrt(effective_size(terms))
    limits = _MAX_SCORE_Z * error
    limits[-1] += _HARMLESS_STRETCH
    # A shift spread over many coordinates shows in none. Its square is that of the mean score.
    first, second = (half.mean(axis=0) for half in np.array_split(score, 2))
    noise = 2 * np.linalg.norm(error[: score.shape[1]] ** 2)
    is_shifted = first @ second > max(_MAX_SCORE_Z * noise, _HARMLESS_SHIFT**2)
    return OTHER_DENSITY if is_shifted or np.any(np.abs(terms.mean(axis=1)) > limits) else None
