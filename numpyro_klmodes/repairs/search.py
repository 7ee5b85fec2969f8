"""The search for the simplest guide that passes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..effort import PLAIN_DRAWS
from ..fitting.fits import as_fit
from ..fitting.fitter import Solution
from ..fitting.svi import retrained
from ..guides.fitted import FittedGuide
from ..model.inputs import in_user_precision
from ..montecarlo import Estimate, mean_of
from ..pipeline import Audit, RepairInputs
from ..reference.posterior import Posterior
from ..results.fit import Fit
from ..results.verdicts import Finding, Verdict
from . import families
from .base import Candidate, Task

_GOOD_KL, _CLEAR_GAIN = 0.05, 0.005  # nats: not worth a richer guide; and worth one
_RANKS = {Verdict.TRUSTWORTHY: 0, Verdict.INCONCLUSIVE: 1, Verdict.UNRELIABLE: 2}
_NOTHING_PASSED = Finding(
    "repair_failed",
    "No guide passed; this is the best one tried. Use the draws in report.reference instead, "
    "or reparameterise the model.",
)
_ENCODER_LOST = Finding(
    "not_amortised",
    "Your guide is amortised, and did not pass even when trained to convergence. This one has no "
    "encoder: it holds for these data only, and ignores new data. Refit it for those, or give "
    "your encoder a richer family.",
)
_NEARLY_AS_GOOD, _MILD = 1.2, 0.7  # severities: relative to the least, and outright


class _Trial(NamedTuple):
    candidate: Candidate
    verdict: Verdict
    severity: float
    elbo: Estimate


def find_repair(audit: Audit, posterior: Posterior, origin: RepairInputs) -> Fit:
    """Guides are built from `posterior`, and audited against new draws from it."""
    job, own_params, fits = audit.job, audit.job.density.model.own_params, []
    fresh = posterior.method.redraw(job, posterior)
    for guide, notes in _guides(audit, posterior, origin):
        guide = replace(guide, params=in_user_precision({**own_params, **guide.params}))
        (report,) = audit.reports([guide], fresh)
        fresh = report.reference._posterior
        means = guide.draw(job.rng, PLAIN_DRAWS(job.density)).means()
        solution = Solution(dict(guide.params), Estimate(report.elbo, report.elbo_se), means)
        notes = notes if report else (_NOTHING_PASSED, *notes)
        report = replace(report, findings=(*notes, *report.findings))
        fit = as_fit(guide.sampler.flat, [solution], guide.divergence)
        fit = replace(fit, report=report, _solutions=())
        if report:
            return fit
        fits.append((_RANKS[report.verdict], -report.elbo, fit))
    return min(fits, key=lambda ranked: ranked[:2])[2]


def _guides(
    audit: Audit, posterior: Posterior, origin: RepairInputs
) -> Iterator[tuple[FittedGuide, tuple]]:
    """Those worth a full audit, each with what the user gives up by taking it."""
    if origin.amortised:
        own = FittedGuide.of(*origin.amortised, audit.job.density, "reverse")
        yield replace(own, params=retrained(audit.job, own)), ()
    for candidate in _promising(
        _trials(audit, Task(audit.job, posterior, origin.layout)), posterior
    ):
        yield candidate.as_guide(), (_ENCODER_LOST,) if origin.amortised else ()


def _trials(audit: Audit, task: Task) -> Iterator[_Trial]:
    for family in families.FAMILIES:
        for candidate in family.build(task) if task.causes <= family.cures else ():
            pair, judgement = audit.judge(candidate.draw, task.posterior)
            severity = max(measurement.severity.max() for measurement in judgement.values())
            yield _Trial(candidate, judgement.verdict, severity, mean_of(pair.log_weights))


def _promising(trials: Iterator[_Trial], posterior: Posterior) -> Iterator[Candidate]:
    """Each candidate that passes and that no richer one clearly beats; else the least bad."""
    (log_evidence, error), failures = posterior.log_evidence, []
    held: _Trial | None = None
    for trial in trials:
        if held is not None:
            gain, noise = trial.elbo.value - held.elbo.value, np.hypot(trial.elbo.se, held.elbo.se)
            if not (trial.verdict and gain > _CLEAR_GAIN + 2 * noise):
                new, old = trial.candidate, held.candidate
                if new.divergence != old.divergence and new.size == old.size:
                    continue  # no richer, only fitted otherwise
                yield old
            held = None
        if not trial.verdict:
            failures.append(trial)
        elif log_evidence - trial.elbo.value - 2 * np.hypot(error, trial.elbo.se) > _GOOD_KL:
            held = trial
        else:
            yield trial.candidate
    if held is not None:
        yield held.candidate
    if failures:
        # Among those nearly as good on the checks, the one closest in KL.
        least = min(trial.severity for trial in failures)
        close = [
            trial for trial in failures if trial.severity <= max(_NEARLY_AS_GOOD * least, _MILD)
        ]
        yield min(close, key=lambda trial: (_RANKS[trial.verdict], -trial.elbo.value)).candidate
