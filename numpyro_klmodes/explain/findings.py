"""A report's findings, in order: causes, their symptoms, doubts, and notes."""

from collections.abc import Iterator, Mapping

import numpy as np

from .. import checks
from ..checks.base import Context, Judgement
from ..checks.between_modes import straddles
from ..checks.pairing import Pairing
from ..compat.autoguides import sites_of
from ..effort import DENSE_LIMIT
from ..guides.fitted import FittedGuide
from ..guides.flat import POINT_MASS
from ..guides.set_up import parts_of
from ..results.report import KL
from ..results.verdicts import Finding, Verdict
from .kl import KLSplit
from .predictions import overconfidence
from .set_up import order_note
from .symmetries import symmetry_notes

_UNAVOIDABLE = 0.015  # nats of ELBO that SVI's own noise leaves at the end
_MOSTLY = 0.5  # of a row's variance, lost between modes; or of a guide's draws


def findings_of(
    guide: FittedGuide,
    pair: Pairing,
    judgement: Judgement,
    split: KLSplit,
    slip: Finding | None,
    remedies: Mapping[str, str],
) -> Iterator[Finding]:
    """`slip` is a fault in how the guide was set up or fitted, which explains the rest."""
    kl, dim = split.kl, pair.posterior.density.dim
    unconverged = guide.divergence == "reverse" and _is_unconverged(kl, dim)
    remedy = (
        f"Mend {slip.code} first." if slip else _remedy(guide, pair, judgement, split, remedies)
    )
    frozen = {name for part in parts_of(guide.sampler.flat.guide) for name in sites_of(part)}
    faults = list(
        checks.faults(Context(pair, judgement, remedy, remedies, split.is_mean_field, frozen))
    )
    yield from filter(None, [slip])
    yield from (Finding(fault.code, fault.message) for fault in faults if fault.is_cause)
    yield from overconfidence(pair, judgement)
    if unconverged and not (judgement.verdict or slip):
        what = f"SVI stopped {kl.optimization:,.2f} nats of ELBO short of this guide's own optimum"
        yield Finding("not_converged", f"{what}. {remedies['optimization']}")
    if split.dependence and not slip:
        what = f"T{str(split.dependence)[1:]}, which this guide cannot express"
        yield Finding("dependent_spread", f"{what}. {remedies[_shape_or_hierarchy(split)]}")
    faults.sort(key=lambda fault: -fault.severity)
    yield from (Finding(fault.code, fault.message) for fault in faults if not fault.is_cause)
    yield from _doubts(pair, judgement)
    yield from symmetry_notes(pair)
    yield from () if slip else order_note(guide.sampler)
    yield from _notes(pair)


def _is_unconverged(kl: KL, dim: int) -> bool:
    if kl.optimization is None or kl.errors is None:
        return False
    # Where the total is unknown, it is at least the sum of the known causes.
    total = kl.total or max(sum(kl.causes.values()), 0.003 * dim)
    noticeable = min(0.1 * total, 0.5 + 0.02 * dim)  # next to the other causes, or outright
    return kl.optimization > max(_UNAVOIDABLE + 3 * kl.errors["optimization"], noticeable)


def _remedy(
    guide: FittedGuide,
    pair: Pairing,
    judgement: Judgement,
    split: KLSplit,
    remedies: Mapping[str, str],
) -> str:
    """That of the largest cause."""
    kl, dim = split.kl, pair.posterior.density.dim
    if guide.sampler.flat.no_density == POINT_MASS:
        return "A point estimate has no spread: use AutoNormal or a richer guide."
    if pair.stray_share > _MOSTLY:
        return remedies["stray"]
    if straddles(judgement) or pair.rows["lost_between_modes"].max() > _MOSTLY:
        return remedies["modes"]
    if pair.posterior.unlisted:  # whose KL has no causes to rank
        return remedies["unknown"]
    causes = {name: value for name, value in kl.causes.items() if name in remedies}
    if not pair.modes_matter:
        causes.pop("modes", None)
    if guide.divergence != "reverse" or not ("shape" in causes or _is_unconverged(kl, dim)):
        causes.pop("optimization", None)
    largest = max(causes, key=causes.__getitem__, default="")
    if causes.get(largest, 0) <= 0 or (largest == "shape" and "optimization" not in causes):
        return remedies[_shape_or_hierarchy(split) if split.dependence else "unknown"]
    family = "AutoLowRankMultivariateNormal" if dim > DENSE_LIMIT else "AutoMultivariateNormal"
    return remedies[_shape_or_hierarchy(split) if largest == "shape" else largest].format(
        correlated_family=family
    )


def _shape_or_hierarchy(split: KLSplit) -> str:
    return "hierarchy" if split.dependence and split.dependence.is_in_prior else "shape"


def _doubts(pair: Pairing, judgement: Judgement) -> Iterator[Finding]:
    if pair.posterior.problems:
        yield Finding("reference_unreliable", pair.posterior.method.doubt(pair.posterior))
    elif judgement.verdict is Verdict.INCONCLUSIVE:
        undecided = (name for name, m in judgement.items() if m.is_open.any() and not m.doubted)
        if name := next(undecided, None):
            value, error, where, *_ = judgement[name].worst(judgement[name].is_open)
            state = f"is {value:.3g} ± {error:.2g}, too near its limit to call"
            state = state if np.isfinite(value + error) else "cannot be measured from these draws"
            yield Finding(
                "undecided",
                f"{judgement.checks[name].subject} {where} {state}. Judge whether that matters to "
                "you, and set tolerances or var_names to match.",
            )
    if len(heavy := pair.rows.index[pair.rows["heavy_tailed"]]):
        more = f" and {len(heavy) - 1:,} more" if len(heavy) > 1 else ""
        yield Finding(
            "heavy_tails",
            f"The posterior of {heavy[0]}{more} has tails too heavy for an sd, so the trimmed "
            "mean and the central 95% width are judged instead.",
        )


def _notes(pair: Pairing) -> Iterator[Finding]:
    posterior = pair.posterior
    angles = [name for name, site in posterior.density.model.latents.items() if site.is_circular]
    if angles and len(posterior.modes) > 1:
        yield Finding(
            "circular_site",
            f"{angles[0]} is an angle, and guides see it cut at ±π, which can split one mode "
            "in two. CircularReparam or a rotation avoids that.",
        )
    if reason := posterior.replaced:
        message = f"Your reference was replaced by a new one, because {reason}."
        yield Finding("reference_corrected", message)
    for name, kept in pair.quantities.sampled.items():
        message = (
            f"{name} is too large for the table, which has {len(kept):,} spaced entries. "
            "All are checked before a guide passes."
        )
        yield Finding("rows_sampled", message)
