"""The ELBO that a Gaussian guide gains by converging, and then by having every correlation."""

from dataclasses import dataclass, field

import numpy as np

from .. import effort
from ..montecarlo import Estimate, mean_of
from .converge import converge
from .curvature import gain_left
from .fit import Target
from .noise import noise_batches
from .storage import Dense, Diagonal, Gaussian, LowRank

_LEFT_OVER = 0.15  # of the factorization, as a share or in nats, that low rank may leave out


@dataclass(frozen=True)
class Walk:
    """From a guide towards the posterior, one cause of the KL at a time."""

    elbo: Estimate
    end_elbo: Estimate
    end_draws: np.ndarray
    gains: dict[str, Estimate] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why a step has no gain
    is_mean_field: bool = False


class StandIn:
    """A `Target` for a costly posterior that is known to be this Gaussian."""

    work = 1e30  # so that it gets the fewest draws, on which matched ones are exact

    def __init__(self, gaussian: Gaussian) -> None:
        self.dim, self._gaussian = gaussian.dim, gaussian

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return self._gaussian.log_density(z)

    def with_gradients(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.log_density(z), self._gaussian.score(z)


def elbos_of(target: Target, gaussian: Gaussian, batches: list[np.ndarray]) -> np.ndarray:
    log_p = target.log_density(gaussian.colour(np.concatenate(batches)))
    return log_p.reshape(len(batches), -1).mean(axis=1) + gaussian.entropy


def walk_gaussian(
    target: Target,
    rng: np.random.Generator,
    guide: Gaussian,
    rank: int | None,
    steps: tuple[str, ...] = ("optimization", "factorization"),
) -> Walk:
    batches = noise_batches(target, rng)  # shared, so that noise cancels in each gain
    first = elbos = elbos_of(target, guide, batches)
    current, gains, skipped = guide, dict[str, Estimate](), dict[str, str]()
    for step in steps:
        is_full = isinstance(current, Dense) and rank is None
        if step == "factorization" and (is_full or target.dim == 1):
            gains[step] = Estimate(0.0, 0.0)
            continue
        if step == "factorization":
            current, rank = current.correlated(), None
        better = converge(target, rng, current, rank, draws=effort.ELBO_DRAWS).gaussian
        after = elbos_of(target, better, batches)
        gains[step] = mean_of(after - elbos)
        if gains[step].value > 0:
            current, elbos = better, after
        else:  # already there, as far as these draws can tell
            gains[step] = Estimate(0.0, gains[step].se)
    if isinstance(current, LowRank) and "factorization" in steps:
        found = gains["factorization"]
        left = gain_left(target.with_gradients, current, rng)
        gains["factorization"] = Estimate(found.value, float(np.hypot(found.se, left)))
        if not left < max(_LEFT_OVER * found.value, _LEFT_OVER):
            del gains["factorization"]
            skipped["factorization"] = skipped["shape"] = (
                f"low-rank correlations explain {found.value:,.2f} nats; the others need a full "
                f"covariance, which is not built above {effort.DENSE_LIMIT} dimensions"
            )
    end = current.sample(rng, effort.END_DRAWS(target))
    return Walk(mean_of(first), mean_of(elbos), end, gains, skipped, isinstance(guide, Diagonal))
