"""What a check is, and how estimates with errors become a verdict."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from ..results.verdicts import Verdict
from .pairing import Pairing

_FALSE_ALARM_RATE = 0.002  # over all the estimates in one report
_NO_REPAIR = "Use the draws in report.reference instead, or reparameterise the model."
REMEDIES = {  # for each cause of the KL, and for what is none of them
    "optimization": "Train longer, or refit with klm.fit, which runs to convergence.",
    "factorization": "Use a guide with correlations, such as {correlated_family}.",
    "modes": "Cover every mode with a mixture guide: klm.repair builds one.",
    "stray": "klm.repair starts again from the modes that hold the mass.",
    "units": "klm.repair builds a guide with a mixture for each unit.",
    "shape": "The posterior is not Gaussian: klm.repair fits a guide to its shape.",
    "hierarchy": "Use klm.AutoHierarchical, or let klm.repair fit a guide to the draws.",
    "bounds": "The guides of klm.repair recompute it for every draw.",
    "unknown": "klm.repair looks for the simplest guide that passes.",
}
REMEDIES_AFTER_REPAIR = dict.fromkeys(REMEDIES, _NO_REPAIR)  # which has tried them all


class Check(NamedTuple):
    name: str  # of its row in `Report.checks`
    subject: str  # what it measures, as the start of a sentence that goes on with the place
    measure: Callable[[Pairing], Measurement | None]  # None where it does not apply
    explain: Callable[[Measurement, Context], Iterator[Fault]]
    explains_a_pass: bool = False  # or else only a failure

    def run(self, pair: Pairing) -> Measurement | None:
        """Unless the check knows better, any doubt on any row keeps it from passing."""
        if (found := self.measure(pair)) is None or found.doubted is not None:
            return found
        return replace(found, doubted=pair.doubted or bool(np.any(pair.excused)))


class Fault(NamedTuple):
    """A finding in the making: what, where, and what to do."""

    code: str
    message: str
    severity: float = 1.0
    is_cause: bool = False  # those come before all symptoms


class Context(NamedTuple):
    """What else is known when a measurement is put into words."""

    pair: Pairing
    judgement: Judgement
    remedy: str  # for the largest cause of the KL
    remedies: Mapping[str, str] = REMEDIES
    is_mean_field: bool = False
    frozen_sites: Collection[str] = ()  # whose support an autoguide fixed at its first call

    @property
    def theirs(self) -> str:
        return "the local estimate" if self.pair.posterior.is_unconfirmed else "the posterior's"

    @property
    def sds(self) -> str:
        return "locally estimated sds" if self.pair.posterior.is_unconfirmed else "posterior sds"


@dataclass(frozen=True)
class Measurement:
    """Estimates that should lie between two limits. Ratios are held as logarithms."""

    value: np.ndarray
    se: np.ndarray
    where: np.ndarray
    high: float
    low: float = -np.inf
    is_ratio: bool = False
    doubted: bool | None = None  # the reference may be wrong; left out, `Check.run` decides
    excused: np.ndarray | bool = False  # the estimate has no meaning here
    details: Any = None  # for the check's own use
    spare_share: float = 0.0  # of its estimates; those with one share the allowance
    num_estimates: int = 1  # in the whole report

    @classmethod
    def of(cls, value: Any, se: Any, where: Any, high: float, **options: Any) -> Self:
        """From numbers or sequences."""
        value, se, where = (np.atleast_1d(np.asarray(item)) for item in (value, se, where))
        return cls(value, se, where, high, **options)

    @cached_property
    def passed(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            least, most = self.value - 2 * self.se, self.value + 2 * self.se
        inside = (least >= self.low) & (most <= self.high)
        return inside & ~np.asarray(self.excused | bool(self.doubted))

    @cached_property
    def failed(self) -> np.ndarray:
        """Outside beyond error. Against a doubtful reference, only what is plainly outside."""
        margin = 2 if self.doubted else 1
        # A stuck sampler is too narrow, which makes a right guide look too wide.
        high = self.high * (4 if self.doubted and self.is_ratio else margin)
        with np.errstate(invalid="ignore"):
            reach = margin * self.se * -special.ndtri(_FALSE_ALARM_RATE / self.num_estimates)
            outside = (self.value + reach < margin * self.low) | (self.value - reach > high)
        return outside & ~np.asarray(self.excused)

    @property
    def is_open(self) -> np.ndarray:
        return ~self.passed & ~np.asarray(self.excused)

    @cached_property
    def severity(self) -> np.ndarray:
        """1 at the limit."""
        return np.nan_to_num(np.maximum(self.value / self.low, self.value / self.high), nan=0.0)

    def worst(self, among: np.ndarray | None = None) -> Entry:
        """Failed before undecided before passed."""
        keys = [self.severity, ~self.passed, self.failed]
        index = int(np.lexsort(keys if among is None else [*keys, among])[-1])
        value = self.natural(self.value[index])
        se = float(self.se[index]) * (value if self.is_ratio else 1)
        return Entry(value, se, str(self.where[index]), self.severity[index], index)

    def natural(self, value: float) -> float:
        return float(np.exp(value) if self.is_ratio else value)


class Entry(NamedTuple):
    """One of a measurement's estimates, on its natural scale."""

    value: float
    se: float
    where: str
    severity: float
    position: int


def verdicts(passed: Any, failed: Any) -> np.ndarray:
    undecided = np.where(passed, Verdict.TRUSTWORTHY, Verdict.INCONCLUSIVE)
    return np.where(failed, Verdict.UNRELIABLE, undecided)


class Judgement(dict[str, Measurement]):
    """Measurements by check, judged together so that the number of estimates is allowed for."""

    def __init__(self, found: Iterable[tuple[Check, Measurement]]) -> None:
        found = list(found)
        count = sum(len(measurement.value) for _, measurement in found)
        super().__init__({check.name: replace(each, num_estimates=count) for check, each in found})
        self.checks = {check.name: check for check, _ in found}
        self._spared = {name: self._spared_in(each) for name, each in self.items()}

    def _spared_in(self, found: Measurement) -> np.ndarray:
        """The rows that the user lets off: those that fail any of their checks come first."""
        spared = np.zeros(len(found.value), bool)
        if count := int(found.spare_share * len(spared)):
            alike = [
                m for m in self.values() if m.spare_share and np.array_equal(m.where, found.where)
            ]
            keys = (
                np.max([getattr(m, key) for m in alike], 0)
                for key in ("severity", "is_open", "failed")
            )
            spared[np.lexsort(list(keys))[-count:]] = not found.doubted
        return spared

    def has_failed(self, name: str) -> bool:
        return name in self and bool((self[name].failed & ~self._spared[name]).any())

    def _verdict_of(self, *names: str) -> Verdict:
        passed = all((self[name].passed | self._spared[name]).all() for name in names)
        return Verdict(verdicts(passed, any(map(self.has_failed, names))).item())

    @property
    def verdict(self) -> Verdict:
        return self._verdict_of(*self)

    @property
    def more_draws_could_decide(self) -> bool:
        return self.verdict is Verdict.INCONCLUSIVE and any(
            np.any(each.is_open & np.isfinite(each.value)) for each in self.values()
        )

    def table(self) -> pd.DataFrame:
        rows = {
            name: (*m.worst()[:3], m.natural(m.low), m.natural(m.high), str(self._verdict_of(name)))
            for name, m in self.items()
        }
        columns = ["value", "se", "where", "low", "high", "verdict"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("check")
