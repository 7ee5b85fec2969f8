"""An autoguide in which each latent's location and scale follow its parents'."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import AffineTransform, ComposeTransform, LowerCholeskyAffine
from numpyro.distributions.util import periodic_repeat
from numpyro.infer.initialization import init_to_uniform
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from ..compat.autoguides import SiteGuide, latent_site
from ..compat.traces import (
    is_in_control_flow,
    is_in_scan,
    restore_batch_shape,
    scan_step,
    visit_inner_sites,
)
from ..model.sites import all_rows, base_support, is_latent, is_minibatch
from ..transport.priors import prior_of, shrunk
from .transforms import Skew, Unrolled, point_mass

_MAX_GLOBALS = 32  # coordinates, which share a full covariance
_LEAST_LOADINGS, _LOADINGS_PER_SITE = 8, 2048  # of each entry; and more while a site has so few
_SLOWLY = 0.2  # the pace of skews and tails, which run wild while SVI is still far off
_BOUND = 1.5  # of a skew, and of the logarithm of a factor
_QUANTILE_DRAWS = 4000
# From scattered pseudo-observations, SVI would first squeeze each group's scale to be rid of them.
_NEAR_ZERO = init_to_uniform(radius=0.1)


class _Local(NamedTuple):
    start: jax.Array  # unconstrained, for all the rows of its plates
    event_dim: int
    follows: bool  # its prior


class AutoHierarchical(SiteGuide):
    """A guide for hierarchies and time series as they are written, with no need to non-centre.

    A site with parents is drawn from its prior given them, times a learned Gaussian
    pseudo-observation. It then shrinks with its group's scale, as the posterior does. Up to 32
    coordinates of the smallest sites without parents share a skewed Gaussian with a full
    covariance, and every other site's location and scale depend on those.

    Train it with `Trace_ELBO`. Time and memory grow in proportion to the latents, and plates may
    be subsampled. It runs the model to read the priors, so it takes the same arguments.

    Parameters
    ----------
    model
        A NumPyro model.
    prefix, init_loc_fn, init_scale, create_plates
        As for NumPyro's `AutoNormal`.
    """

    def __init__(
        self,
        model: Callable,
        *,
        prefix: str = "auto",
        init_loc_fn: Callable = _NEAR_ZERO,
        init_scale: float = 0.1,
        create_plates: Callable | None = None,
    ) -> None:
        if not init_scale > 0:
            raise ValueError(f"init_scale must be positive, not {init_scale!r}.")
        self._init_scale = init_scale
        super().__init__(model, prefix=prefix, init_loc_fn=init_loc_fn, create_plates=create_plates)

    def read_model(self, starts: dict[str, jax.Array], args: tuple, kwargs: dict) -> None:
        trace, self._arguments = self.prototype_trace, (args, kwargs)
        parents = _parents(
            self.model, {name: trace[name]["value"] for name in starts}, args, kwargs
        )
        self.globals, self._locals, room = {}, dict[str, _Local](), _MAX_GLOBALS
        for name in sorted(
            (name for name in trace if name in starts), key=lambda n: starts[n].size
        ):
            site, start = trace[name], starts[name]
            event_dim = site["fn"].event_dim + jnp.ndim(start) - jnp.ndim(site["value"])
            plates = [(f, trace[f.name]) for f in site["cond_indep_stack"] if f.name in trace]
            batches = [(frame, plate) for frame, plate in plates if is_minibatch(plate)]
            is_batched = batches or (self.create_plates and plates)
            if not (parents[name] or is_batched or is_in_scan(site)) and start.size <= room:
                self.globals[name], room = start, room - start.size
                continue
            for frame, plate in batches:
                start = periodic_repeat(start, plate["args"][0], frame.dim - event_dim)
            follows = bool(parents[name]) and prior_of(site["fn"]) is not None
            self._locals[name] = _Local(start, event_dim, follows)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, jax.Array]:
        self.begin_call(*args, **kwargs)
        free, white = self._draw_globals() if self.globals else ({}, jnp.zeros(0))
        params = {name: self._params_of(name, white) for name in self._locals}

        def replacement(site: dict) -> Any:
            if (name := site["name"]) in free:
                return point_mass(site, free[name])
            return self._conditional(site, params[name]) if name in params else None

        model = self.model
        if self.create_plates:
            plates = handlers.trace(self.create_plates).get_trace(*args, **kwargs)
            rows = {name: site["value"] for name, site in plates.items() if site["type"] == "plate"}
            model = handlers.block(handlers.substitute(model, rows), hide=list(rows))
        sites = handlers.trace(_Guiding(model, replacement)).get_trace(*args, **kwargs)
        return {name: site["value"] for name, site in sites.items() if is_latent(site)}

    def _draw_globals(self) -> tuple[dict[str, jax.Array], jax.Array]:
        """Their unconstrained values, and those whitened."""
        start, name = jnp.concatenate([x.ravel() for x in self.globals.values()]), self.prefix
        loc, zeros = numpyro.param(f"{name}_loc", start), np.zeros(len(start))
        root = numpyro.param(
            f"{name}_scale_tril",
            self._init_scale * np.eye(len(start)),
            constraint=constraints.scaled_unit_lower_cholesky,
        )
        lean, tail = (_SLOWLY * numpyro.param(f"{name}_{k}", zeros) for k in ("skew", "tail"))
        skew = Skew(_bounded(lean), _bounded(2 * tail) / 2)
        posterior = dist.TransformedDistribution(
            dist.Normal(zeros).to_event(1), [skew, LowerCholeskyAffine(loc, root)]
        )
        latent = numpyro.sample(latent_site(self), posterior, infer={"is_auxiliary": True})
        parts = jnp.split(latent, np.cumsum([x.size for x in self.globals.values()])[:-1])
        free = {
            n: part.reshape(x.shape)
            for (n, x), part in zip(self.globals.items(), parts, strict=True)
        }
        return free, solve_triangular(root, latent - loc, lower=True)

    def _params_of(self, name: str, white: jax.Array) -> dict[str, Any]:
        """`white` holds the globals. The loadings are left to be applied to a minibatch's rows."""
        start, _, follows = self._locals[name]

        def param(kind: str, initial: Any, constraint: Any = constraints.real) -> jax.Array:
            return jnp.asarray(
                numpyro.param(f"{name}_{self.prefix}_{kind}", initial, constraint=constraint)
            )

        scale = param(
            "scale", np.full(start.shape, self._init_scale), constraints.softplus_positive
        )
        rows, found = {"loc": param("loc", start), "scale": scale}, dict[str, Any]()
        if count := min(len(white), max(_LEAST_LOADINGS, _LOADINGS_PER_SITE // max(start.size, 1))):
            # Each loading of a large site matters little, and their noise under SVI adds up.
            inputs = white[:count] / np.sqrt(start.size)
            found = {
                "inputs": inputs,
                "loadings": param("loadings", np.zeros((*start.shape, count))),
            }
            rows["scale"] *= jnp.exp(_bounded(param("scale_loadings", np.zeros(count)) @ inputs))
        if follows:
            found["reach"] = param("reach", 1.0, constraints.softplus_positive)  # for heavy tails
        if is_in_scan(self.prototype_trace[name]):  # in which each step's work costs far more
            if count:
                rows["loc"] += found.pop("loadings") @ inputs
            if self.trains and (key := numpyro.prng_key()) is not None:
                rows["noise"] = jax.random.normal(key, start.shape)
        return {"rows": rows, **found}

    def _conditional(self, site: dict, params: dict) -> dist.Distribution:
        _, event_dim, follows = self._locals[site["name"]]
        own = jax.tree.map(lambda whole: _rows(site, whole, event_dim), params["rows"])
        loc, scale = own["loc"], own["scale"]
        if "loadings" in params:
            loadings = _rows(site, params["loadings"], event_dim + 1)
            loc += loadings @ params["inputs"]
        maps = [] if base_support(site) is constraints.real else [biject_to(site["fn"].support)]
        if not (follows and (prior := prior_of(site["fn"]))):
            base = dist.Normal(loc, scale)
        else:
            prior, precision = prior.widened(params["reach"]), scale**-2
            # A weak pseudo-observation must lie far out to have any effect.
            shift = loc * jnp.sqrt(1 + scale**2) * precision
            if prior.is_elementwise:
                mean = prior.loc + prior.scale * shrunk(prior.loc, prior.scale, 0, precision, shift)
                base = dist.Normal(mean, prior.scale / jnp.sqrt(1 + precision * prior.scale**2))
            else:
                base, maps = (
                    dist.Normal(jnp.zeros_like(loc)),
                    [Unrolled(prior.for_each_of(loc), precision, shift), *maps],
                )
        if "noise" in own and site["value"] is None:
            site["value"] = ComposeTransform([AffineTransform(base.loc, base.scale), *maps])(
                own["noise"]
            )
        base = base.to_event(event_dim) if event_dim else base
        return dist.TransformedDistribution(base, maps) if maps else base

    def locations(self, rows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Params that centre it on each of these rows of unconstrained values by site."""
        found = {f"{name}_{self.prefix}_loc": rows[name] for name in self._locals}
        together = [rows[name] for name in self.globals]
        return found | ({f"{self.prefix}_loc": np.hstack(together)} if together else {})

    def sample_posterior(
        self, rng_key: jax.Array, params: dict, *args: Any, sample_shape: tuple = (), **kwargs: Any
    ) -> dict[str, jax.Array]:
        """Latent and deterministic sites, for all rows; by default at the first call's data."""
        if not (args or kwargs) and self.prototype_trace is not None:
            args, kwargs = self._arguments
        handlers.seed(self.begin_call, rng_key)(*args, **kwargs)

        def draw(key: jax.Array) -> dict:
            values = handlers.seed(handlers.substitute(all_rows(self), params), key)(
                *args, **kwargs
            )
            model = handlers.substitute(
                all_rows(handlers.seed(self.model, key)), {**params, **values}
            )
            sites = handlers.trace(model).get_trace(*args, **kwargs).items()
            return values | {n: s["value"] for n, s in sites if s["type"] == "deterministic"}

        with handlers.block():
            draws = jax.lax.map(draw, jax.random.split(rng_key, math.prod(sample_shape)))
        return jax.tree.map(lambda x: x.reshape((*sample_shape, *x.shape[1:])), draws)

    def quantiles(self, params: dict, quantiles: Any) -> dict[str, jax.Array]:
        """Of each entry of each latent site, from 4,000 draws."""
        return quantiles_by_sampling(self, params, quantiles)

    def median(self, params: dict) -> dict[str, jax.Array]:
        return self.quantiles(params, 0.5)


def _bounded(x: jax.Array) -> jax.Array:
    """So that nothing overflows on the way to the optimum."""
    return _BOUND * jnp.tanh(x / _BOUND)


def _rows(site: dict, whole: jax.Array, event_dim: int) -> jax.Array:
    """Those of the current step and minibatch."""
    step = scan_step(site)
    return numpyro.subsample(whole if step is None else whole[step], event_dim)


def quantiles_by_sampling(guide: Any, params: dict, levels: Any) -> dict[str, jax.Array]:
    draws = guide.sample_posterior(jax.random.key(0), params, sample_shape=(_QUANTILE_DRAWS,))
    return {name: jnp.quantile(x, jnp.asarray(levels), axis=0) for name, x in draws.items()}


class _Guiding(Messenger):
    """Runs a model as its guide: each latent gets a new distribution, and the data are hidden."""

    def __init__(self, fn: Callable, replacement: Callable) -> None:
        super().__init__(fn)
        self._replacement = replacement

    def process_message(self, msg: dict) -> None:
        if msg["type"] in ("sample", "control_flow"):
            msg["kwargs"]["rng_key"] = None  # the model may have been seeded, and the guide is not
        if msg["type"] == "control_flow":
            visit_inner_sites(msg, self._replace)
        elif msg["type"] == "deterministic":
            msg["stop"] = True
        elif is_in_control_flow(msg) and msg["type"] == "sample":  # so it has been replaced
            restore_batch_shape(msg)
        else:
            self._replace(msg)

    def _replace(self, msg: dict) -> None:
        if msg["type"] != "sample":
            return
        if (fn := None if msg["is_observed"] else self._replacement(msg)) is None:
            msg["stop"], msg["kwargs"]["rng_key"] = True, jax.random.key(0)
        else:
            msg["fn"] = fn


def _parents(model: Callable, values: dict, args: tuple, kwargs: dict) -> dict[str, frozenset]:
    """The latent sites on which each one's prior depends."""

    def priors(**given: jax.Array) -> dict:
        traced = handlers.trace(handlers.substitute(handlers.seed(model, 0), given))
        with handlers.block():
            sites = traced.get_trace(*args, **kwargs)
        return {
            n: [x for x in jax.tree.leaves(sites[n]["fn"]) if isinstance(x, jax.Array)]
            for n in given
        }

    return {
        name: frozenset().union(*found) for name, found in eval_provenance(priors, **values).items()
    }
