"""Results as HTML for notebooks: the text form's blocks, then fuller tables, collapsed."""

from collections.abc import Iterable, Iterator
from functools import singledispatch
from html import escape
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from ..results.comparison import Comparison
from ..results.fit import Fit
from ..results.reference import Reference
from ..results.report import Report
from ..results.verdicts import Finding, Verdict
from .summary import Block, blocks, worst_rows
from .text import number, shortened

Section = tuple[str, Iterable[Block]]
_MAX_ROWS, _MAX_COLUMNS, _MAX_SECTIONS = 40, 24, 12
_CELL_WIDTH, _TOOLTIP_WIDTH, _TEXT_WIDTH = 40, 200, 1500

# Every rule is scoped to our own class. Text inherits its colour and fills are translucent, which
# suits any theme without having to detect it.
_STYLE = """<style>
.klm-result{font-size:13px;line-height:1.5;overflow-wrap:anywhere}
.klm-result p{margin:.5em 0;max-width:62em;text-align:left}
.klm-result .klm-headline{font-size:1.15em;font-weight:600}
.klm-result .klm-finding{padding-left:.7em;border-left:3px solid #8888}
.klm-result .klm-scroll{overflow-x:auto;margin:.6em 0}
.klm-result table{border-collapse:collapse;table-layout:auto;width:auto;margin:0;color:inherit;
font-size:inherit;font-variant-numeric:tabular-nums}
.klm-result th,.klm-result td{padding:.2em .7em;text-align:right;white-space:nowrap;max-width:none;
border:0;border-bottom:1px solid #8884}
.klm-result tr th:first-child{text-align:left}
.klm-result tbody th{font-weight:400}
.klm-result summary{cursor:pointer;display:list-item;opacity:.8}
.klm-result details[open]{padding-bottom:.4em}
.klm-result .klm-verdict{padding:.05em .45em;border-radius:.3em}
.klm-result .klm-trustworthy{background:#0087d540}
.klm-result .klm-unreliable{background:#e6500050}
.klm-result .klm-inconclusive{background:#8885}
</style>"""


def as_html(result: Any) -> str:
    headline, *rest = blocks(result)
    verdict = getattr(result, "verdict", None)
    title = _text(headline)
    if verdict is not None and verdict in title:
        before, _, after = title.rpartition(verdict)  # the last, as a guide can have any name
        title = f"{before}{_badge(verdict)}{after}"
    details = "".join(
        f"<details><summary>{_text(name)}</summary>{''.join(map(_lay_out, content))}</details>"
        for name, content in islice(_sections(result), _MAX_SECTIONS)
    )
    # The last two classes stop MathJax from typesetting a site named $x_1$.
    return (
        f'<div class="klm-result tex2jax_ignore mathjax_ignore">{_STYLE}'
        f'<p class="klm-headline">{title}</p>{"".join(map(_lay_out, rest))}{details}</div>'
    )


def _text(value: Any, width: int = _TEXT_WIDTH) -> str:
    return escape(shortened(value, width))


def _badge(verdict: str) -> str:
    return f'<span class="klm-verdict klm-{verdict}">{verdict}</span>'


def _lay_out(block: Block) -> str:
    if isinstance(block, Finding):
        return f'<p class="klm-finding"><b>{_text(block.code)}</b>: {_text(block.message)}</p>'
    if isinstance(block, pd.DataFrame):
        return _table(block)
    return f"<p>{'<br>'.join(map(_text, block.splitlines()))}</p>"


def _cell(value: Any, tag: str = "td", column: Any = None) -> str:
    if not isinstance(value, tuple) and pd.isna(value):
        return f"<{tag}>–</{tag}>"
    if column == "verdict" and value in list(Verdict):
        return f"<{tag}>{_badge(value)}</{tag}>"
    text = number(float(value)) if isinstance(value, float | np.floating) else str(value)
    tooltip = f' title="{_text(text, _TOOLTIP_WIDTH)}"' if len(text) > _CELL_WIDTH else ""
    return f"<{tag}{tooltip}>{_text(text, _CELL_WIDTH)}</{tag}>"


def _table(table: pd.DataFrame) -> str:
    shown = table.iloc[:_MAX_ROWS, :_MAX_COLUMNS]
    head = "".join(_cell(name, "th") for name in [shown.index.name or "", *shown.columns])
    body = ""
    for label, *values in shown.itertuples(name=None):
        pairs = zip(values, shown.columns, strict=True)
        body += f"<tr>{_cell(label, 'th')}{''.join(_cell(v, 'td', c) for v, c in pairs)}</tr>"
    sizes = zip(shown.shape, table.shape, ("rows", "columns"), strict=True)
    cut = " and ".join(f"{kept} of {total:,} {noun}" for kept, total, noun in sizes if kept < total)
    return (
        f'<div class="klm-scroll"><table><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>{f'<p>The first {cut}.</p>' if cut else ''}"
    )


@singledispatch
def _sections(result: Any) -> Iterator[Section]:
    """A title and its blocks, for each collapsed section."""
    raise NotImplementedError


@_sections.register
def _(report: Report) -> Iterator[Section]:
    if report.findings:
        yield f"Findings ({len(report.findings)})", report.findings[:_MAX_ROWS]
    yield f"Checks ({len(report.checks)})", [report.checks]
    rows = worst_rows(report)
    columns = ["verdict", *rows.columns.drop("verdict")]
    yield f"Rows, worst first ({len(rows):,})", [rows[columns].dropna(axis=1, how="all")]
    yield f"Modes ({len(report.modes):,})", [report.modes]
    yield from _units(report.units)
    yield "KL, ELBO and evidence", _evidence(report)


def _units(units: pd.DataFrame) -> Iterator[Section]:
    if len(units):
        yield f"Ambiguous units ({len(units.index.unique('unit')):,})", [units.reset_index("mode")]


def _evidence(report: Report) -> Iterator[Block]:
    kl, errors = report.kl, report.kl.errors or {}
    rows = {
        "kl.total": (kl.total, kl.total_se),
        **{f"kl.{name}": (value, errors.get(name)) for name, value in kl.causes.items()},
        "elbo": (report.elbo, report.elbo_se),
        "log_evidence": (report.log_evidence, report.reference.log_evidence_se),
        "khat": (report.khat, None),
    }
    yield pd.DataFrame.from_dict(rows, orient="index", columns=["value", "se"])
    yield from (f"{name} is not available: {why}." for name, why in report.unavailable.items())


@_sections.register
def _(comparison: Comparison) -> Iterator[Section]:
    yield "All columns", [comparison.table]
    for report in comparison.values():
        headline, *rest = blocks(report)
        yield str(headline), rest


@_sections.register
def _(fit: Fit) -> Iterator[Section]:
    yield f"Optima ({len(fit.optima):,})", [fit.optima]
    if fit.report is not None:
        yield from _sections(fit.report)


@_sections.register
def _(reference: Reference) -> Iterator[Section]:
    yield f"Modes ({len(reference.modes):,})", [reference.modes]
    yield from _units(reference.units)
    sites = {
        name: (str(draws.shape), ", ".join(["chain", "draw", *reference.dims.get(name, ())]))
        for name, draws in reference.samples.items()
    }
    if sites:
        table = pd.DataFrame.from_dict(sites, orient="index", columns=["shape", "dims"])
        yield f"Sites ({len(sites):,})", [table.rename_axis("site")]
