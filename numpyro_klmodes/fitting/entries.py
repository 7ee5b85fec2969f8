"""The entries of a comparison: guides to fit, fits, and (guide, params) pairs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..guides.fitted import FittedGuide, as_stein_mixture, checked_params, name_of
from ..model.flat import FlatModel
from ..model.inputs import same_values
from ..model.job import Job
from ..model.periodic import density_of
from ..results.comparison import Comparison
from ..results.fit import Fit
from ..results.report import Report
from .fits import fit_guide


def _is_pair(entry: Any) -> bool:
    return (
        isinstance(entry, tuple | list)
        and len(entry) == 2
        and callable(entry[0])
        and not (callable(entry[1]) or isinstance(entry[1], Fit) or _is_pair(entry[1]))
    )


def named_entries(guides: Any) -> dict[str, Any]:
    if callable(guides) or isinstance(guides, Fit) or _is_pair(guides):
        guides = [guides]
    if isinstance(guides, str) or not isinstance(guides, Sequence | Mapping) or not guides:
        raise ValueError(f"guides must be a sequence or mapping with an entry, not {guides!r}.")
    given = guides.items() if isinstance(guides, Mapping) else [(None, entry) for entry in guides]
    entries: dict[str, Any] = {}
    for name, entry in given:
        if not (callable(entry) or isinstance(entry, Fit) or _is_pair(entry)):
            raise TypeError(
                f"guides holds a {type(entry).__name__}; each entry must be a guide, a Fit or a "
                "(guide, params) pair."
            )
        entries[_free_name(entry, entries) if name is None else name] = entry
    return entries


def _free_name(entry: Any, taken: Mapping) -> str:
    if isinstance(entry, Fit):
        suffix = "" if entry.divergence == "reverse" else f" ({entry.divergence})"
        name = name_of(entry.guide) + suffix
    else:
        name = name_of(entry if callable(entry) else entry[0])
    options = [name, *(f"{name} {number}" for number in range(2, len(taken) + 2))]
    return next(option for option in options if option not in taken)


def _params_of(entry: Any) -> dict[str, Any]:
    return checked_params(entry if isinstance(entry, Fit) else entry[1])


def fitted(job: Job, entry: Any, shared: Mapping) -> tuple[Fit | None, FittedGuide]:
    if isinstance(entry, Fit):
        return entry, FittedGuide.of(entry.guide, _params_of(entry), job.density, entry.divergence)
    if not callable(entry):
        guide = as_stein_mixture(entry[0], job.density.model, entry[1])
        return None, FittedGuide.of(guide, _params_of(entry), job.density)
    fit, ready = fit_guide(job, entry)
    if shared:
        solutions = tuple(replace(s, params={**shared, **s.params}) for s in fit.solutions)
        fit = replace(fit, params=solutions[0].params, _solutions=solutions)
    return fit, replace(ready, params=fit.params)


def with_shared_params(job: Job, entries: dict[str, Any]) -> tuple[Job, dict, dict]:
    """The model's own params define the posterior, so one reference needs one set of values."""
    model, entries = job.density.model, dict(entries)
    if all(map(callable, entries.values())):
        first = next(iter(entries))
        entries[first] = fit_guide(job, entries[first])[0]
    given = {name: _params_of(entry) for name, entry in entries.items() if not callable(entry)}
    first, params = next(iter(given.items()))
    for name, other in given.items():
        for site in model.own_params:
            if not same_values(params.get(site), other.get(site)):
                raise ValueError(
                    f"guides {first!r} and {name!r} hold different values of the model's param "
                    f"{site!r}, so their posteriors differ. Audit them one at a time."
                )
    shared = {name: params.get(name, initial) for name, initial in model.own_params.items()}
    frozen = FlatModel(
        model.model, model.args, model.kwargs, {**model.fixed, **shared}, frozen=True
    )
    return replace(job, density=density_of(frozen)), entries, shared


def as_comparison(
    names: Iterable[str],
    guides: Sequence[FittedGuide],
    fits: Sequence[Fit | None],
    reports: Sequence[Report],
) -> Comparison:
    all_fits, all_reports = {}, {}
    for name, guide, fit, report in zip(names, guides, fits, reports, strict=True):
        all_reports[name] = replace(report, guide_name=str(name))
        all_fits[name] = fit or _as_fit(guide, report)
    return Comparison(all_reports, all_fits)


def _as_fit(guide: FittedGuide, report: Report) -> Fit:
    converged = report.kl.optimization is not None and all(
        finding.code != "not_converged" for finding in report.findings
    )
    summary = {"elbo": report.elbo, "elbo_se": report.elbo_se, "starts": 1, "converged": converged}
    optima = pd.DataFrame([{**summary, **report.variance["guide_mean"]}]).rename_axis("optimum")
    fitted = guide.sampler.flat.guide, dict(guide.params), report.elbo, report.elbo_se
    return Fit(*fitted, np.empty(0), converged, optima, guide.divergence)
