"""A `Report` and a `Reference`, without the numbers that the reference cannot stand behind."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..checks.base import Judgement
from ..checks.joint_sd_ratio import worst_direction
from ..checks.marginals import guide_columns_only
from ..checks.missed_mass import captured_mode, missed_mass
from ..checks.pairing import Pairing
from ..checks.rows import with_verdicts
from ..effort import NUM_CHAINS, RELIABLE_ESS
from ..guides.fitted import FittedGuide
from ..model.job import Job
from ..model.quantities import Quantities
from ..montecarlo import khat_limit
from ..reference.posterior import Posterior
from ..reference.problems import IMPROPER, Problem
from ..results.reference import Reference
from ..results.report import Report
from ..results.verdicts import Finding, Verdict
from .findings import findings_of
from .kl import split_kl
from .set_up import find_set_up_fault, lost_bounds


def as_report(
    job: Job,
    guide: FittedGuide,
    pair: Pairing,
    judgement: Judgement,
    reference: Reference,
    origin: Any,
    remedies: Mapping[str, str],
) -> Report:
    posterior, labels, lost = pair.posterior, pair.quantities.labels, lost_bounds(guide.sampler)
    split, missed = split_kl(job, guide, pair, judgement), missed_mass(pair)
    set_up_fault = find_set_up_fault(
        guide.sampler, pair.draws, judgement, split.kl, lost, remedies["bounds"]
    )
    inputs = pair.quantities.predictions.inputs if pair.quantities.predictions else {}
    rows = with_verdicts(pair.rows, judgement)
    report = Report(
        # With a lost bound, these are not the draws of the guide that SVI fitted.
        verdict=Verdict.INCONCLUSIVE if judgement.verdict and lost else judgement.verdict,
        findings=tuple(findings_of(guide, pair, judgement, split, set_up_fault, remedies)),
        checks=judgement.table(),
        variance=_with_estimates(rows, pair) if posterior.method.is_approximate else rows,
        modes=pair.modes,
        units=pair.units,
        captured_mode=None if posterior.is_product else captured_mode(pair.modes),
        missed_mass=missed.value,
        missed_mass_se=missed.se,
        worst_direction=worst_direction(judgement),
        elbo=split.elbo.value,
        elbo_se=split.elbo.se,
        khat=split.khat,
        khat_limit=khat_limit(len(pair.log_weights)),
        kl=split.kl,
        unavailable=split.unavailable,
        reference=reference,
        tolerances=pair.tolerances,
        guide_name=guide.name,
        up_to_relabelling=posterior.copies > 1,
        unidentified=_unidentified(pair),
        _predicted={
            name: inputs.get(name)
            for name in pair.quantities.predicted
            if name in pair.values["guide"]
        },
        _samples={
            "guide": _by_chain(pair.values["guide"], independent=True),
            "reference": _by_chain(pair.values["reference"], posterior.independent),
        },
        _coords=labels.coords,
        _dims=labels.dims,
        _origin=origin,
    )
    return _without_posterior(report, posterior.fatal) if posterior.fatal else report


def _unidentified(pair: Pairing) -> tuple[str, ...]:
    symmetry = pair.blurring
    return (
        tuple(dict.fromkeys([*symmetry.sites, *pair.quantities.unidentified])) if symmetry else ()
    )


def _with_estimates(rows: pd.DataFrame, pair: Pairing) -> pd.DataFrame:
    """An approximation's numbers get their own columns, and the posterior's only if confirmed."""
    estimates = {
        f"local_{name}": pair.estimates[f"posterior_{name}"].to_numpy() for name in ("mean", "sd")
    }
    rows = guide_columns_only(rows, pair.posterior.is_unconfirmed)
    return rows.assign(**estimates, confirmed=rows["posterior_mean"].notna())


def _without_posterior(report: Report, problem: Problem) -> Report:
    """No guide matches an improper posterior, and any can pile up against the same failure."""
    message, inconclusive = str(problem), str(Verdict.INCONCLUSIVE)
    return replace(
        report,
        verdict=Verdict.UNRELIABLE if problem.code == IMPROPER.code else Verdict.INCONCLUSIVE,
        findings=(
            Finding(problem.code, f"{message[0].upper()}{message[1:]}."),
            Finding("reference_unreliable", "Such a posterior has no moments to compare."),
        ),
        variance=guide_columns_only(report.variance).assign(verdict=inconclusive),
        checks=report.checks.assign(value=np.nan, se=np.nan, verdict=inconclusive),
    )


def _by_chain(sites: Mapping[str, np.ndarray], independent: bool) -> dict[str, np.ndarray]:
    """Independent draws are one chain, so that nobody is offered an r̂ for them."""
    chains = 1 if independent else NUM_CHAINS
    return {n: v.reshape(chains, len(v) // chains, *v.shape[1:]) for n, v in sites.items()}


def as_reference(
    posterior: Posterior, quantities: Quantities, computed: Mapping[str, np.ndarray]
) -> Reference:
    """`computed` is what `quantities` gives for the posterior's draws."""
    left_out = {
        *quantities.sampled,
        *quantities.derived_names,
        *quantities.predicted,
        *quantities.likelihood,
    }
    samples = {**posterior.values, **{n: v for n, v in computed.items() if n not in left_out}}

    def draws_in(mode: int) -> dict[str, np.ndarray]:
        if (members := posterior.labels == mode).all():
            return samples
        if members.sum() >= RELIABLE_ESS:
            return {name: value[members] for name, value in samples.items()}
        values = posterior.density.constrain(posterior.modes[mode].z)
        return {**quantities(values), **values}

    dims = quantities.labels.dims
    new_dims = {dim for name in quantities.predicted for dim in dims.get(name, ())}
    new_dims -= {
        dim for name in posterior.values.keys() - quantities.predicted for dim in dims[name]
    }
    by_mode = list(map(draws_in, range(len(posterior.modes))))
    return Reference(
        _by_chain(samples, posterior.independent),
        posterior.mode_table(),
        {name: np.array([draws[name].mean(axis=0) for draws in by_mode]) for name in samples},
        *posterior.log_evidence,
        problems=tuple(map(str, posterior.problems)),
        ess=posterior.ess,
        units=posterior.unit_table(quantities),
        searched=posterior.searched,
        method=posterior.method.name,
        sound_for=posterior.sound_for,
        coords={dim: own for dim, own in quantities.labels.coords.items() if dim not in new_dims},
        dims={name: dims[name] for name in samples if name not in quantities.predicted},
        _method_title=posterior.method.title,
        _chains=posterior.unlisted.chains if posterior.unlisted else 0,
        _posterior=posterior,
    )
