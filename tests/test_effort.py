"""Budgets fall with a model's cost, within their bounds."""

from types import SimpleNamespace

import pytest

from numpyro_klmodes import effort
from numpyro_klmodes.effort import Allowance, Budget

# Which a model can be too costly for; `Searched` then says that they were left out.
EXTRA_SEARCHES = {
    "SWARM",
    "LINK_PROBES",
    "LISTED_COMBINATIONS",
    "SCANNED_COORDINATES",
    "SEARCHING_PARTICLES",
}


def costing(work, dim=10):
    return SimpleNamespace(work=work, dim=dim)


def test_an_allowance_spends_its_work_within_its_bounds():
    allowance = Allowance(1e6, 10, 500, elements=2000)
    assert [allowance(costing(work, 1)) for work in (1, 1e4, 1e9)] == [500, 100, 10]
    assert allowance(costing(1e4, 1), each=4) == 25
    assert allowance(costing(1, dim=400)) == 5  # memory comes before the floor


def test_a_floor_can_give_way():
    allowance = Allowance(1e3, Allowance(1e6, 2, 10))
    assert [allowance(costing(work)) for work in (10, 1e4, 2e5, 1e9)] == [100, 10, 5, 2]


@pytest.mark.parametrize("name", [n for n, v in vars(effort).items() if isinstance(v, Allowance)])
def test_every_allowance_leaves_something_for_the_largest_model(name):
    counts = [getattr(effort, name)(costing(w, effort.MAX_LATENTS)) for w in (1e6, 1e9, 1e12)]
    assert counts == sorted(counts, reverse=True)
    assert counts[-1] >= (name not in EXTRA_SEARCHES)


def test_a_budget_keeps_the_users_gradients_and_bounds_memory():
    budget = Budget(gradients=123).on(costing(1e3, dim=10_000))
    assert (budget.gradients, budget.draws) == (123, 10_000)
