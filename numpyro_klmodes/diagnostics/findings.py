"""Failed checks in words: what, where, and what to do."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..numerics.gaussian import DENSE_LIMIT
from ..results.report import KL
from ..results.verdicts import Finding, Verdict, with_error
from .modes import captured_mode
from .verdict import Judgement

_STRADDLING_SHARE = 0.05
_REMEDIES = {
    "optimization": "Train longer, or refit with klm.fit, which runs to convergence.",
    "factorization": "Use a guide with correlations, such as AutoMultivariateNormal.",
    "modes": "Cover every mode with a mixture guide: klm.repair builds one.",
    "shape": "The posterior is not Gaussian: reparameterise it, or let klm.repair fit a mixture.",
}
_CHECK_NAMES = {
    "sd_ratio": "the sd ratio of",
    "mean_shift": "the mean shift of",
    "kolmogorov": "the Kolmogorov distance of",
    "missed_mass": "the missed mass in",
    "joint_sd_ratio": "the sd ratio along",
    "joint_shift": "the mean shift along",
    "joint_shape": "the distance between the joint shapes of",
    "kl": "the KL of",
    "overflow": "the share of overflowing draws of",
    "between_modes": "the Kolmogorov distance between",
    "empty_space": "the share in empty space of",
    "outside_support": "the share outside the support of",
}


@dataclass(frozen=True)
class Evidence:
    judgement: Judgement
    rows: pd.DataFrame
    modes: pd.DataFrame
    axes: pd.DataFrame
    kl: KL
    problems: tuple[str, ...]
    dim: int
    divergence: str
    is_mean_field: bool
    method: str
    is_point_mass: bool
    support_remedy: str
    mix_up: Finding | None  # a slip in how the guide was set up or fitted, which explains the rest


def find(evidence: Evidence) -> list[Finding]:
    """Causes come before their symptoms, and larger faults before smaller."""
    symptoms = sorted(_symptoms(evidence), key=lambda pair: -pair[0])
    return [
        *filter(None, [evidence.mix_up]),
        *_support(evidence),
        *_straddling(evidence),
        *_missed_modes(evidence),
        *_convergence(evidence),
        *(_attributed(finding, evidence) for _, finding in symptoms),
        *_doubts(evidence),
    ]


def _attributed(finding: Finding, evidence: Evidence) -> Finding:
    if evidence.method == "nuts" or not evidence.problems:
        return finding
    message = finding.message.replace("the posterior's", "the local estimate")
    return Finding(finding.code, message.replace("posterior sds", "locally estimated sds"))


def _remedy(evidence: Evidence) -> str:
    if evidence.mix_up:
        return f"Mend {evidence.mix_up.code} first."
    if evidence.is_point_mass:
        return "A point estimate has no spread: use AutoNormal or a richer guide."
    lost_between = evidence.rows.get("lost_between_modes", pd.Series([0.0])).max()
    if _straddled(evidence) is not None or lost_between > 0.5:
        return _REMEDIES["modes"]
    causes = {name: value for name, value in evidence.kl.causes.items() if name in _REMEDIES}
    if evidence.divergence != "reverse" or ("shape" not in causes and not _unconverged(evidence)):
        causes.pop("optimization", None)
    largest = max(causes, key=causes.__getitem__, default="")
    if causes.get(largest, 0) <= 0 or (largest == "shape" and "optimization" not in causes):
        return "klm.repair looks for the simplest guide that passes."
    if largest == "factorization" and evidence.dim > DENSE_LIMIT:
        return _REMEDIES[largest].replace("Auto", "AutoLowRank")
    return _REMEDIES[largest]


def _failed(evidence: Evidence, name: str) -> np.ndarray:
    return evidence.judgement.failed.get(name, np.zeros(0, bool))


def _support(evidence: Evidence) -> Iterator[Finding]:
    check = evidence.judgement.checks["outside_support"]
    if check.value[0] > 0:
        yield Finding(
            "outside_support",
            f"{check.value[0]:.2%} of the guide's draws lie where the model has no density "
            f"({check.where[0]}), so its KL is infinite. {evidence.support_remedy}",
        )
    if overflow := evidence.judgement.checks.get("overflow"):
        yield Finding(
            "overflow",
            f"At {overflow.value[0]:.2%} of the guide's draws the model's arithmetic overflows or "
            "fails, so the ELBO and KL are unknown. Use lighter tails, or rescale the model.",
        )


def _straddled(evidence: Evidence) -> pd.Series | None:
    if evidence.axes.empty or evidence.judgement.verdict is not Verdict.UNRELIABLE:
        return None
    axis = evidence.axes.loc[evidence.axes["valley"].idxmax()]
    return axis if axis["valley"] > _STRADDLING_SHARE else None


def _straddling(evidence: Evidence) -> Iterator[Finding]:
    if (axis := _straddled(evidence)) is not None:
        yield Finding(
            "straddles_modes",
            f"{axis['valley']:.0%} of the guide lies in the valley between modes "
            f"{axis['first']:.0f} and {axis['second']:.0f}, where the posterior does not. Cover "
            "the modes separately: klm.repair builds a mixture guide.",
        )


def _missed_modes(evidence: Evidence) -> Iterator[Finding]:
    if not _failed(evidence, "missed_mass").any():
        return
    modes, check = evidence.modes, evidence.judgement.checks["missed_mass"]
    if (mode := captured_mode(modes)) is not None:
        mass = modes["posterior_mass"].iloc[mode]
        what = f"The guide sits on mode {mode} of {len(modes)}, which holds {mass:.0%} of the mass"
    else:
        worst = modes.loc[(modes["posterior_mass"] - modes["guide_mass"]).idxmax()]
        what = (
            f"The guide gives mode {worst.name} {worst['guide_mass']:.0%} where the posterior "
            f"has {worst['posterior_mass']:.0%}"
        )
    yield Finding(
        "missed_mode",
        f"{what}; it misses {with_error(check.value[0], check.se[0])}. {_REMEDIES['modes']}",
    )


def _unconverged(evidence: Evidence) -> bool:
    kl, gain = evidence.kl, evidence.kl.optimization
    if gain is None or evidence.divergence != "reverse":
        return False
    # Where the total is unknown, it is at least the sum of the known causes.
    total = kl.total or max(sum(kl.causes.values()), 0.003 * evidence.dim)
    noticeable = min(0.1 * total, 0.5 + 0.02 * evidence.dim)
    return gain > max(0.015 + 3 * (kl.errors or {})["optimization"], noticeable)


def _convergence(evidence: Evidence) -> Iterator[Finding]:
    if not (evidence.judgement.verdict or evidence.mix_up) and _unconverged(evidence):
        gain = evidence.kl.optimization
        yield Finding(
            "not_converged",
            f"SVI stopped {gain:,.2f} nats of ELBO short of this guide's own optimum. "
            + _REMEDIES["optimization"],
        )


def _symptoms(evidence: Evidence) -> Iterator[tuple[float, Finding]]:
    judgement, rows, remedy = evidence.judgement, evidence.rows, _remedy(evidence)

    def worst(name: str, among: np.ndarray) -> tuple[float, pd.Series, str]:
        index, others = judgement.worst(name, among), among.sum() - 1
        more = f" ({others:,} more of the {len(rows):,} rows too)" if others else ""
        return judgement.checks[name].severity[index], rows.iloc[index], more

    spread = _failed(evidence, "sd_ratio")
    for code, side in (("too_narrow", rows["spread"] < 1), ("too_wide", rows["spread"] > 1)):
        if (among := spread & side.to_numpy()).any():
            severity, row, more = worst("sd_ratio", among)
            measure = "95% width" if row["heavy_tailed"] else "sd"
            what = f"The {measure} of {row.name} is {row['spread']:.3g} times the posterior's{more}"
            why = _why_narrow(evidence, row) if code == "too_narrow" else ""
            yield severity, Finding(code, f"{what}{why}. {remedy}")
    if (shifted := _failed(evidence, "mean_shift")).any():
        severity, row, more = worst("mean_shift", shifted)
        centre = "median" if row["heavy_tailed"] else "mean"
        what = f"The {centre} of {row.name} is off by {row['shift']:+.3g} posterior sds{more}"
        yield severity, Finding("shifted", f"{what}. {remedy}")
    yield from _joint(evidence, remedy)
    yield from _joint_shift_and_shape(evidence, remedy)
    if _failed(evidence, "empty_space").any():
        share = judgement.checks["empty_space"].value[0]
        what = (
            f"Every marginal fits, but {share:.0%} of the guide lies where the posterior is empty"
        )
        yield 1.0, Finding("wrong_shape", f"{what}, as inside a ring. {_REMEDIES['shape']}")
    explained = _failed(evidence, "missed_mass").any() or _straddled(evidence) is not None
    if (misshapen := _failed(evidence, "kolmogorov") & ~spread & ~shifted).any():
        severity, row, more = worst("kolmogorov", misshapen)
        what = (
            f"{row.name} has about the right mean and sd, but its distribution function is off by"
        )
        yield severity, Finding("wrong_shape", f"{what} {row['kolmogorov']:.2f}{more}. {remedy}")
    elif _failed(evidence, "between_modes").any() and not explained:
        check, index = judgement.checks["between_modes"], judgement.worst("between_modes")
        what = f"On the axis between {check.where[index]}, the distribution function is off by"
        yield 1.0, Finding("wrong_shape", f"{what} {check.value[index]:.2f}. {remedy}")


def _why_narrow(evidence: Evidence, row: pd.Series) -> str:
    if row["heavy_tailed"]:
        return ""
    share = "over 99%" if row["variance_ratio"] < 0.01 else f"{1 - row['variance_ratio']:.0%}"
    lost = f": {share} of its variance is lost"
    if row.get("lost_between_modes", 0) > 0.05:
        between = min(row["lost_between_modes"], 1 - row["variance_ratio"])
        within = 1 - row["variance_ratio"] - between
        return f"{lost}, {between:.0%} between modes and {within:.0%} within"
    if evidence.is_mean_field and row.get("mean_field_sd_ratio", 1) < 0.9:
        return (
            f"{lost}. Mean-field theory predicts {row['mean_field_sd_ratio']:.2g}, as it "
            f"correlates with {row['correlated_with']} at {row['correlation']:.2f}"
        )
    return lost


def _joint(evidence: Evidence, remedy: str) -> Iterator[tuple[float, Finding]]:
    judgement = evidence.judgement
    failed = _failed(evidence, "joint_sd_ratio")
    if not failed.any() or (evidence.dim == 1 and judgement.failed["sd_ratio"].any()):
        return
    check = judgement.checks["joint_sd_ratio"]
    for code, side in (
        ("too_narrow_jointly", check.value < 0),
        ("too_wide_jointly", check.value > 0),
    ):
        if (failed & side).any():
            index = judgement.worst("joint_sd_ratio", failed & side)
            ratio = check.natural(check.value[index])
            message = f"Along {check.where[index]}, the sd is {ratio:.3g} times the posterior's."
            # Too wide only blurs a combination, so it ranks after anything too narrow.
            yield (
                check.severity[index] * (1 if ratio < 1 else 0.1),
                Finding(code, f"{message} {remedy}"),
            )


def _joint_shift_and_shape(evidence: Evidence, remedy: str) -> Iterator[tuple[float, Finding]]:
    judgement = evidence.judgement
    for name in ("joint_shift", "joint_shape", "kl"):
        if not _failed(evidence, name).any():
            continue
        check, index = judgement.checks[name], judgement.worst(name)
        value, where = check.value[index], check.where[index]
        amount = with_error(value, check.se[index])
        if name == "joint_shape":
            what = (
                f"Every marginal fits, but the joint shape of {where} does not: the total "
                f"variation distance is at least {amount}. {_REMEDIES['shape']}"
            )
            yield check.severity[index], Finding("wrong_shape", what)
        elif name == "kl":
            what = (
                f"Every other check passes, but the KL of {amount} is over the {check.high:.2f}"
                f" that their limits allow, so the guide is wrong in some other way. {remedy}"
            )
            yield check.severity[index], Finding("unexplained_kl", what)
        elif not _row_shift_explains(evidence, value):
            what = f"Along {where}, the mean is off by {amount} posterior sds. {remedy}"
            yield check.severity[index], Finding("shifted_jointly", what)


def _row_shift_explains(evidence: Evidence, joint: float) -> bool:
    shifted = evidence.rows["shift"][_failed(evidence, "mean_shift")]
    return bool(_failed(evidence, "missed_mass").any() or joint < 2 * shifted.abs().max())


def _doubts(evidence: Evidence) -> Iterator[Finding]:
    judgement = evidence.judgement
    if evidence.problems and evidence.method == "local":
        yield Finding(
            "reference_unreliable",
            f"The local estimates are unconfirmed: {'; '.join(evidence.problems)}. They share a "
            "guide's blind spots, so only reference='nuts' can vouch for this one.",
        )
    elif evidence.problems:
        yield Finding(
            "reference_unreliable",
            f"The reference cannot vouch for a guide: {'; '.join(evidence.problems)}. "
            "Reparameterise (non-centre any hierarchy), or give nuts_reference a larger budget.",
        )
    elif judgement.verdict is Verdict.INCONCLUSIVE:
        for name, check in judgement.checks.items():
            if (
                undecided := ~judgement.passed[name] & ~np.asarray(check.excused | check.doubted)
            ).any():
                index = judgement.worst(name, undecided)
                value = check.natural(check.value[index])
                error = check.se[index] * (value if check.is_ratio else 1)
                state = f"is {value:.3g} ± {error:.2g}, too near its limit to call"
                state = (
                    state if np.isfinite(value + error) else "cannot be measured from these draws"
                )
                yield Finding(
                    "undecided",
                    f"{_CHECK_NAMES[name].capitalize()} {check.where[index]} {state}. Judge "
                    "whether that matters to you, and set tolerances or var_names to match.",
                )
                break
    if len(heavy := evidence.rows.index[evidence.rows["heavy_tailed"]]):
        more = f" and {len(heavy) - 1:,} more" if len(heavy) > 1 else ""
        yield Finding(
            "heavy_tails",
            f"The posterior of {heavy[0]}{more} has tails too heavy for an sd, so the median and "
            "the central 95% width are judged instead.",
        )
