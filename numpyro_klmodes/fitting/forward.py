"""The forward KL: maximise the guide's log density over the reference's draws."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.gaussian import DENSE_LIMIT, Gaussian, refit
from ..numerics.mixture import Mixture, fit_mixture, moments_of, single
from ..posterior.estimate import estimate_posterior, start_compiling
from ..posterior.pooled import TARGET_ESS, Budget, Posterior
from .draws import write_gaussian
from .mixture_guide import AutoGaussianMixture, mixture_params
from .settle import settle
from .solutions import Fitter, Solution
from .svi import CustomLoss

_STARTS, _MINIBATCH = 4, 64


def fit_forward(fitter: Fitter, fold: bool) -> Solution:
    target, guide = fitter.target, fitter.flat.guide
    if fitter.flat.no_density:
        raise ValueError(f"divergence='forward' needs a density, but {fitter.flat.no_density}.")
    start_compiling(target)
    # The fit is as good as the reference's moments, so cheap models get more draws.
    budget = Budget(ess=target.affordable(6e8, TARGET_ESS, 60_000), draws=200_000)
    posterior = estimate_posterior(
        target, fitter.rng, budget, fold=fold, progress_bar=fitter.progress_bar
    )
    sound = not posterior.problems
    if isinstance(guide, AutoGaussianMixture):
        mixture = mixture_of(posterior, guide.num_components, dense=guide.covariance != "diagonal")
        return fitter.solution_at(mixture_params(guide, mixture), sound)
    layout = fitter.sampler.layout if fitter.sampler.shares_coordinates(fitter.rng) else None
    if layout and (moments := _moments(posterior, correlated=layout.family != "diagonal")):
        return fitter.solution_at(write_gaussian(layout, moments, forward=True), sound)

    def loss(key: jax.Array, params: Mapping) -> jax.Array:
        picks = jax.random.randint(key, (_MINIBATCH,), 0, len(posterior.z))
        batch = {name: jnp.asarray(value)[picks] for name, value in posterior.values.items()}
        return -jax.vmap(lambda values: fitter.flat.log_q(values, params))(batch).mean()

    try:
        runner = fitter.runner(CustomLoss(loss), _STARTS)
    except NotImplementedError as error:
        raise ValueError(
            "divergence='forward' needs the guide's density at given points, which this guide "
            "cannot compute: its flow has no inverse."
        ) from error
    params = fitter.params_at(fitter.rng.choice(posterior.z, _STARTS))
    runs = runner.run(fitter.rng, params, progress_bar=fitter.progress_bar)
    best = int(runs.final_losses().argmin())
    params, converged = settle(
        runner.objective, fitter.rng, runs.params_of(best), bool(runs.converged[best])
    )
    return fitter.solution_at(params, sound and converged, runs.losses[best])


def _moments(posterior: Posterior, *, correlated: bool) -> Gaussian | None:
    z = posterior.z
    if not correlated or z.shape[1] <= DENSE_LIMIT:
        return moments_of(z, dense=correlated)
    frame = posterior.frame(0)
    return refit(frame, z, len(z) / 3) if len(posterior.order) == 1 else None


def mixture_of(posterior: Posterior, count: int, *, dense: bool = True) -> Mixture:
    """`count` Gaussians fitted to the draws: one for each mode, and the rest by mass."""
    shares = posterior.masses.shares
    if count < len(shares):
        return fit_mixture(posterior.z, count, dense=dense)
    counts = 1 + np.diff(np.round((count - len(shares)) * np.cumsum(shares)), prepend=0).astype(int)
    parts = []
    for mode, size in zip(posterior.order, counts, strict=True):
        z, shape = posterior.sampler.draws_in(mode)[0], posterior.sampler.partition.shapes[mode]
        too_few = size == 1 and len(z) < 20 * posterior.target.dim
        parts.append(single(shape.gaussian) if too_few else fit_mixture(z, size, dense=dense))
    return Mixture.joined(shares, parts)
