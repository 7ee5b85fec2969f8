"""The three checks on every row: its sd, its mean and its distribution function."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..results.report import as_judged
from ..results.verdicts import Tolerances
from .base import Check, Context, Entry, Fault, Judgement, Measurement, verdicts
from .marginals import PRIVATE_COLUMNS
from .pairing import Pairing


class Rows(NamedTuple):
    """All that these checks need of a `Pairing`, for draws that come with no model."""

    rows: pd.DataFrame
    tolerances: Tolerances
    doubted: bool
    excused: np.ndarray | bool = False


def ratios_of(rows: pd.DataFrame, limits: tuple[float, float], **options: Any) -> Measurement:
    rows, (low, high) = as_judged(rows), np.log(limits)
    with np.errstate(divide="ignore"):
        value, se = np.log(rows["sd_ratio"]), rows["log_sd_ratio_se"]
    return Measurement.of(value, se, rows.index, high, low=low, is_ratio=True, **options)


def _flags(pair: Pairing | Rows) -> dict[str, Any]:
    share = pair.tolerances.share_of_rows
    return {"doubted": pair.doubted, "excused": pair.excused, "spare_share": share}


def _sd_ratio(pair: Pairing | Rows) -> Measurement:
    return ratios_of(pair.rows, pair.tolerances.sd_ratio, **_flags(pair))


def _mean_shift(pair: Pairing | Rows) -> Measurement:
    rows, limit = as_judged(pair.rows), pair.tolerances.mean_shift
    shift = rows["mean_shift"], rows["mean_shift_se"]
    return Measurement.of(*shift, rows.index, limit, low=-limit, **_flags(pair))


def _kolmogorov(pair: Pairing | Rows) -> Measurement:
    distance = pair.rows["kolmogorov"], pair.rows["kolmogorov_se"]
    return Measurement.of(*distance, pair.rows.index, pair.tolerances.kolmogorov, **_flags(pair))


def _worst(found: Measurement, among: np.ndarray, context: Context) -> tuple[Entry, pd.Series, str]:
    worst, rows, others = found.worst(among), context.pair.rows, among.sum() - 1
    more = f" ({others:,} more of the {len(rows):,} rows too)" if others else ""
    return worst, rows.iloc[worst.position], more


def _explain_sd(found: Measurement, context: Context) -> Iterator[Fault]:
    for code, side in (("too_narrow", found.value < 0), ("too_wide", found.value > 0)):
        if (among := found.failed & side).any():
            worst, row, more = _worst(found, among, context)
            measure = "95% width" if row["heavy_tailed"] else "sd"
            what = f"The {measure} of {worst.where} is {worst.value:.3g} times {context.theirs}"
            why = "" if row["heavy_tailed"] or worst.value > 1 else _why_narrow(row, context)
            yield Fault(code, f"{what}{more}{why}. {context.remedy}", worst.severity)


def _why_narrow(row: pd.Series, context: Context) -> str:
    share = "over 99%" if row["variance_ratio"] < 0.01 else f"{1 - row['variance_ratio']:.0%}"
    lost = f": {share} of its variance is lost"
    if row.get("lost_between_modes", 0) > 0.05:
        between = min(row["lost_between_modes"], 1 - row["variance_ratio"])
        within = 1 - row["variance_ratio"] - between
        return f"{lost}, {between:.0%} between modes and {within:.0%} within"
    if context.is_mean_field and row.get("mean_field_sd_ratio", 1) < 0.9:
        return (
            f"{lost}. Mean-field theory predicts {row['mean_field_sd_ratio']:.2g}, as it "
            f"correlates with {row['correlated_with']} at {row['correlation']:.2f}"
        )
    return lost


def _explain_shift(found: Measurement, context: Context) -> Iterator[Fault]:
    worst, row, more = _worst(found, found.failed, context)
    centre = "trimmed mean" if row["heavy_tailed"] else "mean"
    what = f"The {centre} of {worst.where} is off by {worst.value:+.3g} {context.sds}{more}"
    yield Fault("shifted", f"{what}. {context.remedy}", worst.severity)


def misshapen(judgement: Judgement) -> np.ndarray:
    """The rows that are wrong in shape alone."""
    spread, shift, distance = (judgement[check.name].failed for check in ROW_CHECKS)
    return distance & ~spread & ~shift


def _explain_shape(found: Measurement, context: Context) -> Iterator[Fault]:
    if (among := misshapen(context.judgement)).any():
        worst, _, more = _worst(found, among, context)
        yield Fault(
            "wrong_shape",
            f"{worst.where} has about the right mean and sd, but its distribution function is off "
            f"by {worst.value:.2f}{more}. {context.remedy}",
            worst.severity,
        )


ROW_CHECKS = (
    Check("sd_ratio", "The sd ratio of", _sd_ratio, _explain_sd),
    Check("mean_shift", "The mean shift of", _mean_shift, _explain_shift),
    Check("kolmogorov", "The Kolmogorov distance of", _kolmogorov, _explain_shape),
)


def with_verdicts(rows: pd.DataFrame, judgement: Judgement) -> pd.DataFrame:
    """As users see them."""
    found = [judgement[check.name] for check in ROW_CHECKS]
    passed, failed = np.all([m.passed for m in found], 0), np.any([m.failed for m in found], 0)
    public = rows.drop(columns=PRIVATE_COLUMNS, errors="ignore")
    return public.assign(verdict=verdicts(passed, failed))


def measure_rows(rows: Rows) -> list[Measurement]:
    return [measure(rows) for measure in (_sd_ratio, _mean_shift, _kolmogorov)]


def judge_rows(rows: Rows) -> pd.DataFrame:
    return with_verdicts(rows.rows, Judgement(zip(ROW_CHECKS, measure_rows(rows), strict=True)))
