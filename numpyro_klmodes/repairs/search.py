"""The search for the simplest guide that passes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..checks.base import REMEDIES_AFTER_REPAIR
from ..effort import PLAIN_DRAWS
from ..fitting.fits import as_fit
from ..fitting.fitter import Solution
from ..fitting.svi import retrained
from ..guides.fitted import FittedGuide, OwnGuide
from ..model.inputs import in_user_precision
from ..model.job import Job
from ..montecarlo import Estimate, mean_of
from ..pipeline import Audit, RepairInputs
from ..reference.posterior import Posterior
from ..results.fit import Fit
from ..results.report import Report
from ..results.verdicts import Finding, Verdict, with_error
from . import families
from .base import Candidate, Task

_GOOD_KL, _CLEAR_GAIN = 0.05, 0.005  # nats: not worth a richer guide; and worth one
_RANKS = {Verdict.TRUSTWORTHY: 0, Verdict.INCONCLUSIVE: 1, Verdict.UNRELIABLE: 2}
_ENCODER_LOST = Finding(
    "not_amortised",
    "Your guide is amortised, and did not pass even when trained to convergence. This one has no "
    "encoder: it holds for these data only, and ignores new data. Refit it for those, or give "
    "your encoder a richer family.",
)
_RICHER = "Without keep_family, klm.repair tries richer guides."
_NEARLY_AS_GOOD, _MILD = 1.2, 0.7  # severities: relative to the least, and outright


class _Trial(NamedTuple):
    candidate: Candidate
    verdict: Verdict
    severity: float
    elbo: Estimate


def find_repair(audit: Audit, posterior: Posterior, origin: RepairInputs, keep_family: bool) -> Fit:
    """Guides are built from `posterior`, and audited against new draws from it."""
    job, own_params, fits = audit.job, audit.job.density.model.own_params, []
    fresh = None
    for guide, notes in _guides(audit, posterior, origin, keep_family):
        guide = replace(guide, params=in_user_precision({**own_params, **guide.params}))
        (report,) = audit.reports([guide], fresh or posterior.method.redraw(job, posterior))
        fresh = report.reference._posterior
        means = guide.draw(job.rng, PLAIN_DRAWS(job.density)).means()
        solution = Solution(dict(guide.params), Estimate(report.elbo, report.elbo_se), means)
        notes = notes if report else (_failure(report, keep_family), *notes)
        report = replace(report, findings=(*notes, *report.findings))
        fit = as_fit(guide.sampler.flat, [solution], guide.divergence)
        fit = replace(fit, report=report, _solutions=())
        if report:
            return fit
        fits.append((_RANKS[report.verdict], -report.elbo, fit))
    return min(fits, key=lambda ranked: ranked[:2])[2]


def _failure(report: Report, keep_family: bool) -> Finding:
    """What came closest, and how close."""
    remedy = _RICHER if keep_family else REMEDIES_AFTER_REPAIR["unknown"]
    name, checks = report.guide_name, report.checks
    what = (
        f"Trained further, {name} still does not pass"
        if keep_family
        else f"No guide passed, and this {name} came closest"
    )
    short = checks[checks["verdict"] == report.verdict].dropna(subset="value")
    if report.reference.problems or short.empty:
        how = "the reference cannot vouch for it"
    else:
        is_ratio, limits = short["low"] > 0, short[["value", "low", "high"]].astype(float)
        value, low, high = limits.mask(is_ratio, np.log(limits[is_ratio].clip(1e-300))).to_numpy().T
        row = short.iloc[int(np.argmax(np.maximum(value / low, value / high)))]
        limit = row["low"] if row["value"] < (1 if row["low"] > 0 else 0) else row["high"]
        how = (
            f"its {row.name} is {with_error(row['value'], row['se'])} at {row['where']}, against "
            f"a limit of {limit:.3g}"
        )
    return Finding("repair_failed", f"{what}: {how}. {remedy}")


def _guides(
    audit: Audit, posterior: Posterior, origin: RepairInputs, keep_family: bool
) -> Iterator[tuple[FittedGuide, tuple]]:
    """Those worth a full audit, each with what the user gives up by taking it."""
    if keep_family or origin.own.is_amortised:
        yield _trained_further(audit.job, origin.own), ()
    if not keep_family:
        task = Task(audit.job, posterior, origin.layout)
        trials = _trials(audit, task)
        for candidate in _passing(trials) if task.aims_at_rows else _promising(trials, posterior):
            yield candidate.as_guide(), (_ENCODER_LOST,) if origin.own.is_amortised else ()


def _trained_further(job: Job, own: OwnGuide) -> FittedGuide:
    if own.guide is None:
        raise ValueError(
            "keep_family needs the guide, which the report's pickle could not hold. Audit it again."
        )
    guide = FittedGuide.of(own.guide, own.params, job.density, "reverse")
    if not guide.sampler.flat.param_types:
        raise ValueError(
            f"keep_family has nothing to train: {guide.name} has no params of its own."
        )
    return replace(guide, params=retrained(job, guide))


def _trials(audit: Audit, task: Task) -> Iterator[_Trial]:
    for family in families.LARGE_FAMILIES if task.judged.strands else families.FAMILIES:
        for candidate in family.build(task) if task.causes <= family.cures else ():
            pair, judgement = audit.judge(candidate.draw, task.judged)
            severity = max(measurement.severity.max() for measurement in judgement.values())
            yield _Trial(candidate, judgement.verdict, severity, mean_of(pair.log_weights))


def _passing(trials: Iterator[_Trial]) -> Iterator[Candidate]:
    """For chosen rows: each candidate that passes or may, whatever its KL; else the least bad."""
    failures = []
    for trial in trials:
        if trial.verdict or (trial.verdict is Verdict.INCONCLUSIVE and trial.severity < _MILD):
            yield trial.candidate
        else:
            failures.append(trial)
    if failures:
        yield min(failures, key=lambda trial: (_RANKS[trial.verdict], trial.severity)).candidate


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
        is_close = (
            not log_evidence - trial.elbo.value - 2 * np.hypot(error, trial.elbo.se) > _GOOD_KL
        )
        if trial.verdict and not is_close:
            held = trial
        elif trial.verdict or (
            trial.verdict is Verdict.INCONCLUSIVE and is_close and np.isfinite(error)
        ):
            yield trial.candidate  # more draws may well decide for one that is nearly exact
        else:
            failures.append(trial)
    if held is not None:
        yield held.candidate
    if failures:
        # Among those nearly as good on the checks, the one closest in KL.
        least = min(trial.severity for trial in failures)
        close = [
            trial for trial in failures if trial.severity <= max(_NEARLY_AS_GOOD * least, _MILD)
        ]
        yield min(close, key=lambda trial: (_RANKS[trial.verdict], -trial.elbo.value)).candidate
