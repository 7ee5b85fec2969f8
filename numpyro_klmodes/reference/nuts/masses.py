"""The mass of each mode, by bridge sampling on its own part of the space."""

import numpy as np

from ... import effort
from ...gaussian.moments import refit
from ...montecarlo import bridge, effective_size
from ..partition import Masses
from .chains import Chains

_MIN_DRAWS = 16  # with fewer, the ELBO stands in and the error is unknown


def unweighed(chains: Chains) -> Masses:
    """All in the first mode."""
    first = np.arange(len(chains.tunings)) == 0
    return Masses(np.where(first, 0, -np.inf), np.zeros(len(first)))


def weigh(chains: Chains) -> Masses:
    return Masses(*np.array([log_mass(chains, mode) for mode in range(len(chains.tunings))]).T)


def log_mass(chains: Chains, mode: int) -> tuple[float, float]:
    density, (z, log_p) = chains.job.density, chains.draws_in(mode)
    if len(z) < _MIN_DRAWS:
        return chains.partition.shapes[mode].log_mass, np.inf
    # A proposal fitted to the draws that it is judged on would bias the estimate.
    half, transport = len(z) // 2, chains.tunings[mode].transport
    if transport.margins is None:
        frame, inside = transport.frame, transport.outer.whiten(z[:half])
        ess = float(np.median(effective_size(frame.whiten(inside).T[:32] ** 2)))
        transport = transport._replace(frame=refit(frame, inside, ess))
    count = min(effort.BRIDGE_DRAWS(density), max(2 * len(z), 1000))
    proposed, log_q = transport.sample(chains.job.rng, count)
    belongs = chains.partition.assign(proposed).is_in(mode)
    proposed_log_p = np.where(belongs, density.log_density(proposed), -np.inf)
    return bridge(log_p[half:] - transport.log_density(z[half:]), proposed_log_p - log_q)
