"""A better guide."""

from dataclasses import replace
from typing import Any

from .adapters.inputs import generator_from
from .fitting.draws import Estimate
from .fitting.ladder import ladder
from .fitting.solutions import Solution
from .numerics.threads import with_serial_blas
from .posterior.estimate import redraw
from .results.fit import Fit
from .results.report import Report
from .results.verdicts import Finding, Verdict
from .stages.auditor import Auditor
from .stages.fits import as_fit
from .stages.repairs import RANKS, promising
from .stages.subject import Subject

_NOTHING_PASSED = Finding(
    "repair_failed",
    "No guide passed; this is the best one tried. Use the draws in report.reference instead, "
    "or reparameterise the model.",
)


@with_serial_blas
def repair(rng_key: Any, report: Report, *, progress_bar: bool = True) -> Fit:
    """Find the simplest guide that passes the audit, reusing the report's reference.

    It tries the same family converged, a low-rank and a full Gaussian, and then mixtures. It goes
    on while the verdict is not "trustworthy", or while KL is over 0.05 and still falling.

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
    posterior, (own_layout, options) = report.reference._posterior, report._subject
    if posterior.improper:
        raise ValueError(f"No guide can be right, because {report.reference.problems[0]}.")
    target, options = posterior.target, replace(options, progress_bar=progress_bar)
    auditor = Auditor(target, rng, report.reference, options).against(posterior)
    examiner = auditor.against(redraw(posterior, rng, progress_bar))
    fits = []
    for rung in promising(ladder(posterior, rng, own_layout), auditor):
        sampler, params = rung.as_guide(target, rng)
        params = sampler.flat.in_user_precision({**target.model.own_params, **params})
        (audit,) = examiner.reports([Subject(sampler, params, rung.divergence)])
        means = {n: v.mean(axis=0) for n, v in sampler.draw(rng, params, 4000).values.items()}
        solution = Solution(params, Estimate(audit.elbo, audit.elbo_se), means)
        fit = as_fit(sampler.flat, target, [solution], rung.divergence)
        if audit.verdict is Verdict.TRUSTWORTHY:
            return replace(fit, report=audit, _solutions=())
        audit = replace(audit, findings=(_NOTHING_PASSED, *audit.findings))
        fits.append((RANKS[audit.verdict], -audit.elbo, replace(fit, report=audit, _solutions=())))
    return min(fits, key=lambda ranked: ranked[:2])[2]
