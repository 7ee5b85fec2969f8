"""Large models: their structure, the reference in its coordinates, and signs that it must heed."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_klmodes import effort
from numpyro_klmodes.gaussian import independent
from numpyro_klmodes.montecarlo import Design
from numpyro_klmodes.transport.skews import Skews
from numpyro_klmodes.transport.stages import PulledBack, Stages
from numpyro_klmodes.transport.strands.fit import fit_strands
from numpyro_klmodes.transport.strands.layout import layout_of

from .. import large
from ..helpers import KEY, audit, fixed_guide, repair
from ..toys import job_for

ERROR = 4.5 / np.sqrt(effort.HMC_ESS)  # of a mean, in sds; of an sd, over the root of two


def rough_guide(model):
    guide = AutoNormal(model, init_loc_fn=numpyro.infer.init_to_feasible)
    trace = numpyro.handlers.trace(numpyro.handlers.seed(guide, 0)).get_trace()
    return guide, {name: site["value"] for name, site in trace.items() if site["type"] == "param"}


@pytest.mark.parametrize("make", [large.groups, large.series], ids=["groups", "series"])
def test_a_large_centred_model_is_settled_and_repaired_with_no_option(make):
    made = make(1100)
    report = audit(made.model, *rough_guide(made.model))
    assert (report.verdict, report.method, report.reference.problems) == ("unreliable", "hmc", ())
    assert report.sites["rows"].sort_values().tolist() == [1, 1, 1100]
    for name, (mean, sd) in made.truth().items():
        assert report.variance.loc[name, "posterior_mean"] == pytest.approx(mean, abs=ERROR * sd)
        assert report.variance.loc[name, "posterior_sd"] == pytest.approx(sd, rel=ERROR / 2**0.5)
    if make is large.groups:
        better = repair(report)
        assert better.report.verdict == "trustworthy"
        tau = better.guide.sample_posterior(KEY, better.params, sample_shape=(2000,))["tau"]
        assert tau.std() == pytest.approx(made.truth()["tau"][1], rel=ERROR)


def trend():
    """Looks two steps back, over a length that two does not divide, and has its plate last."""
    x = numpyro.sample("x", dist.Normal(0, 2).expand([2, 101]).to_event(2))
    level = numpyro.sample("level", dist.Normal())
    numpyro.factor(
        "smooth", -10 * jnp.sum(jnp.diff(x, 2) ** 2) - jnp.sum((x[0] - x[1] - level) ** 2)
    )


def pairs():
    a, b = (numpyro.sample(name, dist.Normal().expand([120]).to_event(1)) for name in "ab")
    numpyro.factor("data", -5 * jnp.sum((a + b - 1) ** 2))


@pytest.mark.parametrize(("model", "shape", "reach"), [(trend, (51, 4), 2), (pairs, (120, 2), 0)])
def test_strands_whiten_a_gaussian_exactly(model, shape, reach):
    job = job_for(model)
    seed = independent(job.rng.normal(size=job.density.dim), 0.1)
    layout = layout_of(job.density, seed.loc, seed.sd)
    assert [(strand.shape, strand.reach) for strand in layout.strands] == [(shape, reach)]
    stage = fit_strands(job, layout, seed, []).stage
    white = job.rng.normal(size=(8, job.density.dim))
    np.testing.assert_allclose(stage.whiten(stage.image(white).z), white, atol=1e-8)
    slopes = PulledBack(job.density, Stages((stage,))).with_gradients(white)[1]
    np.testing.assert_allclose(slopes - slopes[0], white[0] - white, atol=0.01)


def one_mirror():
    x = numpyro.sample("x", dist.Normal(0, 3).expand([150]).to_event(1))
    numpyro.factor("data", -50 * jnp.sum((x[1:] - 1) ** 2) - 10 * (x[0] ** 2 - 4) ** 2)


def wide_tail():
    numpyro.sample("x", dist.Normal().expand([150]).to_event(1))
    level = numpyro.sample("level", dist.Normal(0, 300))
    numpyro.factor("data", jnp.log(jnp.exp(-(level**2) / 2) + 2e-6))


@pytest.mark.parametrize("model", [one_mirror, wide_tail])
def test_what_the_chains_would_not_reach_keeps_a_guide_from_passing(model):
    sites = {"x": dist.Normal(np.zeros(150), 1).to_event(1), "level": dist.Normal()}
    if model is one_mirror:
        sites = {
            "x": dist.Normal(np.r_[2, np.ones(149)], np.r_[0.056, np.full(149, 0.1)]).to_event(1)
        }
    report = audit(model, fixed_guide(**sites), {}, reference="hmc")
    assert report.verdict != "trustworthy"
    assert not report.reference.reliable


def test_a_second_peak_of_a_global_gets_chains_though_no_start_reaches_it(monkeypatch):
    def model():
        level = numpyro.sample("level", dist.Normal(0, 3))
        numpyro.sample("x", dist.Normal(0.01 * (level**2 - 4)).expand([150]).to_event(1))
        numpyro.factor("data", -10 * (level**2 - 4) ** 2)

    monkeypatch.setattr(effort, "STRAND_STARTS", lambda density: 0)
    guide = fixed_guide(x=dist.Normal(np.zeros(150), 1).to_event(1), level=dist.Normal(2, 0.056))
    report = audit(model, guide, {}, reference="hmc")
    assert (bool(report), report.reference.reliable) == (False, False)


def test_the_screen_for_slow_rows_sees_a_faint_long_memory():
    """A fifth of the variance is constant within each of eight chains."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 8, 250)) + 0.5 * rng.normal(size=(200, 8, 1))
    error, _ = Design(has_many_rows=True).error_of_mean(rows.reshape(200, -1))
    assert np.median(error) == pytest.approx(0.5 / np.sqrt(8), rel=0.3)


def test_skews_have_the_moments_that_they_are_given():
    skews = Skews.with_moments(np.array([1.0, -2]), np.array([0.5, 3]), np.array([0.4, -0.8]))
    white = np.tile(stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000), (2, 1)).T
    z, log_jacobian, _ = skews.image(white)
    moments = z.mean(axis=0), z.std(axis=0), stats.skew(z)
    np.testing.assert_allclose(moments, [[1, -2], [0.5, 3], [0.4, -0.8]], atol=0.005)
    np.testing.assert_allclose(skews.whiten(z), white, atol=1e-9)
    slopes = (skews.image(white + 1e-6).z - z) / 1e-6
    np.testing.assert_allclose(np.log(slopes).sum(axis=1), log_jacobian, atol=1e-5)
