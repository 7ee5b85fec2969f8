"""The walk from a guide towards the posterior, and the ELBO that each step gains."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..numerics.curvature import gain_left
from ..numerics.gaussian import DENSE_LIMIT, Gaussian
from ..posterior.target import Target
from .draws import (
    Estimate,
    GuideDraws,
    GuideSampler,
    gaussian_elbos,
    log_weights,
    mean_of,
    noise_batches,
)
from .polish import converge
from .settle import settle
from .svi import ManyStarts, elbo_loss, stacked

_END_DRAWS = 8000
_RETRAINING_STEPS = 6000
_WORTH_SPLITTING = 0.03  # nats
_LEFT_OVER = 0.15  # of the factorization, as a share or in nats, that low rank may leave out


@dataclass(frozen=True)
class Walk:
    elbo: Estimate
    end_elbo: Estimate
    end_draws: np.ndarray
    gains: dict[str, Estimate] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why a step has no gain
    is_mean_field: bool = False


class _GaussianTarget(Target):
    """Stands in for a costly posterior that is known to be this Gaussian."""

    def __init__(self, gaussian: Gaussian) -> None:
        self.dim, self._gaussian = gaussian.dim, gaussian

    def affordable(self, work: float, least: int, most: int) -> int:
        return least  # matched draws are exact here

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return self._gaussian.log_density(z)

    def with_gradients(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.log_density(z), self._gaussian.score(z)


def walk_to_gaussian(
    rng: np.random.Generator,
    guide: Gaussian,
    rank: int | None,
    posterior: Gaussian,
    draws: GuideDraws,
    log_weights: np.ndarray,
) -> Walk:
    """The walk on a Gaussian stand-in, with the ELBO corrected by the real density."""
    walk, count = walk_gaussian(_GaussianTarget(posterior), rng, guide, rank), len(log_weights)
    offset = mean_of(log_weights + draws.log_q[:count] - posterior.log_density(draws.z[:count]))
    first, last = (Estimate(e.value + offset.value, offset.se) for e in (walk.elbo, walk.end_elbo))
    return replace(walk, elbo=first, end_elbo=last)


def walk_gaussian(
    target: Target, rng: np.random.Generator, guide: Gaussian, rank: int | None
) -> Walk:
    batches = noise_batches(target, rng)  # shared, so that noise cancels in each gain
    first = elbos = gaussian_elbos(target, guide, batches)
    current, gains, skipped = guide, dict[str, Estimate](), dict[str, str]()
    for step in ("optimization", "factorization"):
        is_full = current.is_dense and rank is None
        if step == "factorization" and (is_full or target.dim == 1):
            gains[step] = Estimate(0.0, 0.0)
            continue
        if step == "factorization":
            current, rank = current.correlated(), None
        better = converge(target, rng, current, rank, for_elbo_only=True).gaussian
        after = gaussian_elbos(target, better, batches)
        gains[step] = mean_of(after - elbos)
        if gains[step].value > 0:
            current, elbos = better, after
        else:  # already there, as far as these draws can tell
            gains[step] = Estimate(0.0, gains[step].se)
    if current.is_low_rank:
        found = gains["factorization"]
        left = gain_left(target.with_gradients, current, rng)
        gains["factorization"] = Estimate(found.value, float(np.hypot(found.se, left)))
        if not left < max(_LEFT_OVER * found.value, _LEFT_OVER):
            del gains["factorization"]
            skipped["factorization"] = skipped["shape"] = (
                f"low-rank correlations explain {found.value:,.2f} nats; the others need a full "
                f"covariance, which is not built above {DENSE_LIMIT} dimensions"
            )
    end = current.sample(rng, min(_END_DRAWS, 2**22 // target.dim))
    return Walk(mean_of(first), mean_of(elbos), end, gains, skipped, guide.is_diagonal)


def walk_other(
    sampler: GuideSampler,
    rng: np.random.Generator,
    params: Mapping,
    draws: GuideDraws,
    elbo: Estimate,
    log_evidence: float,
    *,
    why_not_retrain: str | None,
    progress_bar: bool,
) -> Walk:
    """For any guide with a density, the optimum of its family is where more SVI leads."""
    target, flat = sampler.target, sampler.flat
    skipped = {"factorization": "the guide is not a Gaussian in the model's coordinates"}
    if log_evidence - elbo.value < _WORTH_SPLITTING:
        why_not_retrain = "the total is too small to split"
    elif not flat.param_types or flat.param_types.keys() & target.model.fixed:
        why_not_retrain = "the guide has no parameters, or shares some with the model"
    if why_not_retrain:
        return Walk(elbo, elbo, draws.z, {}, {**skipped, "optimization": why_not_retrain})
    trained = sampler.draw(rng, retrained(sampler, rng, params, progress_bar), len(draws.z))
    after = mean_of(log_weights(target, trained))
    gain = Estimate(max(after.value - elbo.value, 0.0), float(np.hypot(after.se, elbo.se)))
    end, z = (after, trained.z) if gain.value else (elbo, draws.z)
    return Walk(elbo, end, z, {"optimization": gain}, skipped)


def retrained(
    sampler: GuideSampler, rng: np.random.Generator, params: Mapping, progress_bar: bool
) -> dict:
    """The guide's params at its nearest optimum, with the model's held still."""
    target, flat = sampler.target, sampler.flat
    start, loss = flat.trainable(params), elbo_loss(flat, target, 8)
    runner = ManyStarts(flat, target, lambda _: loss, start, 1)
    objective = runner.objective  # compiles while SVI runs
    runs = runner.run(
        rng,
        stacked(start, 1),
        max_steps=target.affordable(2e9, 1000, _RETRAINING_STEPS),
        progress_bar=progress_bar,
        step_sizes=(0.01, 0.002),
    )
    found = settle(objective, rng, runs.params_of(0), stood_still=True)[0]
    return {**params, **found, **target.model.own_params}
