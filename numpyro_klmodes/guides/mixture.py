"""An autoguide that is a mixture of Gaussians."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import ComposeTransform, IdentityTransform
from numpyro.infer.initialization import init_to_uniform
from numpyro.infer.util import log_density

from ..arguments import check_count
from ..compat.autoguides import PortableGuide, latent_site
from ..gaussian.low_rank import low_rank_factors
from ..gaussian.mixture import Mixture
from .transforms import point_mass

_COVARIANCES = ("diagonal", "low_rank", "full")
_BISECTIONS = 60  # which exhaust float64


class AutoGaussianMixture(PortableGuide):
    """A mixture of Gaussians over the unconstrained latent sites.

    Train it with `Trace_ELBO`. Picking a component has no derivative, so the guide adds the
    weights' gradient itself, at the cost of one more model evaluation for each component. Bounds
    that depend on another latent are recomputed for every draw.

    Parameters
    ----------
    model
        A NumPyro model.
    num_components
        The number of Gaussians.
    covariance
        "diagonal", "low_rank" or "full", for each component.
    rank
        Of a low-rank component; by default the square root of the dimension.
    prefix, init_loc_fn, init_scale
        As for NumPyro's autoguides. Components start within 2 of the initial location.
    """

    def __init__(
        self,
        model: Callable,
        num_components: int = 2,
        *,
        covariance: str = "diagonal",
        rank: int | None = None,
        prefix: str = "auto",
        init_loc_fn: Callable = init_to_uniform,
        init_scale: float = 0.1,
    ) -> None:
        check_count("num_components", num_components)
        if covariance not in _COVARIANCES:
            raise ValueError(f"covariance must be one of {_COVARIANCES}, not {covariance!r}.")
        if rank is not None:
            check_count("rank", rank)
        if not init_scale > 0:
            raise ValueError(f"init_scale must be positive, not {init_scale!r}.")
        self.num_components, self.covariance, self.rank = num_components, covariance, rank
        self._init_scale = init_scale
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn)

    def distribution(self, start: jax.Array) -> dist.Distribution:
        count, dim = self.num_components, len(start)

        def param(name: str, initial: Any, constraint: Any = constraints.real) -> jax.Array:
            return jnp.asarray(
                numpyro.param(f"{self.prefix}_{name}", initial, constraint=constraint)
            )

        spread = np.random.default_rng(0).permuted(
            np.tile(np.linspace(-2, 2, count), (dim, 1)), axis=1
        )
        locs = param("locs", start + spread.T * (count > 1))
        if self.covariance == "full":
            initial = np.tile(self._init_scale * np.eye(dim), (count, 1, 1))
            roots = param("scale_trils", initial, constraints.scaled_unit_lower_cholesky)
            components = dist.MultivariateNormal(locs, scale_tril=roots)
        else:
            scales = param(
                "scales", np.full((count, dim), self._init_scale), constraints.softplus_positive
            )
            components = dist.Normal(locs, scales).to_event(1)
        if self.covariance == "low_rank":
            factors = param("cov_factors", np.zeros((count, dim, _rank_of(self, dim))))
            components = dist.LowRankMultivariateNormal(
                locs, factors * scales[..., None], scales**2
            )
        weights = jnp.ones(1)
        if count > 1:
            weights = param("weights", np.full(count, 1 / count), constraints.simplex)
        return dist.MixtureSameFamily(dist.Categorical(weights), components)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, jax.Array]:
        posterior = self.begin_call(*args, **kwargs)
        latent = numpyro.sample(latent_site(self), posterior, infer={"is_auxiliary": True})
        points = self._point_masses(latent, args, kwargs)
        # `Predictive` masks densities, and then no gradient is wanted.
        if self.num_components > 1 and self.trains and numpyro.get_mask() is not False:
            self._add_weight_gradient(posterior, args, kwargs)
        return {name: numpyro.sample(name, point) for name, point in points.items()}

    def _point_masses(self, latent: jax.Array, args: tuple, kwargs: dict) -> dict[str, dist.Delta]:
        free = self.unpack(latent)

        def constrained(site: dict) -> jax.Array | None:
            is_ours = site["type"] == "sample" and site["name"] in free
            return biject_to(site["fn"].support)(free[site["name"]]) if is_ours else None

        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=constrained)
        with _only_params_visible():
            trace = handlers.trace(model).get_trace(*args, **kwargs)
        return {name: point_mass(trace[name], value) for name, value in free.items()}

    def _add_weight_gradient(self, posterior: Any, args: tuple, kwargs: dict) -> None:
        """A factor worth zero, whose gradient is Σ ∇weight · E[log q − log p] over components."""
        if (key := numpyro.prng_key()) is None:  # only the density is wanted
            return
        draw_key, model_key = jax.random.split(key)
        mixture, gaps = getattr(posterior, "base_dist", posterior), []
        to_latent = ComposeTransform([IdentityTransform(), *getattr(posterior, "transforms", ())])
        for latent in to_latent(mixture.component_distribution.sample(draw_key)):
            points = self._point_masses(latent, args, kwargs)
            values = {name: point.v for name, point in points.items()}
            with _only_params_visible():
                log_p = log_density(handlers.seed(self.model, model_key), args, kwargs, values)[0]
            jacobian = sum(jnp.sum(point.log_density) for point in points.values())
            gaps.append(posterior.log_prob(latent) + jacobian - log_p)
        gap = jax.lax.stop_gradient(jnp.stack(gaps))
        gap = jnp.nan_to_num(gap - jnp.nanmin(gap), nan=1e6, posinf=1e6)
        weights = mixture.mixing_distribution.probs
        change = weights - jax.lax.stop_gradient(weights)
        numpyro.factor(f"_{self.prefix}_weight_gradient", change @ gap)

    def quantiles(self, params: dict, quantiles: Any) -> dict[str, jax.Array]:
        """Each unconstrained coordinate's quantiles, constrained, as in NumPyro's autoguides."""
        posterior = self.get_posterior(params)
        components = posterior.component_distribution
        marginals = dist.Normal(components.mean, jnp.sqrt(components.variance))
        levels = jnp.asarray(quantiles)[..., None]
        bracket = marginals.icdf(levels[..., None])

        def halve(_: int, ends: tuple) -> tuple:
            middle = (ends[0] + ends[1]) / 2
            below = (
                posterior.mixing_distribution.probs @ marginals.cdf(middle[..., None, :]) < levels
            )
            return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

        ends = jax.lax.fori_loop(0, _BISECTIONS, halve, (bracket.min(-2), bracket.max(-2)))
        return self.constrain(ends[1], params)

    def median(self, params: dict) -> dict[str, jax.Array]:
        return self.quantiles(params, 0.5)


def _rank_of(guide: AutoGaussianMixture, dim: int) -> int:
    return guide.rank or round(dim**0.5)


def _only_params_visible() -> handlers.block:
    return handlers.block(hide_fn=lambda message: message["type"] != "param")


def mixture_params(guide: AutoGaussianMixture, mixture: Mixture) -> dict[str, np.ndarray]:
    """Params that make `guide` the given mixture, or the nearest one in forward KL."""
    components = mixture.components
    params = {"locs": np.array([component.loc for component in components])}
    if guide.covariance == "full":
        params["scale_trils"] = np.array([c.cholesky() for c in components])
    elif guide.covariance == "diagonal":
        params["scales"] = np.array([component.sd for component in components])
    else:
        factors = [low_rank_factors(c, _rank_of(guide, c.dim), forward=True) for c in components]
        params["scales"], params["cov_factors"] = map(np.array, zip(*factors, strict=True))
    if len(components) > 1:
        params["weights"] = mixture.weights / mixture.weights.sum()
    return {f"{guide.prefix}_{name}": value for name, value in params.items()}
