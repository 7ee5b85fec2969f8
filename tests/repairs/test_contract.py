"""What every guide family must do: offer candidates that are the guides they turn into."""

import itertools
from dataclasses import replace
from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import numpyro_klmodes as klm
from numpyro_klmodes.effort import Budget
from numpyro_klmodes.model.quantities import Quantities
from numpyro_klmodes.reference import method_for
from numpyro_klmodes.reference.posterior import Request
from numpyro_klmodes.repairs.base import Task
from numpyro_klmodes.repairs.families import FAMILIES
from numpyro_klmodes.results.report import CAUSES

from .. import toys
from ..cases import DIM
from ..helpers import density_model, equicorrelated

MODELS = {
    "one": lambda: klm.models.correlated_gaussian(equicorrelated(0.5, 30)),
    "modes": klm.models.two_component_mixture,
    "funnel": klm.models.funnel,
    "units": lambda: density_model(lambda x: -jnp.sum((x**2 - 9) ** 2), (8,)),
}


@cache
def task_for(name):
    job = toys.job_for(MODELS[name]())
    job = replace(job, question=Quantities(job.density, "x")) if name == "funnel" else job
    method = method_for("nuts" if name in ("funnel", "units") else "local", job.density)
    return Task(job, method.estimate(job, Request(Budget(ess=1000))))


@pytest.mark.parametrize("family", [*FAMILIES, toys.STUDENT], ids=lambda family: family.name)
def test_a_candidate_is_its_guide(family):
    assert family.cures <= set(CAUSES)
    names = ["modes" if "modes" in family.cures or family is toys.STUDENT else "one", "funnel"]
    name, candidate = next((n, c) for n in [*names, "units"] for c in family.build(task_for(n)))
    rng = task_for(name).job.rng
    guide = candidate.as_guide()
    tried, final = candidate.draw(rng, 4000), guide.draw(rng, 4000)
    assert guide.divergence == candidate.divergence
    for ours, theirs in ((tried.log_q, final.log_q), (tried.z.sum(axis=1), final.z.sum(axis=1))):
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-5
    if "modes" in family.cures and name == "modes":
        assert np.mean(final.z > 0) == pytest.approx(0.6, abs=4.5 * np.sqrt(0.24 / 4000))


def test_several_modes_must_be_cured():
    assert (task_for("one").causes, task_for("modes").causes) == (set(), {"modes"})


def test_above_the_dense_limit_no_family_builds_a_matrix():
    job = toys.job_for(density_model(lambda x: -(x @ x) / 2 + 0.49 * x.sum() ** 2 / DIM, (DIM,)))
    task = Task(job, method_for("local", job.density).estimate(job, Request()))
    found = [each for family in FAMILIES for each in family.build(task)]
    assert {(each.family, each.divergence) for each in found} == set(
        itertools.product(["diagonal", "low_rank"], ["reverse", "forward"])
    )
    for candidate in (each for each in found if each.family == "low_rank"):
        total = candidate.draw(job.rng, 2000).z.sum(axis=1)
        assert total.var() / DIM == pytest.approx(50, rel=4.5 * np.sqrt(2 / 2000 + 2 / 6000))
