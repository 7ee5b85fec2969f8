"""Guide draws with no finite density: beyond a bound, or where the model's arithmetic fails."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..model.walls import overflow_share
from .base import Check, Context, Fault, Measurement
from .pairing import Pairing

_LIKELIHOOD = "the likelihood or a factor"


class _Shares(NamedTuple):
    at_site: float
    in_likelihood: float
    overflowing: float
    draws: int  # behind them


def _shares(pair: Pairing) -> _Shares:
    draws, count, (landmarks, heights) = pair.draws, len(pair.log_weights), pair.posterior.landmarks
    inside, finite = draws.inside.all(axis=1), np.isfinite(draws.z).all(axis=1)
    walled = draws.z[:count][finite[:count] & ~np.isfinite(pair.log_weights)]
    share, anchor = len(walled) / count, landmarks[heights.argmax()]
    failed = share and share * overflow_share(pair.posterior.density, anchor, walled)
    size = count if share else len(draws.z)
    return _Shares((~inside).mean(), share - failed, np.mean(inside & ~finite) + failed, size)


def _limited(pair: Pairing, share: float, size: int, where: str) -> Measurement:
    se = np.sqrt(share * max(1 - share, 0) / size)
    return Measurement.of(share, se, where, pair.tolerances.outside_support, doubted=False)


def _outside(pair: Pairing) -> Measurement:
    at_site, in_likelihood, _, size = pair.once(_shares)
    site = list(pair.posterior.values)[pair.draws.inside.sum(axis=0).argmin()]
    where = site if at_site > in_likelihood else _LIKELIHOOD if in_likelihood else "any site"
    return _limited(pair, at_site + in_likelihood, size, where)


def _overflow(pair: Pairing) -> Measurement | None:
    _, _, share, size = pair.once(_shares)
    return _limited(pair, share, size, "the guide") if share else None


def _explain_outside(found: Measurement, context: Context) -> Iterator[Fault]:
    share, _, where, *_ = found.worst()
    if where == _LIKELIHOOD:
        remedy = "Give the bound to the prior as its support, so that guides can respect it."
    elif where in context.frozen_sites:
        remedy = "Autoguides freeze a bound that depends on another latent or on the data. "
        remedy += context.remedies["bounds"]
    else:
        remedy = (
            "The guide's distribution there has a wider support than the model's: transform it "
            "with biject_to(support), as a LogNormal does for a positive site."
        )
    if share > 0:
        what = f"{share:.2%} of the guide's draws lie where the model has no density ({where})"
        yield Fault("outside_support", f"{what}, so its KL is infinite. {remedy}", is_cause=True)


def _explain_overflow(found: Measurement, context: Context) -> Iterator[Fault]:
    yield Fault(
        "overflow",
        f"At {found.value[0]:.2%} of the guide's draws the model's arithmetic overflows or fails, "
        "so the ELBO and KL are unknown. Use lighter tails, or rescale the model.",
        is_cause=True,
    )


# Even a share within the limit is worth a finding, since it takes away the KL.
OUTSIDE_SUPPORT = Check(
    "outside_support", "The share outside the support of", _outside, _explain_outside, True
)
OVERFLOW = Check(
    "overflow", "The share of overflowing draws of", _overflow, _explain_overflow, True
)
