"""Modes that blind starts miss: scans, redraws of units, products, and an incomplete search."""

import json
import pickle
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from numpyro_klmodes import effort
from numpyro_klmodes.gaussian import independent
from numpyro_klmodes.model.interactions import layers_of
from numpyro_klmodes.reference.nuts import _missing_mass
from numpyro_klmodes.reference.tempering import SEARCHING, tempered
from numpyro_klmodes.results.reference import Searched

from .. import landscapes
from ..factors import normals
from ..helpers import KEY, audit, codes, density_model, fixed_guide, reference, repair
from ..toys import job_for

ERROR = 4.5 * 0.5 / np.sqrt(1000)  # of a share, at the least ESS of a sound reference


def test_a_guide_on_an_alias_misses_everything():
    nights = landscapes.nights(np.random.default_rng(0), span=1500, jitter=0.08)
    model = landscapes.sinusoid(nights, 1.03)
    alias = fixed_guide(
        amplitude=dist.Normal(np.array([1.0, 1.7]), 0.05).to_event(1),
        period=dist.TruncatedNormal(1 / 0.03, 0.005, low=1.0, high=100.0),
    )
    report = audit(model, alias, {})
    np.testing.assert_allclose(model.shares(report.reference.samples), model.masses, atol=0.01)
    assert (report.verdict, report.reference.problems) == ("unreliable", ())
    assert report.missed_mass == pytest.approx(1, abs=0.01)
    assert "holds next to no mass" in report.findings[0].message
    assert "scans of 3 coordinates" in " ".join(str(report).split())


def test_a_scan_that_cannot_finish_leaves_the_reference_in_doubt(monkeypatch):
    monkeypatch.setattr(effort, "SCAN_POINTS", lambda density: 400)
    found = reference(landscapes.wrapped_phases(1000.0), target_ess=100)
    assert any("distance has more peaks than could be scanned" in p for p in found.problems)


def tagged(tags):
    position = numpyro.sample("position", dist.Normal(0, 10).expand([12, 2]).to_event(2))
    numpyro.factor("ranges", tags.log_likelihood(position))


@pytest.mark.parametrize("ambiguous", [[7], [1, 4, 7, 9, 10]], ids=["listed", "product"])
def test_ambiguous_units_are_named_and_weighed(ambiguous):
    tags = landscapes.Tags.of(12, ambiguous)
    masses, means, covariances, sds = map(np.array, zip(*map(tags.truth, range(12)), strict=True))
    guide = fixed_guide(position=dist.MultivariateNormal(means, covariances).to_event(1))
    report = pickle.loads(pickle.dumps(audit(tagged, guide, {}, model_args=(tags,))))
    assert (codes(report)[0], report.reference.problems) == ("missed_mode", ())
    assert report.missed_mass == pytest.approx(1 - masses.prod(), abs=ERROR)
    assert len(report.modes) == (2 if len(ambiguous) == 1 else 1)
    held = report.units.query("guide_mass > 0.5")["posterior_mass"].droplevel("mode")
    exact = {f"position[{tag}]": masses[tag] for tag in ambiguous}
    assert held.to_dict() == pytest.approx(exact, abs=ERROR)
    assert min(exact, key=exact.get)[:9] in report.findings[0].message
    np.testing.assert_allclose(report.variance["posterior_sd"], sds.ravel(), rtol=2 * ERROR)
    assert len(json.loads(json.dumps(report.to_dict()))["units"]) == 2 * len(ambiguous)
    assert "position[7]" in report._repr_html_()
    if len(ambiguous) > 1:
        better = pickle.loads(pickle.dumps(repair(report)))
        assert (better.report.guide_name, better.report.verdict) == ("AutoProduct", "trustworthy")
        draws = better.guide.sample_posterior(KEY, better.params, tags, sample_shape=(20_000,))
        is_near = np.linalg.norm(draws["position"] - tags.places, axis=2) < 2
        np.testing.assert_allclose(is_near.mean(axis=0), masses, atol=ERROR)


def test_jumps_between_unequal_widths_follow_a_shared_latent():
    """Given `shift`, a unit's two modes have closed-form masses."""
    centres, widths, count = np.array([-6.0, 6.0]), np.array([0.2, 0.6]), 8

    def model():
        shift = numpyro.sample("shift", dist.Normal(0, 0.5))
        x = numpyro.sample("x", dist.Normal(shift, 3).expand([count]).to_event(1))
        bumps = dist.Normal(centres, widths).log_prob(x[:, None])
        numpyro.factor("data", jnp.logaddexp(*bumps.T).sum())

    grid = np.linspace(-5, 5, 2001)
    each = stats.norm.pdf(centres, grid[:, None], np.hypot(3, widths))
    weights = special.softmax(stats.norm.logpdf(grid, 0, 0.5) + count * np.log(each.sum(axis=1)))
    found = reference(model, target_ess=1000)
    assert (found.problems, len(found.units)) == ((), 2 * count)
    assert found.samples["shift"].std() == pytest.approx(
        np.cov(grid, aweights=weights, bias=True) ** 0.5, rel=2 * ERROR
    )
    exact = weights @ (each[:, 1] / each.sum(axis=1))
    assert np.mean(found.samples["x"] > 0) == pytest.approx(exact, abs=ERROR)


def test_a_needle_in_a_mixture_is_found_and_mass_beyond_the_modes_is_a_problem():
    model = landscapes.mixture(10, [0.6, 0.4], [1, 0.03])
    found = reference(model, target_ess=1000)
    np.testing.assert_allclose(model.shares(found.samples), model.masses, atol=0.01)
    for gap, problems in ((0.0, []), (np.log(2), ["about 50% of the mass"])):
        searched = Searched(log_evidence=found.log_evidence + gap, log_evidence_se=0.05)
        told = list(map(str, _missing_mass(replace(found._posterior, searched=searched))))
        assert len(told) == len(problems)
        assert all(part in whole for part, whole in zip(problems, told, strict=True))


def test_tempering_gives_the_evidence():
    job = job_for(density_model(lambda x: -jnp.sum((x - 2) ** 2) / 0.02, (3,)))
    runs = tempered(job, independent(np.zeros(3), 5.0), SEARCHING).log_evidence
    exact, error = 1.5 * np.log(2 * np.pi * 0.01), runs.std(ddof=1) / np.sqrt(len(runs))
    assert (
        abs(special.logsumexp(runs, b=1 / len(runs)) - exact) < 6 * error < 2
    )  # 7 degrees of freedom


def plate():
    x, scale = normals("x", 4, 2), jnp.exp(normals("scale"))
    numpyro.sample("y", dist.Normal(x.prod(axis=1), scale), obs=np.ones(4))


def walk():
    numpyro.sample("y", dist.Normal(jnp.diff(normals("x", 21))), obs=np.ones(20))


@pytest.mark.parametrize(
    ("model", "units"),
    [(plate, 4), (walk, 21), (landscapes.mixture(6, [0.5, 0.5], [1, 1]), 0)],
)
def test_the_units_of_a_layer_do_not_interact(model, units):
    job = job_for(model)
    dim = job.density.dim
    z, *far = job.rng.normal(size=(33, dim))
    layers = layers_of(job.density, z, 2 * np.array(far), np.full(dim, 0.01), np.ones(dim, bool))
    assert sum(map(len, layers)) == units
    for layer in layers:
        moves = np.array([np.isin(np.arange(dim), unit) for unit in layer])
        base, whole, *each = job.density.log_density(z + np.vstack([0 * z, moves.sum(0), moves]))
        assert whole - base == pytest.approx(np.sum(each - base))
