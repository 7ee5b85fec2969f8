"""Which sites of a model follow their parents, and the map that makes them do so, in JAX."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import biject_to
from numpyro.ops.provenance import eval_provenance

from ..compat.factors import Factors
from ..compat.jaxprs import pruned
from ..compat.traces import is_in_control_flow, scan_step
from ..effort import MAX_JOINT_BLOCK, MAX_SHARED
from ..model.density import Density
from ..model.flat import FlatModel
from ..model.programs import RowProgram
from ..model.sites import constrained, is_latent
from .priors import Prior, log_shrinkage, prior_of, shrunk, unshrunk

_BATCH = 32  # rows, as a chain's start is padded to that


class PseudoData(NamedTuple):
    """Stands in for all that lies below a site, as the factor exp(x'shift − x'precision x / 2)."""

    precision: Any  # by entry, or a matrix over the whole site
    loadings: Any  # of the shift, on 1 and on each shared coordinate


class Evidence(NamedTuple):
    """What one draw and its gradient say about a site's pseudo-observations, entry by entry."""

    x: Any
    scale: Any  # of its prior
    pull: Any  # the gradient of all but that prior, times the scale


class Hierarchy:
    """The sites whose prior has a latent scale. If `thorough`, it costs more and does more.

    Then a small site gets one joint pseudo-observation, and a site that the model multiplies by
    latents, as in `tau * z`, gets one for that product.
    """

    def __init__(self, density: Density, thorough: bool) -> None:
        self.density, self.thorough, model = density, thorough, density.model
        centred, plain = density.kept("priors", True, partial(_sites_with_priors, model))
        self._factors = _factors_of(model, plain, centred) if thorough else {}
        self.sites = [name for name in model.latents if name in centred or name in self._factors]
        self._joint = {
            name
            for name in self.sites
            if thorough and centred.get(name, True) and 1 < self._size(name) <= MAX_JOINT_BLOCK
        }
        self.is_kept = np.ones(model.dim, bool)  # for each coordinate, that the map leaves it alone
        for name in self.sites:
            self.is_kept[model.latents[name].span] = False
        self.shared = smallest_sites(model, self.is_kept, MAX_SHARED)
        self.adds_nothing = not (self._factors or self._joint if thorough else self.sites)
        if not self.adds_nothing:  # once, and without the likelihood
            self.colour = pruned(self._trace_colour, model.example, self.no_data)
            self.read = pruned(self._trace_read, model.example, model.example, self.no_data)

    def __reduce__(self) -> tuple:
        return hierarchy_of, (self.density, self.thorough)

    def _size(self, name: str) -> int:
        return math.prod(self.density.model.latents[name].free_shape)

    @property
    def no_data(self) -> dict[str, PseudoData]:
        def zeros(name: str, size: int) -> PseudoData:
            precision = np.zeros((size, size) if name in self._joint else size)
            return PseudoData(precision, np.zeros((size, 1 + len(self.shared))))

        return {name: zeros(name, self._size(name)) for name in self.sites}

    def _conditions(self, point: jax.Array, data: Mapping[str, PseudoData]) -> dict[str, tuple]:
        """Each site's factor, precision and shift, which depend on kept coordinates only."""
        model, found = self.density.model, {}
        values = model.constrain(point) if self._factors else {}
        for name, (precision, loadings) in data.items():
            shape = model.latents[name].free_shape
            shift = loadings @ jnp.append(1, point[self.shared])
            factor = self._factors[name](values) if name in self._factors else jnp.ones(len(shift))
            parts = factor, jnp.asarray(precision), shift
            found[name] = parts if name in self._joint else tuple(p.reshape(shape) for p in parts)
        return found

    def _trace_colour(self, white: jax.Array, data: Mapping[str, PseudoData]) -> tuple[Any, Any]:
        """The point, and the log Jacobian."""
        model, conditions = self.density.model, self._conditions(white, data)
        free, log_jacobians = model.split(white), {}
        given = dict(free)

        def value(site: dict) -> Any:
            if not is_latent(site) or (name := site["name"]) not in conditions:
                return constrained(given, site)
            step, own = scan_step(site), (given[name], *conditions[name])
            own = own if step is None else tuple(each[step] for each in own)
            free[name], log_jacobians[name] = self._colour(site, *own)
            return biject_to(site["fn"].support)(free[name])

        trace = model.trace(substitute_fn=value)
        # Only a site's value and distribution can leave a loop or a branch.
        for name in (name for name in self.sites if is_in_control_flow(trace[name])):
            site = trace[name]
            free[name] = biject_to(site["fn"].support).inv(site["value"])
            scale = _given(site, free[name])[1]
            log_jacobians[name] = jnp.sum(
                jnp.log(scale) + log_shrinkage(scale, conditions[name][1])
            )
        return _joined(free), sum(log_jacobians[name] for name in self.sites)

    def _colour(self, site: dict, white: Any, factor: Any, precision: Any, shift: Any) -> tuple:
        prior = _prior(site)
        own_scale = jnp.broadcast_to(prior.scale, white.shape)
        if site["name"] in self._joint:
            root, offset = _joint_root(prior.loc, own_scale, factor, precision, shift)
            noise = solve_triangular(root, white.ravel() + offset, lower=True, trans=1)
            x = prior.loc + own_scale * noise.reshape(white.shape)
            return x, jnp.log(own_scale).sum() - jnp.log(jnp.diag(root)).sum()

        def standardised(loc: Any, scale: Any, white: Any, factor: Any, *data: Any) -> jax.Array:
            return shrunk(factor * loc, factor * scale, white, *data)

        log_slopes = jnp.log(own_scale) + log_shrinkage(factor * own_scale, precision)
        return prior.unrolled(standardised, white, factor, precision, shift), log_slopes.sum()

    def _trace_read(
        self, z: Any, gradient: Any, data: Mapping[str, PseudoData]
    ) -> tuple[Any, dict]:
        """The inverse of `colour`, and each site's `Evidence`."""
        model, evidence = self.density.model, {}
        free, gradients = model.split(z), model.split(gradient)
        trace = model.trace(substitute_fn=partial(constrained, dict(free)))
        for name, (factor, precision, shift) in self._conditions(z, data).items():
            loc, scale = _given(trace[name], x := free[name])
            noise = (x - loc) / scale
            evidence[name] = _evidence(
                x, scale, scale * gradients[name] + noise, factor, name in self._joint
            )
            if name in self._joint:
                root, offset = _joint_root(loc, scale, factor, precision, shift)
                free[name] = noise.ravel() @ root - offset
            else:
                free[name] = unshrunk(factor * loc, factor * scale, noise, precision, shift)
        return _joined(free), evidence

    def image(self, white: jax.Array, data: Mapping[str, PseudoData]) -> tuple[Any, Any, Callable]:
        (z, log_jacobian), pull = jax.vjp(lambda white: self.colour(white, data), white)
        return z, log_jacobian, lambda gradient: pull((gradient, jnp.ones_like(log_jacobian)))[0]

    @cached_property
    def programs(self) -> tuple[RowProgram, RowProgram]:
        """`image` and `read`, for rows of points and of gradients."""

        def image(row: tuple, data: Mapping) -> tuple:
            z, log_jacobian, pull_back = self.image(row[0], data)
            return z, log_jacobian, pull_back(row[1])

        density = self.density
        rows = partial(density.rows, max_batch=_BATCH, width=density.dim)
        examples = (density.model.example,) * 2, self.no_data
        return rows(image, *examples), rows(lambda row, data: self.read(*row, data), *examples)


def hierarchy_of(density: Density, thorough: bool = False) -> Hierarchy:
    return density.kept(("hierarchy", thorough), True, partial(Hierarchy, density, thorough))


def smallest_sites(model: FlatModel, allowed: np.ndarray, most: int) -> np.ndarray:
    """The `allowed` coordinates of as many whole sites as fit into `most`."""
    sites = [np.arange(model.dim)[site.span] for site in model.latents.values()]
    sites = sorted((own[allowed[own]] for own in sites), key=len)
    count = np.searchsorted(np.cumsum([len(own) for own in sites]), most, "right")
    return np.sort(np.concatenate([np.zeros(0, int), *sites[:count]]))


def _joined(free: Mapping) -> jax.Array:
    return jnp.concatenate([jnp.ravel(part) for part in free.values()])


def _prior(site: dict) -> Prior:
    prior = prior_of(site["fn"])
    assert prior is not None
    return prior


def _given(site: dict, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each entry's location and scale, given its parents and the entries before it."""
    prior = _prior(site)
    return prior.locs_given(x), jnp.broadcast_to(prior.scale, x.shape)


def _evidence(x: Any, scale: Any, pull: Any, factor: Any, is_joint: bool) -> Evidence:
    x, scale, pull = map(jnp.ravel, (x, scale, pull))
    if not is_joint or factor.ndim == 1:
        return Evidence(factor.ravel() * x, factor.ravel() * scale, pull)
    sizes = jnp.linalg.norm(factor * scale, axis=1)
    return Evidence(factor @ x, sizes, sizes * jnp.linalg.solve(factor.T, pull / scale))


def _joint_root(loc: Any, scale: Any, factor: Any, precision: Any, shift: Any) -> tuple[Any, Any]:
    """The Cholesky factor of the standardised site's precision, and its whitened mean."""
    loc, scale = map(jnp.ravel, jnp.broadcast_arrays(loc, scale))
    if factor.ndim == 2:
        precision, shift = factor.T @ precision @ factor, shift @ factor
    else:
        loc, scale = factor * loc, factor * scale
    gain = jnp.eye(len(scale)) + scale[:, None] * precision * scale
    root = jax.lax.linalg.cholesky(gain, symmetrize_input=False)
    return root, solve_triangular(root, scale * (shift - precision @ loc), lower=True)


def _sites_with_priors(model: FlatModel) -> tuple[dict[str, bool], list[str]]:
    """Those with a latent scale, and whether each can be one block; and those with no parents."""
    whole: dict[str, bool] = {}

    def priors(z: jax.Array, seed: jax.Array) -> dict:
        trace, found = (
            model.trace(
                seed if model.summation else 0, substitute_fn=partial(constrained, model.split(z))
            ),
            {},
        )
        for name, site in model.latents.items():
            if site.has_proper_prior and (prior := prior_of(trace[name]["fn"])):
                whole[name] = prior.is_elementwise and not is_in_control_flow(trace[name])
                found[name] = jnp.asarray(prior.loc), jnp.asarray(prior.scale)
        return found

    # A prior that depends on the seed depends on a discrete site, which is summed out.
    sources = eval_provenance(priors, z=model.example, seed=np.int32(0))
    centred = {n: whole[n] for n, (loc, scale) in sources.items() if scale and loc | scale == {"z"}}
    plain = [n for n, parts in sources.items() if whole[n] and not any(parts)]
    return centred, [name for name in plain if model.latents[name].is_real]


def _factors_of(model: FlatModel, plain: list[str], centred: Mapping) -> dict[str, Factors]:
    """The largest sites first; none may be multiplied by another that moves."""
    if model.summation:
        return {}
    traced = Factors.tracer(lambda values: model.trace(data=values), model.shapes)
    found: dict[str, Factors] = {}
    for name in sorted(plain, key=lambda name: -math.prod(model.shapes[name])):
        factors, is_read = traced(name), any(name in other.reads for other in found.values())
        is_affordable = (
            not factors.is_matrix or 1 < math.prod(model.shapes[name]) <= MAX_JOINT_BLOCK
        )
        if (
            factors.reads
            and is_affordable
            and not is_read
            and factors.reads.isdisjoint({*centred, *found})
        ):
            found[name] = factors
    return found
