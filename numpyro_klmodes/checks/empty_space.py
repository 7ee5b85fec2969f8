"""Guide mass where the posterior is empty, which inside a ring or shell no marginal shows."""

from collections.abc import Iterator

import numpy as np

from .. import effort
from ..gaussian.moments import match_moments
from .base import Check, Context, Fault, Measurement
from .pairing import Pairing

_DEPTH, _TAIL = 2.0, 0.005  # nats below the density that all but this share exceed
_NOTABLE_SHARE = 0.02  # far under any limit, so not worth a second look


def _measure(pair: Pairing) -> Measurement | None:
    """A notable share is measured again with the errors in mean and covariance taken out.

    The other checks allow small ones, which in many dimensions lower the density a lot.
    """
    posterior, density, labels = pair.posterior, pair.posterior.density, pair.guide.design.labels
    if not pair.is_whole or posterior.solved is not None or labels is None:
        return None
    z, count = posterior.assign(pair.draws.z[pair.usable]).z, effort.VOID_DRAWS(density)
    reference = posterior.z[:: max(len(posterior.z) // count, 1)]
    floor = np.quantile(density.log_density(reference), _TAIL) - _DEPTH
    share = np.mean(density.log_density(some := z[:count].copy()) < floor)
    if share > _NOTABLE_SHARE:
        for mode in np.unique(labels[:count]):
            ours, theirs = z[labels == mode], posterior.z[posterior.labels == mode]
            own = labels[:count] == mode
            some[own] = match_moments(some[own], ours, theirs, posterior.modes[mode].frame)
        share = min(share, np.mean(density.log_density(some) < floor))
    se, limit = np.sqrt(share * (1 - share) / len(some)), pair.tolerances.kolmogorov
    return Measurement.of(share, se, "the guide", limit)


def _explain(found: Measurement, context: Context) -> Iterator[Fault]:
    yield Fault(
        "wrong_shape",
        f"Every marginal fits, but {found.value[0]:.0%} of the guide lies where the posterior is "
        f"empty, as inside a ring. {context.remedies['shape']}",
    )


EMPTY_SPACE = Check("empty_space", "The share in empty space of", _measure, _explain)
