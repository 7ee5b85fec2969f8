"""Pairs of model and guide with exact answers, for questions about only part of a posterior.

Each maker yields (kind, should it pass, model, guide, the options of the audit).
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_klmodes as klm

from ..factors import TABLE, components, normals
from ..helpers import fixed_guide, regression_data, regression_posterior


def mirrors(rng):
    """Each coordinate has two modes. The guide is exact on one, and sizes are asked for."""
    count, centre = rng.choice([1, 2, 4, 10]), rng.uniform(5, 9)
    guide = fixed_guide(x=dist.Normal(np.full(count, centre), 1).to_event(1))
    sizes = {"derived": lambda draw: {"size": jnp.abs(draw["x"])}, "var_names": "size"}

    def model(gap):
        locs = np.tile([centre, -centre], (count, 1))
        locs[0, 1] -= gap
        halves = dist.Categorical(np.full((count, 2), 0.5))
        return fixed_guide(x=dist.MixtureSameFamily(halves, dist.Normal(locs, 1)).to_event(1))

    yield "modes agree on the asked rows", True, model(0), guide, sizes
    yield "modes differ by 1 to 3 sds in one", False, model(rng.uniform(1, 3)), guide, sizes
    yield "mirror images are asked for", False, model(0), guide, {"var_names": "x"}


def eggbox(rng):
    peak = 2 * np.pi * rng.permutation([1, 3])
    guide = fixed_guide(x=dist.Normal(peak, 0.1).to_event(1))
    options = {"var_names": "x"} if rng.random() < 0.5 else {}
    yield "one mode of the eggbox", False, klm.models.eggbox(), guide, options


def factors(rng):
    """Beside a factor model, a scalar has two modes, which the guide has or has not got."""
    light, centre = rng.uniform(0.2, 0.5), rng.uniform(3, 6)
    both = dist.MixtureSameFamily(
        dist.Categorical(np.array([1 - light, light])),
        dist.Normal(np.array([centre, -centre]), 0.5),
    )

    def model():
        numpyro.sample("a", both)
        components(TABLE)

    def guide():
        numpyro.sample("a", dist.Normal(centre, 0.5))
        normals("z", 3, 2), normals("W", 2, 3)

    sizes = {"derived": lambda draw: {"size": jnp.abs(draw["a"])}, "var_names": "size"}
    yield "unlisted basins agree", True, model, guide, sizes
    yield "unlisted basins differ", False, model, guide, {"var_names": "a"}


def ridges(rng):
    """The mean-field optimum of a regression on two nearly equal columns."""
    data = regression_data(100, 2, rng.integers(10**6), rho=rng.uniform(0.99, 0.9999))
    mean, cov = regression_posterior(*data)
    sd = np.diag(np.linalg.inv(cov)) ** -0.5

    def model(x, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 5).expand([2]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ beta, 1), obs=y)

    # So far across the ridge that the exact sd ratio is only just bad.
    ratio, across = rng.uniform(0.55, 0.69), np.array([1.0, -1.0])
    reach = np.sqrt((1 - ratio**2) / (ratio**2 * across @ cov @ across - sd @ sd))
    guide, like = fixed_guide(beta=dist.Normal(mean, sd).to_event(1)), data[0][:20]
    for kind, is_good, x in (
        ("along", True, like),
        ("across", False, np.vstack([like, reach * across])),
    ):
        yield (
            f"predictions {kind} a ridge",
            is_good,
            model,
            guide,
            {"model_args": data, "predict_args": (x,)},
        )


MAKERS = mirrors, eggbox, factors, ridges
