"""From estimates with errors to verdicts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from ..results.verdicts import Tolerances, Verdict

_FALSE_ALARM_RATE = 0.002  # over all the estimates in one report


@dataclass(frozen=True)
class Check:
    """Estimates that should lie between two limits. Ratios are held as logarithms."""

    value: np.ndarray
    se: np.ndarray
    low: float
    high: float
    where: np.ndarray
    is_ratio: bool = False
    doubted: np.ndarray | bool = False  # the reference may be wrong here
    excused: np.ndarray | bool = False  # the estimate has no meaning here

    @property
    def passed(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            inside = (self.value - 2 * self.se >= self.low) & (
                self.value + 2 * self.se <= self.high
            )
        return inside & ~np.asarray(self.doubted) & ~np.asarray(self.excused)

    def failed(self, num_estimates: int) -> np.ndarray:
        """Outside beyond error. Against a doubtful reference, only what is plainly outside."""
        margin = np.where(self.doubted, 2, 1)
        # A stuck sampler is too narrow, which makes a right guide look too wide.
        high = self.high * np.where(np.logical_and(self.doubted, self.is_ratio), 4, margin)
        with np.errstate(invalid="ignore"):
            reach = margin * self.se * -special.ndtri(_FALSE_ALARM_RATE / num_estimates)
            outside = (self.value + reach < margin * self.low) | (self.value - reach > high)
        return outside & ~np.asarray(self.excused)

    @property
    def severity(self) -> np.ndarray:
        """1 at the limit."""
        return np.nan_to_num(np.maximum(self.value / self.low, self.value / self.high), nan=0.0)

    def natural(self, value: float) -> float:
        return float(np.exp(value) if self.is_ratio else value)


def ratio_check(table: pd.DataFrame, limits: tuple[float, float], **flags: object) -> Check:
    with np.errstate(divide="ignore"):
        value = np.log(table["spread"].to_numpy())
    low, high = np.log(limits)
    se = table["log_spread_se"].to_numpy()
    return Check(value, se, low, high, table.index.to_numpy(), True, **flags)  # type: ignore[arg-type]


def share_check(value: object, se: object, limit: float, where: object, **flags: object) -> Check:
    value, se, where = (np.atleast_1d(np.asarray(item)) for item in (value, se, where))
    return Check(value, se, -np.inf, limit, where, **flags)  # type: ignore[arg-type]


def row_checks(rows: pd.DataFrame, tolerances: Tolerances, **flags: object) -> dict[str, Check]:
    limit = tolerances.mean_shift
    shift = rows["shift"].to_numpy(), rows["shift_se"].to_numpy()
    distance = rows["kolmogorov"], rows["kolmogorov_se"]
    return {
        "sd_ratio": ratio_check(rows, tolerances.sd_ratio, **flags),
        "mean_shift": Check(*shift, -limit, limit, rows.index.to_numpy(), **flags),  # type: ignore[arg-type]
        "kolmogorov": share_check(*distance, tolerances.kolmogorov, rows.index, **flags),
    }


def _verdicts(passed: np.ndarray, failed: np.ndarray) -> np.ndarray:
    undecided = np.where(passed, Verdict.TRUSTWORTHY, Verdict.INCONCLUSIVE)
    return np.where(failed, Verdict.UNRELIABLE, undecided)


class Judgement:
    """Checks judged together, so that the number of estimates is allowed for."""

    def __init__(self, checks: dict[str, Check]) -> None:
        self.checks = checks
        count = sum(len(check.value) for check in checks.values())
        self.failed = {name: check.failed(count) for name, check in checks.items()}
        self.passed = {name: check.passed for name, check in checks.items()}

    def _verdict_of(self, *names: str) -> Verdict:
        passed = np.array(all(self.passed[name].all() for name in names))
        return Verdict(_verdicts(passed, np.array(any(self.failed[n].any() for n in names))).item())

    @property
    def verdict(self) -> Verdict:
        return self._verdict_of(*self.checks)

    @property
    def more_draws_could_decide(self) -> bool:
        return self.verdict is Verdict.INCONCLUSIVE and any(
            np.any(~self.passed[name] & np.isfinite(check.value) & ~np.asarray(check.excused))
            for name, check in self.checks.items()
        )

    def row_verdicts(self) -> np.ndarray:
        names = "sd_ratio", "mean_shift", "kolmogorov"
        passed = np.all([self.passed[name] for name in names], axis=0)
        return _verdicts(passed, np.any([self.failed[name] for name in names], axis=0))

    def worst(self, name: str, among: np.ndarray | None = None) -> int:
        """The index of the worst estimate: failed before undecided before passed."""
        keys = [self.checks[name].severity, ~self.passed[name], self.failed[name]]
        return int(np.lexsort(keys if among is None else [*keys, among])[-1])

    def table(self) -> pd.DataFrame:
        rows = {}
        for name, check in self.checks.items():
            index = self.worst(name)
            value = check.natural(check.value[index])
            rows[name] = {
                "value": value,
                "se": float(check.se[index]) * (value if check.is_ratio else 1),
                "where": str(check.where[index]),
                "low": check.natural(check.low),
                "high": check.natural(check.high),
                "verdict": str(self._verdict_of(name)),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("check")


def public_rows(rows: pd.DataFrame, judgement: Judgement) -> pd.DataFrame:
    private = ["spread", "log_spread_se", "shift", "shift_se", "mode_contrast"]
    return rows.drop(columns=private, errors="ignore").assign(verdict=judgement.row_verdicts())
