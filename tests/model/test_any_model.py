"""Every kind of site and handler, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal, AutoNormal
from numpyro.infer.reparam import CircularReparam, LocScaleReparam
from scipy import special, stats

from ..helpers import (
    KEY,
    assert_evidence,
    assert_moments,
    audit,
    codes,
    compare,
    fit,
    fixed_guide,
    reference,
    regression,
    regression_data,
    regression_posterior,
    repair,
    run_svi,
)


def test_supports():
    exact = {
        "positive": dist.Gamma(5.0, 2.0),
        "interval": dist.Beta(3.0, 5.0),
        "simplex": dist.Dirichlet(np.array([3.0, 4.0, 5.0])),
        "cholesky": dist.LKJCholesky(3, 3.0),
        "angle": dist.VonMises(0.5, 8.0),
    }

    def model():
        fixed_guide(**exact)()
        numpyro.sample("ordered", ordered)

    ordered = dist.TransformedDistribution(
        dist.Normal(np.zeros(2), 0.3).to_event(1), dist.transforms.OrderedTransform()
    )
    report = audit(model, fixed_guide(**exact, ordered=ordered), {})
    assert report.verdict == "trustworthy"
    assert_evidence(report.reference, 0.0)
    assert report.kl.total == pytest.approx(0, abs=0.03)
    for name in ("positive", "interval", "simplex"):
        assert_moments(
            report.reference.samples[name], exact[name].mean, np.sqrt(exact[name].variance), 4.5
        )
    assert report.variance.loc["cholesky[0, 0]", "posterior_sd"] == 0


def test_very_wide_bounds():
    def model():
        x = numpyro.sample("x", dist.Uniform(-1e6, 1e6))
        numpyro.sample("y", dist.Normal(x, 0.01), obs=3.0)

    report = compare(model, [AutoNormal])["AutoNormal"]
    assert_moments(report.reference.samples["x"], 3.0, 0.01)
    assert_evidence(report.reference, -np.log(2e6))


def test_dependent_support():
    def model():
        upper = numpyro.sample("upper", dist.Gamma(8.0, 4.0))
        x = numpyro.sample("x", dist.Uniform(0, upper))
        numpyro.factor("hump", dist.Beta(4.0, 2.0, validate_args=False).log_prob(x / upper))

    guide = AutoNormal(model, init_loc_fn=numpyro.infer.init_to_value(values={"upper": 3.0}))
    params = {
        "upper_auto_loc": 0.6,
        "upper_auto_scale": 0.35,
        "x_auto_loc": 0.0,
        "x_auto_scale": 0.7,
    }
    report = audit(model, guide, params)
    assert_moments(report.reference.samples["upper"], 2.0, np.sqrt(0.5), 3.75)
    assert report.verdict == "unreliable"
    assert codes(report)[0] == "outside_support"
    assert report.kl.total == np.inf
    better = repair(report)
    assert better.report.verdict == "trustworthy"
    draws = numpyro.infer.Predictive(better.guide, params=better.params, num_samples=500)(KEY)
    assert (draws["x"] < draws["upper"]).all()


def test_handlers_plates_and_deterministic_sites():
    y = np.array([[1.0, np.nan, 3.0], [0.5, 2.0, -1.0]])
    seen = np.isfinite(y)

    def model():
        with numpyro.plate("column", 3), numpyro.plate("row", 2):
            with handlers.reparam(config={"x": LocScaleReparam(0)}):
                x = numpyro.sample("x", dist.Normal(0, 2))
            with handlers.mask(mask=seen), handlers.scale(scale=3.0):
                numpyro.sample("y", dist.Normal(x, 1), obs=y)
        with handlers.scope(prefix="inner"), handlers.scale(scale=2.0):
            numpyro.sample("rate", dist.Gamma(6.0, 1.0))  # squared, it is Gamma(11, 2)
        numpyro.deterministic("constant", jnp.ones(2))
        numpyro.deterministic("positive", x[1, 0] > 0)
        numpyro.deterministic("huge", x[0, 0] + jnp.zeros((30, 400)))

    report = compare(model, [AutoNormal], coords={"row": ["a", "b"]})["AutoNormal"]
    precision = 0.25 + 3 * seen
    samples = report.reference.samples
    assert_moments(samples["x"], 3 * np.nan_to_num(y) / precision, precision**-0.5)
    assert_moments(samples["inner/rate"], 5.5, np.sqrt(11) / 2, 3.6)
    assert report.verdict == "trustworthy"
    assert {"x[a, 0]", "constant[1]", "positive", "huge[29, 399]"} <= set(report.variance.index)
    assert "rows_sampled" in codes(report)
    assert report.draws["guide"].posterior["x_decentered"].dims == (
        "chain",
        "draw",
        "row",
        "column",
    )
    assert len(str(report).splitlines()) <= 24


def test_scan_with_float32_constants():
    y = jnp.asarray([0.3, 1.0, 0.2, -0.5, 0.4], jnp.float32)

    def model():
        def step(previous, observed):
            state = numpyro.sample("state", dist.Normal(previous, 1))
            numpyro.sample("y", dist.Normal(state, 1), obs=observed)
            return state, None

        scan(step, y[0] * 0, y)

    prior = np.minimum.outer(np.arange(1, 6), np.arange(1, 6))
    cov = np.linalg.inv(np.linalg.inv(prior) + np.eye(5))
    report = compare(model, [AutoMultivariateNormal])["AutoMultivariateNormal"]
    assert_moments(report.reference.samples["state"], cov @ y, np.sqrt(np.diag(cov)))
    assert report.verdict == "trustworthy"


def test_fitted_model_params():
    y = np.array([4.0, 5.0, 6.0])

    def model():
        centre = numpyro.param("centre", 0.0)
        x = numpyro.sample("x", dist.Normal(centre, 1))
        numpyro.deterministic("offset", x - centre)
        numpyro.sample("y", dist.Normal(x, 1), obs=y)

    result = compare(model)
    for name, report in result.items():
        assert result.fits[name].params["centre"] == pytest.approx(5, abs=0.1)
        assert report.verdict == "trustworthy"
        assert report.variance.loc["offset", "guide_mean"] == pytest.approx(0, abs=0.1)
    params = {"centre": 1.0, "x_auto_loc": 4.0, "x_auto_scale": 0.5}
    assert audit(model, AutoNormal(model), params).verdict == "trustworthy"


def test_bayesian_flax_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax may lag behind JAX
    from numpyro.contrib.module import random_nnx_module

    x, y = regression_data()
    layer = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))

    def model(x, y):
        net = random_nnx_module("net", layer, dist.Normal(0, 5))
        numpyro.sample("y", dist.Normal(net(x)[:, 0], 1), obs=y)

    mean, cov = regression_posterior(x, y)
    report = compare(model, [AutoMultivariateNormal], model_args=(x, y))["AutoMultivariateNormal"]
    assert_moments(report.reference.samples["net/kernel"][..., 0], mean, np.sqrt(np.diag(cov)))
    assert report.verdict == "trustworthy"


def test_subsampled_plates_are_audited_on_all_data():
    y = np.random.default_rng(0).normal(1, 1.5, 30)

    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        with numpyro.plate("rows", 30, subsample_size=5):
            local = numpyro.sample("local", dist.Normal(0, 0.3))
            numpyro.sample("y", dist.Normal(mu + local, 1), obs=numpyro.subsample(y, 0))

    report = compare(model, [AutoNormal], model_args=(jnp.asarray(y),))["AutoNormal"]
    precision = 0.01 + 30 / 1.09
    assert_moments(report.reference.samples["mu"], y.sum() / 1.09 / precision, precision**-0.5)
    assert len(report.variance) == 31
    assert report.verdict == "trustworthy"


def test_discrete_latents_are_summed_out():
    y = np.random.default_rng(0).normal(np.repeat([0.0, 3.0], [20, 10]))

    def model(y):
        share = numpyro.sample("share", dist.Beta(2, 2))
        with numpyro.plate("rows", len(y)):
            label = numpyro.sample("label", dist.Bernoulli(share))
            mean = numpyro.deterministic("mean", 3.0 * label)
            numpyro.sample("y", dist.Normal(mean, 1), obs=y)

    grid = np.linspace(0, 1, 4001)[1:-1, None]
    log_p = np.log(grid * stats.norm.pdf(y, 3) + (1 - grid) * stats.norm.pdf(y)).sum(1)
    weights = special.softmax(log_p + stats.beta.logpdf(grid[:, 0], 2, 2))
    mean = weights @ grid[:, 0]
    report = compare(model, [AutoNormal], model_args=(y,))["AutoNormal"]
    assert_moments(
        report.reference.samples["share"], mean, np.sqrt(weights @ (grid[:, 0] - mean) ** 2)
    )
    assert list(report.variance.index) == ["share"]
    assert report.verdict == "trustworthy"


def test_forward_mode_only():
    def model():
        x = numpyro.sample("x", dist.Normal(0, 1))
        _, total = jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + x), (0, 0.0))
        numpyro.sample("y", dist.Normal(total, 1), obs=2.0)

    report = compare(model, [AutoNormal])["AutoNormal"]
    assert_moments(report.reference.samples["x"], 0.6, np.sqrt(0.1))
    assert report.verdict == "trustworthy"


def test_closed_over_data_survives_in_both_precisions():
    x, y = regression_data()

    def model():
        regression(x, y)

    guide = AutoNormal(model)
    result = run_svi(model, guide, step_size=0.1)
    single = audit(model, guide, result)
    assert not jax.config.jax_enable_x64
    assert run_svi(model, guide, steps=2).params["beta_auto_loc"].dtype == np.float32
    with jax.enable_x64():
        wide = fit(regression, model_args=regression_data())
        double = audit(regression, wide.guide, wide.params, model_args=regression_data())
    assert wide.params["beta_auto_loc"].dtype == np.float64
    assert single.verdict == double.verdict == "trustworthy"
    assert single.log_evidence == pytest.approx(double.log_evidence, abs=0.01)


def test_obs_mask_placeholders_are_not_an_improper_posterior():
    y, seen = np.array([1.0, 0.0, 2.0, 1.5, 0.5, 1.0]), np.arange(6) != 1

    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        with numpyro.plate("rows", 6):
            numpyro.sample("y", dist.Normal(mu, 1), obs=y, obs_mask=seen)

    report = compare(model, [AutoMultivariateNormal])["AutoMultivariateNormal"]
    assert_moments(report.reference.samples["mu"], 6 / 5.04, 5.04**-0.5)
    assert report.verdict == "trustworthy"


def test_a_scale_shared_by_model_and_guide_cancels():
    data = regression_data()
    guide = fixed_guide(beta=dist.MultivariateNormal(*regression_posterior(*data)))

    def scaled(function):  # by a factor that is not known until the model runs
        return lambda x, y: handlers.scale(function, 1 / jnp.sum(y < np.inf))(x, y)

    report = audit(*(map(scaled, (regression, guide))), {}, model_args=data)
    assert report.verdict == "trustworthy"
    assert abs(report.kl.total) < 0.01


def test_a_stack_of_matrices_does_not_deadlock_the_chains():
    rng = np.random.default_rng(0)
    x, y = rng.random((16, 40)), rng.normal(size=(16, 40))
    kernels = np.exp(-((x[:, :, None] - x[:, None]) ** 2)) + np.eye(40)

    def model():
        variance = numpyro.sample("variance", dist.InverseGamma(3, 2))
        with numpyro.plate("series", len(y)):
            numpyro.sample("y", dist.MultivariateNormal(0.0, variance * kernels), obs=y)

    squares = np.sum(y * np.linalg.solve(kernels, y[..., None])[..., 0])
    exact = dist.InverseGamma(3 + y.size / 2, 2 + squares / 2)
    found = reference(model, target_ess=400)
    assert_moments(found.samples["variance"], exact.mean, exact.variance**0.5, ess=400)


def test_a_hidden_markov_chain_is_summed_out_for_a_flat_guide():
    y = np.random.default_rng(0).normal(np.repeat([0.0, 2.0, 0.0], 8))
    moves = np.array([[0.9, 0.1], [0.1, 0.9]])

    def model():
        gap = numpyro.sample("gap", dist.Normal(2, 1))

        def step(state, seen):
            state = numpyro.sample("state", dist.Categorical(jnp.asarray(moves)[state]))
            numpyro.sample("y", dist.Normal(gap * state, 1), obs=seen)
            return state, None

        scan(step, 0, jnp.asarray(y))

    grid = np.linspace(-2, 6, 2001)
    forward = np.outer(stats.norm.pdf(grid, 2), [1, 0])
    for seen in y:
        forward = forward @ moves * stats.norm.pdf(seen, np.outer(grid, [0, 1]))
    weights = forward.sum(axis=1) / forward.sum()
    mean = weights @ grid
    report = compare(model, [AutoDiagonalNormal])["AutoDiagonalNormal"]
    assert_moments(report.reference.samples["gap"], mean, np.sqrt(weights @ (grid - mean) ** 2))
    assert report.kl.optimization == pytest.approx(0, abs=0.01)


def test_batch_norm_is_fitted_with_its_state():
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    from numpyro.contrib.module import flax_module

    x, y = regression_data(columns=1)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            self.param("unused", nn.initializers.zeros, ())
            return nn.BatchNorm(not train, momentum=0.9, use_bias=False, use_scale=False)(x)

    def model(train):
        net = flax_module("net", Net(), jnp.ones((2, 1)), train, mutable=["batch_stats"])
        regression(net(3 + 2 * x, train), y)

    result = fit(model, model_args=(True,), num_starts=2)
    state = result.params["net$state"]["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose(state["mean"], 3 + 2 * x.mean(), rtol=1e-3)
    mean, cov = regression_posterior((x - x.mean()) / x.std(), y)
    stateless = {name: value for name, value in result.params.items() if name != "net$state"}
    report = audit(model, result.guide, stateless, model_args=(True,))
    assert_moments(report.reference.samples["beta"], mean, np.sqrt(np.diag(cov)))
    assert report
    with pytest.raises(ValueError, match=r"mutable state 'net\$state'"):
        audit(model, result.guide, stateless, model_args=(False,))


def test_mutable_arrays_are_read_and_the_users_are_left_alone():
    y, calls = jax.new_ref(jnp.array([1.0, 2.0, 3.0])), jax.new_ref(jnp.zeros(()))

    def model():
        mu, total = numpyro.sample("mu", dist.Normal()), jax.new_ref(jnp.zeros(()))

        def add(_, __):
            total[...] += mu / 4

        jax.lax.fori_loop(0, 4, add, None)
        calls[...] += 1
        numpyro.sample("y", dist.Normal(total[...], 1), obs=y[...])

    assert_moments(reference(model).samples["mu"], 1.5, 0.5)
    assert calls[...] == 0


def test_a_callback_with_no_batching_rule():
    def model():
        mu = numpyro.sample("mu", dist.Normal())
        plain = jax.lax.stop_gradient(mu)
        numpyro.deterministic("twice", jax.pure_callback(lambda v: 2 * np.asarray(v), plain, plain))

    report = compare(model, [AutoNormal])["AutoNormal"]
    assert_moments(report.reference.samples["twice"], 0, 2)
    assert report


def test_an_unwrapped_angle_is_one_mode_in_whichever_turn_the_guide_sits():
    @handlers.reparam(config={"angle": CircularReparam()})
    def model():
        numpyro.sample("angle", dist.VonMises(np.array([3.1, 0.4]), 20).to_event(1))

    params = {"loc": np.array([3.1 - 6 * np.pi, 0.4 + 2 * np.pi]), "scale": np.full(2, 0.226)}
    params = {f"angle_unwrapped_auto_{name}": value for name, value in params.items()}
    report = audit(model, AutoNormal(model), params)
    assert_moments(
        report.reference.samples["angle_unwrapped"], [3.1, 0.4], stats.vonmises(20).std()
    )
    assert_evidence(report.reference, 0.0)
    assert len(report.modes) == 1
    assert report
    assert report.kl.total == pytest.approx(0, abs=0.02)


def test_coordinates_of_a_matrix_are_named_by_its_entries():
    def model():
        factor = numpyro.sample("L", dist.LKJCholesky(4, 5.0))
        numpyro.sample("tie", dist.Normal(factor[3, 0] - factor[2, 1], 0.03), obs=0.0)

    params = {"L_auto_loc": np.zeros(6), "L_auto_scale": np.full(6, 0.27)}
    report = audit(model, AutoNormal(model), params, reference="local")
    assert set(report.worst_direction.index[:2]) == {"L[3, 0]", "L[2, 1]"}
