"""The forward KL: maximise the guide's log density over the reference's draws."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from .. import effort
from ..gaussian.mixture import Mixture, fit_mixture, single
from ..gaussian.moments import correlated_moments, moments_of
from ..guides.mixture import AutoGaussianMixture, mixture_params
from ..reference import method_for
from ..reference.posterior import Posterior, Request
from .fitter import Fitter, Solution
from .settle import settle
from .svi import CustomLoss

_STARTS, _MINIBATCH = 4, 64  # of SVI, for a guide that has no closed-form fit


def fit_forward(fitter: Fitter) -> Solution:
    job, guide = fitter.job, fitter.flat.guide
    if fitter.flat.no_density:
        raise ValueError(f"divergence='forward' needs a density, but {fitter.flat.no_density}.")
    budget = effort.Budget(effort.FORWARD_ESS(job.density), 2 * effort.MAX_DRAWS)
    posterior = method_for("nuts", job.density).estimate(job, Request(budget))
    sound = not (posterior.problems or posterior.unlisted)
    if isinstance(guide, AutoGaussianMixture):
        correlated = guide.covariance != "diagonal"
        mixture = mixture_of(posterior, guide.num_components, correlated=correlated)
        return fitter.solution_at(mixture_params(guide, mixture), sound)
    if layout := fitter.sampler.shared_layout(job.rng):
        frame = posterior.modes[0].frame if len(posterior.modes) == 1 else None
        moments = (
            moments_of(posterior.z, correlated=False)
            if layout.family == "diagonal"
            else correlated_moments(posterior.z, frame)
        )
        if moments:
            return fitter.solution_at(layout.write(moments, forward=True), sound)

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
    params = fitter.params_at(job.rng.choice(posterior.z, _STARTS))
    runs = runner.run(params)
    best = int(runs.final_losses().argmin())
    params, converged = settle(
        runner.objective, job.rng, runs.params_of(best), bool(runs.converged[best])
    )
    return fitter.solution_at(params, sound and converged, runs.losses[best])


def mixture_of(posterior: Posterior, count: int, *, correlated: bool = True) -> Mixture:
    """`count` Gaussians fitted to the draws: one for each mode, and the rest by mass."""
    shares = posterior.masses.shares
    if count < len(shares):
        return fit_mixture(posterior.z, count, correlated)
    counts = 1 + np.diff(np.round((count - len(shares)) * np.cumsum(shares)), prepend=0).astype(int)
    parts = []
    for (shape, _, z, _), size in zip(posterior.modes, counts, strict=True):
        too_few = size == 1 and len(z) < 20 * posterior.density.dim
        parts.append(single(shape.gaussian) if too_few else fit_mixture(z, size, correlated))
    return Mixture.joined(shares, parts)
