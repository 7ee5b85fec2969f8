"""Models and guides that the tests of several folders use."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_klmodes as klm

TWO_MODES = klm.models.two_component_mixture(0.6, 3.2)
HEAVY, LIGHT, BROAD = klm.theory.mixture_optima(0.6, 3.2)

DIM = 520  # too many for the package to hold a square matrix
SCALES = np.geomspace(0.1, 10, DIM)


def two_sites():
    """Its sites are not in alphabetical order."""
    numpyro.sample("zeta", dist.Normal(np.array([1.0, -1.0]), 0.5).to_event(1))
    numpyro.sample("alpha", dist.LogNormal(0.5, 0.2))


def two_sites_guide():
    positive = dist.constraints.positive
    loc, scale = (
        numpyro.param("m", np.zeros(3)),
        numpyro.param("s", np.ones(3), constraint=positive),
    )
    numpyro.sample("zeta", dist.Normal(loc[:2], scale[:2]).to_event(1))
    numpyro.sample("alpha", dist.LogNormal(loc[2], scale[2]))


def mean_field(*data):
    """A hand-written guide for a regression on three columns."""
    scale = numpyro.param("scale", jnp.full(3, 0.1), constraint=dist.constraints.positive)
    numpyro.sample("beta", dist.Normal(numpyro.param("loc", jnp.zeros(3)), scale).to_event(1))
