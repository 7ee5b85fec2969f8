"""What each result shows at a glance, as blocks that text and HTML both lay out."""

from collections.abc import Iterator
from functools import singledispatch
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from ..results.comparison import Comparison
from ..results.fit import Fit
from ..results.reference import Reference, Searched
from ..results.report import Report, as_judged
from ..results.verdicts import Finding, Verdict, with_error

_BY_SITE = 100  # rows, from which they are also summed up by site
type Block = str | Finding | pd.DataFrame
_MAX_FINDINGS, _MAX_ROWS, _MAX_MODES, _MAX_MEANS = 3, 5, 3, 4


@singledispatch
def blocks(result: Any) -> Iterator[Block]:
    """A headline, then paragraphs, findings and small tables."""
    raise NotImplementedError


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _estimate(value: float | None, error: float | None) -> str:
    if value is None or np.isnan(value):
        return "not available"
    return with_error(value, error or 0) if np.isfinite(value) else f"{value:f}inite"


def _about(reference: Reference) -> str:
    size = f", ESS {reference.ess:,.0f}" if np.isfinite(reference.ess) else ""
    modes = _counted(len(reference.modes), "mode")
    if reference._chains:
        agreeing = "agreeing" if len(reference.modes) == 1 and reference.reliable else "separate"
        modes = f"{reference._chains} {agreeing} chains" + f" in {modes}" * (
            len(reference.modes) > 1
        )
    if names := reference.sound_for:
        size += f" on {', '.join(names[:_MAX_ROWS])}{' and more' * (len(names) > _MAX_ROWS)}"
    if units := len(reference.units.index.unique("unit")):
        modes += f", {_counted(units, 'ambiguous unit')}"
    return f"Reference: {reference._method_title}, {modes}{size}.{_searched(reference.searched)}"


def _searched(searched: Searched) -> str:
    share, evidence = (
        float(searched.unseen_share),
        (searched.log_evidence, searched.log_evidence_se),
    )
    unseen = f" ({share:.0%} alone in their basin)" * (share > 0)
    ways = {
        _counted(searched.starts, "blind start") + unseen: searched.starts,
        f"redraws of {_counted(searched.units, 'unit')}": searched.units,
        f"scans of {_counted(searched.coordinates, 'coordinate')}": searched.coordinates,
        f"tempering (log evidence {_estimate(*evidence)})": np.isfinite(evidence[0]),
    }
    taken = ", ".join(way for way, was_taken in ways.items() if was_taken)
    return f"\nModes were sought by {taken}." if taken else ""


def _unit_rows(units: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """The most ambiguous units."""
    if len(units):
        names = units["posterior_mass"].groupby("unit").max().nsmallest(_MAX_MODES).index
        shown = units.loc[names]
        yield shown.set_axis([f"{unit}, mode {mode}" for unit, mode in shown.index])


def _mode_rows(modes: pd.DataFrame, reference: Reference, limit: int) -> pd.DataFrame:
    shown = modes.drop(columns=["guide_mass_se"], errors="ignore")
    shown = shown.drop(columns="copies") if (shown["copies"] == 1).all() else shown
    scalars = [(name, v.reshape(len(v), -1)) for name, v in reference.mode_means.items() if v.size]
    for name, means in scalars[:1]:
        shown[name if means.shape[1] == 1 else f"{name}[0]"] = means[:, 0]
    weight = shown.filter(["posterior_mass", "guide_mass"]).max(axis=1)
    return shown.loc[weight.nlargest(limit).index].sort_index()


def worst_rows(report: Report) -> pd.DataFrame:
    """The variance table with the rows furthest beyond their limits first."""
    return report.variance.iloc[report._worst_first()]


@blocks.register
def _(report: Report) -> Iterator[Block]:
    relabelling = " up to relabelling" if report.up_to_relabelling else ""
    yield f"{report.guide_name}: {report.verdict}{relabelling}"
    if report.verdict is Verdict.TRUSTWORTHY:
        spared = np.sum(report.variance["verdict"] != Verdict.TRUSTWORTHY)
        rows = _counted(len(report.variance) - spared, "row")
        yield f"All checks pass on {rows}{f'; share_of_rows lets off {spared:,}' * bool(spared)}."
    # What was left out changes what the verdict means, so it is never hidden.
    is_shown = [
        i < _MAX_FINDINGS or f.code == "not_identified" for i, f in enumerate(report.findings)
    ]
    yield from _without_repeats(tuple(compress(report.findings, is_shown)))
    if rest := [f for f, shown in zip(report.findings, is_shown, strict=True) if not shown]:
        yield f"Also in .findings: {', '.join(finding.code for finding in rest)}."
    columns = ["guide_sd", "posterior_sd", "sd_ratio", "mean_shift", "coverage", "verdict"]
    if "local_sd" in report.variance and not report.reference.reliable:
        columns = ["guide_mean", "local_mean", "guide_sd", "local_sd", "verdict"]
    hidden = len(report.variance) > _MAX_ROWS
    title = f"worst {_MAX_ROWS} of {len(report.variance):,}" if hidden else ""
    shown = as_judged(worst_rows(report)[:_MAX_ROWS])
    starred = [f"{label} *" if heavy else label for label, heavy in shown["heavy_tailed"].items()]
    yield shown[columns].set_axis(starred).rename_axis(title)
    if shown["heavy_tailed"].any():
        yield "* Heavy tails: the ratio is of 95% widths, and the shift is of trimmed means."
    if len(report.variance) > _BY_SITE:
        yield report.sites[:_MAX_ROWS]
    if len(report.modes) > 1:
        yield _mode_rows(report.modes, report.reference, _MAX_MODES)
    yield from _unit_rows(report.units)
    causes = [f"{name} {value:,.2f}" for name, value in report.kl.causes.items() if value >= 0.005]
    why = (
        f", as {report.kl.why_shape}" if report.kl.why_shape and "shape" in report.kl.causes else ""
    )
    split = f" ({', '.join(causes)}{why})" if causes else ""
    reason = report.unavailable.get("kl")
    total = f"not available: {reason}" if reason else _estimate(report.kl.total, report.kl.total_se)
    yield f"KL(q‖p) {total}{split}.\n{_about(report.reference)}"


def _without_repeats(findings: tuple[Finding, ...]) -> Iterator[Finding]:
    """Findings with one cause share their advice, which is enough to read once."""
    seen = set()
    for finding in findings:
        start, _, advice = finding.message.rpartition(". ")
        yield Finding(finding.code, f"{start}.") if start and advice in seen else finding
        seen.add(advice)


@blocks.register
def _(comparison: Comparison) -> Iterator[Block]:
    yield f"{_counted(len(comparison), 'guide')} against the posterior"
    table = comparison.table.drop(columns=["max_sd_ratio", "elbo", "khat"])
    yield table.drop(columns="divergence") if (table["divergence"] == "reverse").all() else table
    names_by_fault: dict[tuple[str, str], list[str]] = {}
    for name, report in comparison.items():
        if report.verdict is not Verdict.TRUSTWORTHY and report.findings:
            worst = report.findings[0]
            names_by_fault.setdefault((worst.code, worst.message.rpartition(". ")[2]), []).append(
                name
            )
    for (code, _), names in list(names_by_fault.items())[:_MAX_ROWS]:
        message = comparison[names[0]].findings[0].message
        others = f" Likewise {', '.join(map(str, names[1:]))}." if names[1:] else ""
        yield Finding(f"{names[0]}, {code}", message + others)
    first = next(iter(comparison))
    yield f"{_about(comparison[first].reference)}\nPrint comparison[{first!r}] for more."


@blocks.register
def _(fit: Fit) -> Iterator[Block]:
    state = "converged" if fit.converged else "not converged"
    name = getattr(fit.guide, "__name__", type(fit.guide).__name__)
    yield f"{name} fit ({fit.divergence}): ELBO {_estimate(fit.elbo, fit.elbo_se)}, {state}"
    if fit.report is not None:
        yield from blocks(fit.report)
        return
    yield fit.optima.iloc[: 2 * _MAX_ROWS, : 4 + _MAX_MEANS]
    if len(fit.optima) > 2 * _MAX_ROWS:
        yield f"{len(fit.optima)} optima in all: see .optima."


@blocks.register
def _(reference: Reference) -> Iterator[Block]:
    state = "reliable" if reference.reliable else "not reliable"
    evidence = _estimate(reference.log_evidence, reference.log_evidence_se)
    yield f"Reference posterior: {state}, log evidence {evidence}"
    yield from (Finding("problem", f"{problem}.") for problem in reference.problems)
    yield _mode_rows(reference.modes, reference, 2 * _MAX_ROWS)
    yield from _unit_rows(reference.units)
    yield _about(reference)
