"""Reports without the numbers that their reference cannot stand behind."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..results.report import Report
from ..results.verdicts import Finding, Verdict


def _guide_columns_only(variance: pd.DataFrame) -> pd.DataFrame:
    unknown = variance.columns.difference(
        ["guide_mean", "guide_sd", "heavy_tailed", "verdict", "confirmed"]
    )
    return variance.assign(**dict.fromkeys(unknown, np.nan))


def as_local(report: Report) -> Report:
    """Linear response's numbers get their own columns, and the posterior's only if confirmed."""
    rows = report.variance
    estimates = {f"local_{name}": rows[f"posterior_{name}"] for name in ("mean", "sd")}
    if not report.reference.reliable:
        rows = _guide_columns_only(rows)
    known = rows["posterior_mean"].notna()
    return replace(report, variance=rows.assign(**estimates, confirmed=known))


def _without_posterior(report: Report, verdict: Verdict, code: str) -> Report:
    problem, inconclusive = report.reference.problems[0], str(Verdict.INCONCLUSIVE)
    return replace(
        report,
        verdict=verdict,
        findings=(
            Finding(code, f"{problem[0].upper()}{problem[1:]}."),
            Finding("reference_unreliable", "Such a posterior has no moments to compare."),
        ),
        variance=_guide_columns_only(report.variance).assign(verdict=inconclusive),
        checks=report.checks.assign(value=np.nan, se=np.nan, verdict=inconclusive),
    )


def as_improper(report: Report) -> Report:
    """No guide matches a posterior that does not exist, and the reference means nothing."""
    return _without_posterior(report, Verdict.UNRELIABLE, code="improper_posterior")


def as_cut_off(report: Report) -> Report:
    """Guide and reference pile up against the same failure, so their agreement means nothing."""
    return _without_posterior(report, Verdict.INCONCLUSIVE, code="numerical_failure")
