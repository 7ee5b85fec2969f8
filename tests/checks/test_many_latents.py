"""Joint faults in models with too many dimensions for a square matrix."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..cases import DIM
from ..helpers import audit, codes, density_model, fixed_guide


def test_a_constraint_with_no_curvature_is_checked():
    model = density_model(lambda x: -x @ x / 2 - jnp.abs(x.sum()) / DIM**0.5 / 0.3, (DIM,))
    report = audit(model, fixed_guide(x=dist.Normal(0, np.ones(DIM)).to_event(1)), {})
    assert (report.verdict, codes(report)[0]) == ("unreliable", "too_wide_jointly")


def test_a_guide_pinched_along_one_direction_fails():
    axis = np.ones(DIM) / DIM**0.5
    pinched = dist.MultivariateNormal(0.0, np.eye(DIM) - 0.99 * np.outer(axis, axis))
    report = audit(density_model(lambda x: -x @ x / 2, (DIM,)), fixed_guide(x=pinched), {})
    assert (report.verdict, codes(report)[0]) == ("unreliable", "too_narrow_jointly")


def test_a_guide_much_thicker_than_a_shell_fails():
    def log_density(x):  # the radius is normal, with the guide's mean and 0.28 of its sd
        radius = jnp.linalg.norm(x)
        return dist.Normal(DIM**0.5, 0.2).log_prob(radius) - (DIM - 1) * jnp.log(radius)

    guide = fixed_guide(x=dist.Normal(0, np.ones(DIM)).to_event(1))
    report = audit(density_model(log_density, (DIM,)), guide, {})
    assert report.verdict == "unreliable"
    assert report.checks.loc["empty_space", "verdict"] == "unreliable"
