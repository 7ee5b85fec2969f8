"""The NUTS reference: sample each mode in proportion to its mass, to a stated precision."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from ...effort import (
    DRAWS_PER_ESS,
    NUM_CHAINS,
    RELIABLE_ESS,
    Budget,
)
from ...model.density import Density
from ...model.job import Job
from ...model.quantities import Quantities
from ...transport.choose import blank_transport
from ..kernel import kernel_for
from ..partition import NEGLIGIBLE_SHARE, NOTABLE_SHARE, Masses
from ..posterior import Posterior, ReferenceMethod, Request, pool
from ..problems import DIVERGENCES, LOW_ESS, MAX_DIVERGENCE_RATE, Problem
from ..search import Modes, find_modes
from .basins import Basins, BasinState
from .chains import Chains, ChainState
from .masses import unweighed, weigh
from .probes import objection_to
from .tuning import improve, pace, tune, unvisited

UNVISITED = Problem(
    "unvisited_tail", "NUTS seldom reached a tail of {site} that holds {share:.1%} of the mass"
)
UNCERTAIN_MASSES = Problem("uncertain_masses", "mode masses are uncertain by {error:.2f}")
MISSING_MASS = Problem(
    "missing_mass",
    "by the evidence from tempering, about {share:.0%} of the mass lies outside the modes found",
)

_HARMLESS_GAP = 0.03  # nats of evidence
_TARGET_MASS_SE, _RELIABLE_MASS_SE = 0.003, 0.02  # next to a limit of 0.05 on missed mass
_GROWTH = 3  # of the sample, at most, between two looks at it
_NO_ROOM = 1.02  # the budget over what is spent, at which another round would add nothing


class Nuts(ReferenceMethod):
    name, title = "nuts", "NUTS"

    def doubt(self, posterior: Posterior) -> str:
        advice = (
            "Ask about fewer rows, or give the model priors that tell its basins apart"
            if posterior.unlisted and posterior.problems[0].code != DIVERGENCES.code
            else "Give nuts_reference a larger budget, or reparameterise the model"
        )
        return f"{super().doubt(posterior)} {advice}."

    def prepare(self, density: Density) -> None:
        # In the order of use, with NUTS early because it takes longest.
        density.start_compiling("gradient")
        kernel_for(density, blank_transport(density).stages)
        density.start_compiling("prior", "density", "constrain")

    def estimate(self, job: Job, request: Request) -> Posterior:
        return from_scratch(job, *searched(job, request))

    def sample_on(self, job: Job, posterior: Posterior) -> Posterior | None:
        if posterior.state.is_spent:
            return None
        budget = replace(posterior.budget, ess=_GROWTH * posterior.ess)
        finer = _resumed(job, posterior.state, budget, _GROWTH * len(posterior.z))
        return replace(finer, budget=posterior.budget, replaced=posterior.replaced)

    def redraw(self, job: Job, posterior: Posterior) -> Posterior:
        budget = replace(posterior.budget, ess=max(posterior.budget.ess, RELIABLE_ESS))
        return _resumed(job, posterior.state.without_draws, budget, DRAWS_PER_ESS * budget.ess)

    def for_question(self, job: Job, posterior: Posterior) -> Posterior | None:
        is_whole = posterior.sound_for is None and not (posterior.problems and job.asked.restricted)
        if is_whole or posterior.fatal:
            return posterior
        if (unlisted := posterior.unlisted) and (
            unlisted.assign
            or posterior.problems
            or not (unlisted.symmetry or posterior.is_product or job.asked.restricted)
        ):
            return None
        budget = replace(posterior.budget, ess=min(posterior.budget.ess, RELIABLE_ESS))
        if isinstance(state := posterior.state, BasinState):
            basins = Basins(job, self, state)
            if basins.is_new_question and objection_to(posterior.z, basins):
                return None
            state = basins.state
        found = _resumed(job, state, budget, 0)
        return replace(found, budget=posterior.budget, replaced=posterior.replaced)

    def unknown_rows(self, posterior: Posterior, quantities: Quantities) -> np.ndarray | bool:
        return posterior.state.open_rows if posterior.unlisted else False


def searched(job: Job, request: Request) -> tuple[Modes, Budget]:
    budget = request.budget.on(job.density)
    return find_modes(job, request.hints), budget


def from_scratch(job: Job, found: Modes, budget: Budget) -> Posterior:
    if found.unlisted is None:
        return tune_and_sample(Chains.start(job, found), budget)
    budget = budget.at_a_cost_of(np.inf)
    return Basins.start(job, Nuts(), found).sample(budget, budget.ess)


def _resumed(job: Job, state: ChainState | BasinState, budget: Budget, wanted: float) -> Posterior:
    if isinstance(state, BasinState):
        return Basins(job, Nuts(), state).sample(budget, wanted)
    chains = Chains(job, state)
    for mode in range(len(chains.tunings)) if not state.records else ():
        chains.sample(mode, 100)
    return sample(chains, budget, wanted)


def tune_and_sample(chains: Chains, budget: Budget) -> Posterior:
    if chains.found.is_improper:  # a few draws, only so that there is something to show
        chains.sample(0, 25)
        posterior = _pool(chains, unweighed(chains), budget)
        return replace(posterior, problems=chains.found.problems)
    with chains.job.progress("Tuning NUTS", "draws") as bar:
        chains.on_draws = bar.update
        shares = special.softmax([shape.log_mass for shape in chains.partition.shapes])
        for mode, share in enumerate(shares):
            tune(chains, mode, _ess_worth_tuning_for(share, budget), budget.gradients)
    if len(chains.tunings) > 1 or chains.partition.symmetry:
        chains.reshape_partition(weigh(chains).log_z)
    budget = budget.at_a_cost_of(pace(chains, int(shares.argmax())).work)
    return sample(chains, budget, DRAWS_PER_ESS * budget.ess)


def sample(chains: Chains, budget: Budget, wanted: float) -> Posterior:
    """From `wanted` draws on, until the ESS and the masses are good or the budget is spent."""
    several = len(chains.tunings) > 1
    masses = weigh(chains) if several else unweighed(chains)
    with chains.job.progress("Running NUTS", "draws", total=0) as bar:
        chains.on_draws = bar.update
        while True:
            wanted = min(wanted, budget.draws)
            _fill(chains, masses.shares, wanted, budget, bar)
            masses = weigh(chains) if several else masses
            posterior = _pool(chains, masses, budget)
            shortfall = max(
                budget.ess / posterior.ess, (masses.share_se.max() / _TARGET_MASS_SE) ** 2
            )
            if any(_unvisited(chains, masses)):
                shortfall = max(shortfall, 2)
            room = min(
                budget.draws / max(wanted, len(posterior.z)),
                budget.gradients / max(chains.gradients, 1),
            )
            is_spent = room <= _NO_ROOM or 2 * room * posterior.ess < min(RELIABLE_ESS, budget.ess)
            if shortfall <= 1 or is_spent:
                break
            wanted = max(1.05 * wanted, len(posterior.z) * min(1.1 * shortfall, _GROWTH))
    problems = *chains.found.problems, *_problems(chains, posterior, masses)
    masses = posterior.masses if several else weigh(chains)
    problems += tuple(_missing_mass(replace(posterior, masses=masses)))
    return replace(posterior, masses=masses, state=chains.state(is_spent=is_spent)).with_problems(
        problems
    )


def _ess_worth_tuning_for(share: float, budget: Budget) -> float:
    return share * budget.ess if share > NOTABLE_SHARE else 0


def _pool(chains: Chains, masses: Masses, budget: Budget) -> Posterior:
    asked, rng = chains.job.asked, chains.job.rng
    return pool(
        chains.job,
        Nuts(),
        [chains.mode(mode) for mode in range(len(chains.tunings))],
        masses,
        independent=False,
        judged=(lambda z: asked.at(z, rng)) if asked.restricted else None,
        sound_for=tuple(asked.names) if asked.restricted else None,
        budget=budget,
        symmetry=chains.partition.symmetry,
        searched=chains.found.searched,
        ambiguous=chains.found.ambiguous,
        poor=chains.found.poor,
    )


def _problems(chains: Chains, posterior: Posterior, masses: Masses) -> Iterator[Problem]:
    if posterior.ess < (needed := min(RELIABLE_ESS, posterior.budget.ess)):
        yield LOW_ESS(ess=posterior.ess, needed=needed)
    counted = np.flatnonzero(masses.shares > NEGLIGIBLE_SHARE).tolist()
    rate = sum(masses.shares[mode] * chains.divergence_rate(mode) for mode in counted)
    if rate > MAX_DIVERGENCE_RATE:
        yield DIVERGENCES(period=1 / rate)
    yield from _unvisited(chains, masses)
    if (error := posterior.masses.share_se.max()) > _RELIABLE_MASS_SE:
        yield UNCERTAIN_MASSES(error=error)


def _missing_mass(posterior: Posterior) -> Iterator[Problem]:
    searched, (found, error) = posterior.searched, posterior.log_evidence
    gap = searched.log_evidence - found
    if gap - 3 * np.hypot(searched.log_evidence_se, error) > _HARMLESS_GAP:
        yield MISSING_MASS(share=-np.expm1(-gap))


def _unvisited(chains: Chains, masses: Masses) -> Iterator[Problem]:
    for mode in np.flatnonzero(masses.shares > NOTABLE_SHARE).tolist():
        share, coordinate = unvisited(chains, mode)
        if share:
            site = chains.job.density.model.site_at(coordinate)
            yield UNVISITED(share=share * masses.shares[mode], site=site)


def _fill(chains: Chains, shares: np.ndarray, wanted: float, budget: Budget, bar: Any) -> None:
    """Sample until each mode has its share of the draws, or the gradients are spent."""
    for mode, count in enumerate(shares * wanted):
        for _ in range(50):  # a chain may spend most of its draws in other modes
            have = len(chains.draws_in(mode)[0])
            spent = chains.gradients >= budget.gradients
            if have >= count or (spent and have):
                break
            # In steps, so that divergences and the budget are noticed early.
            step = min(count - have, max(2 * have, 400) if spent else max(2 * have, 4000))
            bar.total = bar.n + int(count - have)
            chains.sample(mode, int(np.ceil(step / NUM_CHAINS)))
            if chains.gradients < budget.gradients / 2:
                improve(chains, mode, _ess_worth_tuning_for(shares[mode], budget))
