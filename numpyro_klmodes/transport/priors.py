"""A site's prior given its parents, as a Gaussian on the unconstrained scale.

With a Gaussian pseudo-observation in place of the data, the site's conditional posterior is known
at every value of its parents. Standardising by it is non-centring where the prior is tight, and
centring where the data are.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpyro.distributions.transforms import AffineTransform, ExpTransform

_WRAPPERS = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution
_LOCATION_SCALE = (
    *(dist.Normal, dist.StudentT, dist.Cauchy, dist.LogNormal),
    *(dist.Laplace, dist.SoftLaplace, dist.Logistic, dist.Gumbel),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prior:
    """In a walk or with a `tril`, each entry of the last axis depends on those before it."""

    loc: Any
    scale: Any  # given the earlier entries
    tril: Any = None
    is_walk: bool = field(default=False, metadata={"static": True})

    @property
    def is_elementwise(self) -> bool:
        return self.tril is None and not self.is_walk

    def widened(self, factor: Any) -> Prior:
        tril = None if self.tril is None else factor * self.tril
        return replace(self, scale=factor * self.scale, tril=tril)

    def for_each_of(self, x: jax.Array) -> Prior:
        """In full shape, so that a `scan` can stack it."""
        tril = None if self.tril is None else jnp.broadcast_to(self.tril, (*x.shape, x.shape[-1]))
        loc, scale, _ = jnp.broadcast_arrays(self.loc, self.scale, x)
        return Prior(loc, scale, tril, self.is_walk)

    def locs_given(self, x: jax.Array) -> jax.Array:
        """Each entry's location, given the earlier entries of `x`."""
        if self.is_walk:
            return jnp.concatenate([jnp.zeros_like(x[..., :1]), x[..., :-1]], axis=-1)
        if self.tril is None:
            return jnp.broadcast_to(self.loc, jnp.shape(x))
        identity = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), self.tril.shape)
        inverse = solve_triangular(self.tril, identity, lower=True)
        return x - self.scale * jnp.einsum("...ij,...j->...i", inverse, x - self.loc)

    def unrolled(self, standardised: Callable, *columns: jax.Array) -> jax.Array:
        """The value whose entries are loc + scale · standardised(loc, scale, *columns)."""
        if self.is_elementwise:
            return self.loc + self.scale * standardised(self.loc, self.scale, *columns)
        loc, scale, *rest = jnp.broadcast_arrays(self.loc, self.scale, *columns)

        def step(locs: jax.Array, given: tuple) -> tuple:
            index, scale, *entries = given
            own = locs if self.is_walk else locs[..., index]
            noise = standardised(own, scale, *entries)
            value = own + scale * noise
            return value if self.is_walk else locs + self.tril[..., index] * noise[..., None], value

        steps = jnp.arange(loc.shape[-1]), *(jnp.moveaxis(a, -1, 0) for a in (scale, *rest))
        start = (loc[..., 0] if self.is_walk else loc).astype(rest[0].dtype)
        return jnp.moveaxis(jax.lax.scan(step, start, steps)[1], 0, -1)


def prior_of(fn: Any) -> Prior | None:
    """None for a family that has no such form. A rough one does no harm: the map stays exact."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    if isinstance(fn, _LOCATION_SCALE):
        return Prior(fn.loc, fn.scale)
    if isinstance(fn, dist.MultivariateNormal | dist.MultivariateStudentT):
        return Prior(fn.loc, jnp.diagonal(fn.scale_tril, axis1=-2, axis2=-1), fn.scale_tril)
    if isinstance(fn, dist.GaussianRandomWalk):
        return Prior(0.0, jnp.expand_dims(fn.scale, -1), is_walk=True)
    if isinstance(fn, dist.ZeroSumNormal):
        return Prior(0.0, fn.scale) if jnp.ndim(fn.scale) == 0 else None
    if isinstance(fn, dist.Gamma | dist.InverseGamma):
        loc, variance = _log_gamma(fn.concentration)
        sign = 1 if isinstance(fn, dist.Gamma) else -1
        return Prior(sign * (loc - jnp.log(fn.rate)), jnp.sqrt(variance))
    if isinstance(fn, dist.Beta):
        return _logit_beta(fn.concentration1, fn.concentration0)
    if isinstance(fn, dist.Dirichlet):  # its sticks are independent Betas
        later = jnp.cumsum(fn.concentration[..., :0:-1], axis=-1)[..., ::-1]
        sticks = _logit_beta(fn.concentration[..., :-1], later)
        return Prior(sticks.loc + jnp.log(jnp.arange(later.shape[-1], 0, -1)), sticks.scale)
    return _shifted_and_scaled(fn) if type(fn) is dist.TransformedDistribution else None


def _shifted_and_scaled(fn: Any) -> Prior | None:
    affine, *rest = fn.transforms
    base, is_plain = prior_of(fn.base_dist), all(isinstance(t, ExpTransform) for t in rest)
    if not (base and base.is_elementwise and isinstance(affine, AffineTransform) and is_plain):
        return None
    return Prior(affine(base.loc), jnp.abs(affine.scale) * base.scale)


def _log_gamma(shape: Any) -> tuple[Any, Any]:
    """About the digamma and trigamma functions, which are slow in JAX."""
    return jnp.log(shape + 0.5) - 1 / shape, 1 / (shape + 0.5) + 1 / shape**2


def _logit_beta(first: Any, second: Any) -> Prior:
    (loc, variance), (other_loc, other_variance) = _log_gamma(first), _log_gamma(second)
    return Prior(loc - other_loc, jnp.sqrt(variance + other_variance))


def shrunk(loc: Any, scale: Any, white: Any, precision: Any, shift: Any) -> jax.Array:
    """(x − loc) / scale, under a pseudo-observation `shift / precision` with that precision."""
    root = jnp.sqrt(1 + precision * scale**2)
    return (scale / root * (shift - precision * loc) + white) / root


def unshrunk(loc: Any, scale: Any, standardised: Any, precision: Any, shift: Any) -> jax.Array:
    root = jnp.sqrt(1 + precision * scale**2)
    return standardised * root - scale / root * (shift - precision * loc)


def log_shrinkage(scale: Any, precision: Any) -> jax.Array:
    """The log derivative of `shrunk` in `white`."""
    return -jnp.log1p(precision * scale**2) / 2
