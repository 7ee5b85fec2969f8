"""Other packages' samplers for multimodal posteriors, on a `Landscape`.

Each works in the standard normal that the priors' quantile functions carry onto the sites, and
gives draws by site with their weights. Sizes follow each package's own advice.
"""

import math

import blackjax
import dynesty
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.ns import utils
from blackjax.smc import extend_params, resampling
from jax.scipy import special, stats

_LIVE, _PARTICLES = 1000, 2000
_MAX_CALLS = 500_000  # of dynesty, which then keeps what it has


def _problem(landscape):
    sizes = {name: math.prod(prior.batch_shape) for name, prior in landscape.priors.items()}

    def sites(cube):
        parts = jnp.split(cube.clip(1e-15, 1 - 1e-15), np.cumsum([*sizes.values()])[:-1])
        return {
            name: getattr(prior, "base_dist", prior).icdf(part.reshape(prior.batch_shape))
            if prior.batch_shape
            else prior.icdf(part[0])
            for (name, prior), part in zip(landscape.priors.items(), parts, strict=True)
        }

    return (
        sum(sizes.values()),
        lambda cube: landscape.log_likelihood(**sites(cube)),
        lambda cubes: jax.device_get(jax.jit(jax.vmap(sites))(cubes)),
    )


def _log_prior(white):
    return stats.norm.logpdf(white).sum()


def blackjax_nested(landscape, key):
    dim, log_likelihood, sites = _problem(landscape)
    sampler = blackjax.nss(
        logprior_fn=_log_prior,
        loglikelihood_fn=lambda white: log_likelihood(special.ndtr(white)),
        num_delete=_LIVE // 2,
        num_inner_steps=max(5, 2 * dim),
    )
    state, step, dead = (
        sampler.init(jax.random.normal(key, (_LIVE, dim))),
        jax.jit(sampler.step),
        [],
    )
    while state.integrator.logZ_live - state.integrator.logZ > -3:
        state, info = step(jax.random.fold_in(key, len(dead)), state)
        dead.append(info)
    run = utils.finalise(state, dead, update_info=False)
    log_weights = utils.log_weights(key, run, 8).mean(axis=1)
    return sites(special.ndtr(run.particles.position)), np.asarray(jax.nn.softmax(log_weights))


def blackjax_tempered(landscape, key):
    """With HMC moves whose step follows the acceptance rate."""
    dim, log_likelihood, sites = _problem(landscape)

    @jax.jit
    def step(key, state, size):
        options = {"step_size": size, "inverse_mass_matrix": jnp.ones(dim)}
        sampler = blackjax.adaptive_tempered_smc(
            _log_prior,
            lambda white: log_likelihood(special.ndtr(white)),
            lambda *args, **given: blackjax.hmc.build_kernel()(
                *args, **given, num_integration_steps=8
            ),
            blackjax.hmc.init,
            extend_params(options),
            resampling.systematic,
            target_ess=0.8,
            num_mcmc_steps=3,
        )
        state, info = sampler.step(key, state)
        return state, size * jnp.exp(jnp.nanmean(info.update_info.acceptance_rate) - 0.7)

    state = blackjax.adaptive_tempered_smc.init(jax.random.normal(key, (_PARTICLES, dim)))
    state, size = state._replace(tempering_param=jnp.zeros(())), jnp.full((), 0.2, float)
    for count in range(2000):
        if state.tempering_param >= 1:
            break
        state, size = step(jax.random.fold_in(key, count), state, size)
    return sites(special.ndtr(state.particles)), np.asarray(state.weights)


def dynesty_nested(landscape, key):
    dim, log_likelihood, sites = _problem(landscape)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    compiled = jax.jit(log_likelihood)
    # Its default under 10 dimensions, uniform draws from ellipsoids, stalls on a narrow mode.
    options = {"sample": "rwalk" if dim < 10 else "auto", "rstate": rng}
    sampler = dynesty.NestedSampler(lambda u: float(compiled(u)), lambda u: u, dim, **options)
    sampler.run_nested(print_progress=False, maxcall=_MAX_CALLS)
    return sites(sampler.results.samples), sampler.results.importance_weights()


ALL = blackjax_nested, blackjax_tempered, dynesty_nested
