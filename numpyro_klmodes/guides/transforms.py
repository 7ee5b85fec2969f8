"""The package's maps, as NumPyro transforms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform
from numpyro.distributions.util import sum_rightmost

from ..transport.priors import Prior, log_shrinkage, shrunk, unshrunk
from ..transport.stages import Stages


class _OfVectors(Transform):
    domain = codomain = constraints.real_vector
    fields: tuple[str, ...] = ()

    def tree_flatten(self) -> tuple:
        return tuple(getattr(self, name) for name in self.fields), (self.fields, {})


class Skew(_OfVectors):
    """Jones and Pewsey's (2009) sinh-arcsinh, moved so that zero stays where it is."""

    fields = "skew", "log_tail"

    def __init__(self, skew: jax.Array, log_tail: jax.Array) -> None:
        self.skew, self.log_tail = skew, log_tail

    def _angle(self, x: jax.Array) -> jax.Array:
        return jnp.exp(self.log_tail) * jnp.arcsinh(x) + self.skew

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.sinh(self._angle(x)) - jnp.sinh(self.skew)

    def _inverse(self, y: jax.Array) -> jax.Array:
        return jnp.sinh(
            (jnp.arcsinh(y + jnp.sinh(self.skew)) - self.skew) * jnp.exp(-self.log_tail)
        )

    def log_abs_det_jacobian(
        self, x: jax.Array, y: jax.Array, intermediates: Any = None
    ) -> jax.Array:
        growth = (1 + (y + jnp.sinh(self.skew)) ** 2) / (1 + x**2)
        return jnp.sum(self.log_tail + jnp.log(growth) / 2, axis=-1)


class Unrolled(_OfVectors):
    """From white noise to a site whose entries depend on the earlier ones."""

    fields = "prior", "precision", "shift"

    def __init__(self, prior: Prior, precision: jax.Array, shift: jax.Array) -> None:
        self.prior, self.precision, self.shift = prior, precision, shift

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.prior.unrolled(shrunk, x, self.precision, self.shift)

    def _inverse(self, y: jax.Array) -> jax.Array:
        loc, scale = self.prior.locs_given(y), self.prior.scale
        return unshrunk(loc, scale, (y - loc) / scale, self.precision, self.shift)

    def log_abs_det_jacobian(
        self, x: jax.Array, y: jax.Array, intermediates: Any = None
    ) -> jax.Array:
        slopes = jnp.log(self.prior.scale) + log_shrinkage(self.prior.scale, self.precision)
        return jnp.sum(jnp.broadcast_to(slopes, jnp.shape(x)), axis=-1)


class Staged(_OfVectors):
    def __init__(self, stages: Stages) -> None:
        self.stages = stages

    def tree_flatten(self) -> tuple:
        return (), ((), {"stages": self.stages})

    def call_with_intermediates(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        def image(white: jax.Array) -> tuple:
            z, log_jacobian, _ = self.stages.image(white)
            return z, jnp.asarray(log_jacobian, z.dtype)

        return jnp.vectorize(image, signature="(n)->(n),()")(x)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.call_with_intermediates(x)[0]

    def _inverse(self, y: jax.Array) -> jax.Array:
        return jnp.vectorize(self.stages.whiten, signature="(n)->(n)")(y)

    def log_abs_det_jacobian(
        self, x: jax.Array, y: jax.Array, intermediates: Any = None
    ) -> jax.Array:
        return self.call_with_intermediates(x)[1] if intermediates is None else intermediates


def point_mass(site: dict, free: jax.Array) -> dist.Delta:
    """At a site's constrained value, with the Jacobian as its log density."""
    transform, event_dim = biject_to(site["fn"].support), site["fn"].event_dim
    value = transform(free)
    log_det = transform.log_abs_det_jacobian(free, value)
    log_det = sum_rightmost(log_det, jnp.ndim(log_det) - jnp.ndim(value) + event_dim)
    return dist.Delta(value, log_density=-log_det, event_dim=event_dim)
