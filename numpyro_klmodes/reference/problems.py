"""Reasons not to rely on a reference. Those here are shared; a method may add its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Problem:
    """A code with its one message; calling it fills in the values."""

    code: str
    template: str
    values: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, **values: Any) -> Problem:
        return replace(self, values={**self.values, **values})

    def __str__(self) -> str:
        return self.template.format(**self.values)


IMPROPER = Problem(
    "improper_posterior",
    "the posterior looks improper: it does not fall off along {sites}; add a proper prior there",
)
CUT_OFF = Problem(
    "numerical_failure",
    "the log density is NaN or overflows right next to the draws, which cuts off an unknown part "
    "of the posterior; run in float64, with numpyro.enable_x64() at the start, add jitter to a "
    "covariance or steps to a solver, or, if that is a bound, give it to the prior as its support",
)
SEARCH_UNFINISHED = Problem(
    "search_unfinished", "the mode search stopped early, while new modes were still appearing"
)
LOW_ESS = Problem(
    "low_ess",
    "{sampler} fell short (ESS {ess:,.0f} of the {needed:,.0f} needed)",
    {"sampler": "NUTS"},
)
DIVERGENCES = Problem(
    "divergences",
    "1 in {period:,.0f} {sampler} transitions diverged, as they do in a funnel",
    {"sampler": "NUTS"},
)
MAX_DIVERGENCE_RATE = 2e-3  # twice that at which tuning acts, so that luck seldom decides
