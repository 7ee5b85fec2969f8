"""A better guide."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .adapters.inputs import generator_from
from .adapters.layouts import GaussianLayout
from .fitting.causes import retrained
from .fitting.draws import Estimate
from .fitting.ladder import ladder
from .fitting.solutions import Solution
from .numerics.threads import exclusive
from .posterior.estimate import redraw
from .results.fit import Fit
from .results.report import Report
from .results.verdicts import Finding
from .stages.auditor import Auditor
from .stages.fits import as_fit
from .stages.repairs import RANKS, promising
from .stages.subject import Subject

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


@exclusive
def repair(rng_key: Any, report: Report, *, progress_bar: bool = True) -> Fit:
    """Find the simplest guide that passes the audit, reusing the report's reference.

    It tries the same family converged, a low-rank and a full Gaussian, and then mixtures. It goes
    on while the verdict is not "trustworthy", or while KL is over 0.05 and still falling. An
    amortised guide is first trained further as it is; a finding says so if its encoder is given up.

    Returns
    -------
    Fit
        Its `.report` is the audit of the new guide against fresh reference draws, under the
        options of the first. If nothing passes, it is the best guide tried, and says so.
    """
    rng = generator_from(rng_key)
    if not isinstance(report, Report):
        raise TypeError(
            f"report must be a Report from audit, or one item of a Comparison, not a "
            f"{type(report).__name__}."
        )
    posterior, (own_layout, amortised, options) = report.reference._posterior, report._subject
    if posterior.improper or posterior.is_cut_off:
        raise ValueError(f"No guide can be shown right, because {report.reference.problems[0]}.")
    target, options = posterior.target, replace(options, progress_bar=progress_bar)
    if target.model.traced_again().density_id != posterior.density_id:
        raise ValueError(
            "report is stale: the model, or data that it closes over, changed after the audit. "
            "Audit the guide again."
        )
    auditor = Auditor(target, rng, report.reference, options).against(posterior)
    examiner = auditor.against(redraw(posterior, rng, progress_bar))
    fits = []
    for subject, notes in _candidates(auditor, own_layout, amortised):
        (audit,) = examiner.reports([subject])
        draws = subject.sampler.draw(rng, subject.params, 4000)
        means = {name: value.mean(axis=0) for name, value in draws.values.items()}
        solution = Solution(dict(subject.params), Estimate(audit.elbo, audit.elbo_se), means)
        fit = as_fit(subject.sampler.flat, target, [solution], subject.divergence)
        failure = () if audit else (_NOTHING_PASSED,)
        audit = replace(audit, findings=(*failure, *notes, *audit.findings))
        fit = replace(fit, report=audit, _solutions=())
        if audit:
            return fit
        fits.append((RANKS[audit.verdict], -audit.elbo, fit))
    return min(fits, key=lambda ranked: ranked[:2])[2]


def _candidates(
    auditor: Auditor, own_layout: GaussianLayout | None, amortised: tuple | None
) -> Iterator[tuple[Subject, tuple[Finding, ...]]]:
    """Guides worth a full audit, each with what the user gives up by taking it."""
    target, rng = auditor.target, auditor.rng
    if amortised:
        guide, params = amortised
        own = Subject.of(guide, params, target, "reverse")
        params = retrained(own.sampler, rng, own.params, auditor.options.progress_bar)
        yield replace(own, params=own.sampler.flat.in_user_precision(params)), ()
    for rung in promising(ladder(auditor.posterior, rng, own_layout), auditor):
        sampler, params = rung.as_guide(target, rng)
        params = sampler.flat.in_user_precision({**target.model.own_params, **params})
        yield Subject(sampler, params, rung.divergence), (_ENCODER_LOST,) if amortised else ()
