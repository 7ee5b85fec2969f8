"""The audited density is the one that SVI fits, on generated models."""

from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import Trace_ELBO, TraceEnum_ELBO

from numpyro_klmodes.model.flat import FlatModel

from ..helpers import KEY, SEED

PRIORS = (
    lambda parent: dist.Normal(parent, 1.5),
    lambda parent: dist.Gamma(2.0, jnp.exp(jnp.tanh(parent))),
    lambda parent: dist.Beta(2.0, 3.0),
    lambda parent: dist.Uniform(-1.0, 1 + parent**2),
)
ROWS, STEPS = 4, 3


def generated(seed, subsample):
    """Latents with any support under random handlers; in plates, loops and branches."""

    def model():
        rng = np.random.default_rng(seed)

        def site(name, fn, shape=(), obs=None):
            mask = rng.random(shape) < 0.6 if shape else bool(rng.random() < 0.5)
            wrappers = [handlers.mask(mask=mask), handlers.scale(scale=rng.uniform(0.3, 4))]
            with ExitStack() as stack:
                for wrapper, is_used in zip(wrappers, rng.random(2) < 0.5, strict=True):
                    if is_used:
                        stack.enter_context(wrapper)
                return numpyro.sample(name, fn, obs=obs)

        def prior(parent):
            return PRIORS[rng.integers(len(PRIORS))](parent)

        def observe(name, mean):
            plate = numpyro.plate(f"{name}_rows", ROWS, subsample_size=subsample)
            # Equal rows, so that every minibatch gives the exact density.
            with plate as rows, handlers.scale(scale=rng.uniform(0.3, 4)):
                numpyro.sample(name, dist.Normal(mean, 1), obs=jnp.full(ROWS, 0.4)[rows])

        top = site("top", prior(numpyro.param("offset", 0.0)))
        weights = site("weights", dist.Dirichlet(np.full(3, 2.0)))
        with handlers.scope(prefix="inner"), numpyro.plate("group", ROWS):
            groups = site("groups", prior(top), (ROWS,))
        with handlers.scale(scale=rng.uniform(2, 9)):
            numpyro.factor("_top_log_det", -(top**2))
        step_prior, state = PRIORS[rng.integers(len(PRIORS))], rng.bit_generator.state

        def step(previous, _):
            rng.bit_generator.state = state  # the body is traced more than once
            value = site("path", step_prior(previous))
            observe("seen", value)
            return value, None

        with handlers.scale(scale=rng.uniform(0.5, 2)):
            last = scan(step, top + 0.0, None, length=STEPS)[0]
        observe("y", last + groups.sum() + weights[0])

        def branch(sign):
            def run(_):
                with numpyro.plate("branch_rows", ROWS, subsample_size=subsample) as rows:
                    numpyro.sample("z", dist.Normal(sign * top, 1), obs=jnp.ones(ROWS)[rows])

            return run

        cond(weights[0] > 0.3, branch(1.0), branch(-1.0), None)

    return model


def point_guide(values):
    def guide():
        for name, value in values.items():
            numpyro.sample(name, dist.Delta(value, event_dim=name == "weights"))

    return guide


@pytest.mark.filterwarnings("ignore:Missing a plate")
@pytest.mark.parametrize("seed", range(6 * SEED, 6 * SEED + 6))
def test_density_is_that_of_trace_elbo_times_the_jacobian(seed):
    model, params = generated(seed, subsample=2), {"offset": 0.7}
    flat = FlatModel(model, (), None, params)

    def free_entries(z):
        values = flat.constrain(z)
        values["weights"] = values["weights"][:-1]
        return jnp.concatenate([jnp.ravel(value) for value in values.values()])

    @jax.jit
    def both(z):
        loss = Trace_ELBO().loss(KEY, params, model, point_guide(flat.constrain(z)))
        return flat.log_density(z), jnp.linalg.slogdet(jax.jacfwd(free_entries)(z))[1] - loss

    for z in np.random.default_rng(seed).normal(0, 0.7, (3, flat.dim)):
        np.testing.assert_allclose(*both(z), rtol=1e-4, atol=1e-3)


def test_scaled_discrete_sites_are_summed_as_svi_sums_them():
    def model():
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("rows", 5), handlers.scale(scale=2.5):
            label = numpyro.sample("label", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(mu + 2 * label, 1), obs=jnp.arange(5.0))

    loss = jax.jit(lambda mu: TraceEnum_ELBO().loss(KEY, {}, model, point_guide({"mu": mu})))
    log_density = jax.jit(FlatModel(model, (), None).log_density)
    for mu in (-0.5, 1.2):
        assert log_density(jnp.array([mu])) == pytest.approx(-float(loss(mu)), rel=1e-5)


def test_a_masked_discrete_prior_is_not_counted():
    def model():
        share = numpyro.sample("share", dist.Uniform())
        missing = numpyro.sample("missing", dist.Bernoulli(share).mask(False))
        numpyro.factor("prior", dist.Bernoulli(share).log_prob(missing))

    # The factor sums to one, which leaves the Jacobian.
    assert FlatModel(model, (), None).log_density(jnp.zeros(1)) == pytest.approx(np.log(0.25))


def test_latents_of_a_reversed_scan_are_in_the_order_that_svi_gives_them():
    def model():
        def step(carry, y):
            numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Exponential()), 1), obs=y)
            return carry, None

        scan(step, 0.0, jnp.array([0.0, 1.0, 5.0]), reverse=True)

    flat, z = FlatModel(model, (), None), jnp.array([1.0, 0.0, -1.0])
    guide = point_guide({"x": jnp.exp(z)})
    loss = jax.jit(lambda: Trace_ELBO().loss(KEY, {}, model, guide))()
    np.testing.assert_allclose(flat.log_density(z), z.sum() - loss, rtol=1e-5)
    np.testing.assert_allclose(flat.constrain(z)["x"], np.exp(z), rtol=1e-5)
    np.testing.assert_allclose(flat.unconstrain({"x": jnp.exp(z)})[0], z, atol=1e-5)


def dropout(rate):
    weight = numpyro.sample("weight", dist.Normal())
    kept = jax.random.bernoulli(numpyro.prng_key(), 1 - rate, (10,))
    numpyro.sample("y", dist.Normal(weight * kept, 1), obs=jnp.ones(10))


def noise_in_a_loop():
    def step(total, _):
        return total + jax.random.normal(numpyro.prng_key()), None

    numpyro.sample("x", dist.Normal(scan(step, 0.0, None, length=3)[0], 1))


def hidden_site():
    with handlers.block():
        noise = numpyro.sample("noise", dist.Normal())
    numpyro.sample("x", dist.Normal(noise, 1))


def annealed():
    clock = numpyro.primitives.mutable("clock", {"step": 0.0})
    clock["step"] = clock["step"] + 1
    numpyro.sample("x", dist.Normal(0, 100 / jnp.minimum(clock["step"], 100)))


@pytest.mark.parametrize("model", [lambda: dropout(0.2), noise_in_a_loop, hidden_site, annealed])
def test_a_density_that_changes_at_each_step_is_refused(model):
    with pytest.raises(ValueError, match="no one posterior"):
        FlatModel(model, (), None)


def test_noise_that_is_off_and_state_that_has_settled_are_accepted():
    z, normal = jnp.array([0.5]), dist.Normal().log_prob
    exact = normal(0.5) + 10 * normal(0.5)
    assert FlatModel(dropout, (0.0,), None).log_density(z) == pytest.approx(float(exact))
    settled = FlatModel(annealed, (), None, {"clock": {"step": 500.0}})
    assert settled.log_density(z) == pytest.approx(float(normal(0.5)))


def test_a_param_that_the_model_reads_but_the_guide_declares():
    def model():
        numpyro.sample("x", dist.Normal(numpyro.param("centre"), 1))

    found = FlatModel(model, (), None, {"centre": 2.0}).log_density(jnp.array([2.0]))
    assert found == pytest.approx(-np.log(2 * np.pi) / 2)
