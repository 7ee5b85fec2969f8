"""Each undocumented part of JAX that the package rests on: mostly names inside a jaxpr."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import logsumexp

from numpyro_klmodes.compat import jaxprs
from numpyro_klmodes.compat.identity import fingerprint, refresh_captured_arrays
from numpyro_klmodes.compat.lapack import FACTORISATIONS
from numpyro_klmodes.compat.mixture_terms import branches_of
from numpyro_klmodes.compat.precision import WideFunction

TINY = 1e-10  # which float32 loses next to one


def nudged(x):
    return x + TINY


def with_rule(x):
    function = jax.custom_vjp(nudged)
    function.defvjp(lambda x: (nudged(x), None), lambda _, g: (g,))
    return function(x)


def through_a_ref(x):
    held = jax.new_ref(x)
    held[...] += TINY
    return held[...]


CONTAINERS = {
    "jit": jax.jit(nudged),
    "scan": lambda x: jax.lax.scan(lambda c, _: (nudged(c), None), x, length=1)[0],
    "while": lambda x: jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (1, nudged(s[1])), (0, x))[
        1
    ],
    "cond": lambda x: jax.lax.cond(x > 0, nudged, jnp.negative, x),
    "custom_jvp": lambda x: jax.nn.relu(nudged(x)),
    "custom_vjp": with_rule,
    "checkpoint": jax.checkpoint(nudged),
    "scatter": lambda x: x[None].at[0].add(TINY)[0],
    "ref": through_a_ref,
    "cast": lambda x: nudged(x.astype(jnp.float32)),
}


def in_float64(function, x):
    wide = WideFunction(function, x)
    with jax.enable_x64():
        return np.asarray(jax.jit(wide)([], x))


@pytest.mark.parametrize("name", CONTAINERS)
def test_float64_reaches_inside(name):
    assert in_float64(CONTAINERS[name], np.float64(1)) - 1 == pytest.approx(TINY, rel=1e-4)


def test_a_callback_keeps_its_own_precision_and_may_fail():
    def call(x):
        def double(x):
            assert x.dtype == np.float32
            return 2 * x if x > 0 else 1 // 0

        return jax.pure_callback(double, jax.ShapeDtypeStruct((), np.float32), x)

    np.testing.assert_equal([in_float64(call, np.float64(x)) for x in (1, -1)], [2, np.nan])
    assert jaxprs.resists_batching(jax.make_jaxpr(call)(1.0))


def test_every_factorisation_is_known_and_runs_in_turn():
    linalg = jax.lax.linalg

    def all_of_them(m):
        solved = linalg.triangular_solve(linalg.cholesky(m), m, lower=True)
        return solved, linalg.lu(m), linalg.eigh(m), linalg.eig(m), linalg.svd(m), linalg.qr(m)

    stack = np.array([[[2.0, 1], [1, 3]], [[4, 0], [0, 9]]])
    assert {e.primitive.name for e in jax.make_jaxpr(all_of_them)(stack).eqns} >= FACTORISATIONS
    np.testing.assert_allclose(in_float64(linalg.cholesky, stack), np.linalg.cholesky(stack))


@pytest.mark.parametrize(
    "total",
    [
        jax.nn.logsumexp,
        jax.jit(lambda terms: jax.jit(jax.nn.logsumexp)(terms) + jax.nn.softplus(terms[0])),
        lambda terms: jax.nn.logsumexp(terms, b=np.array([0.3, 0.7])),
        lambda terms: jnp.logaddexp(*terms),
        lambda terms: jnp.maximum(*terms),
        lambda terms: jnp.log(np.array([0.3, 0.7]) @ jnp.exp(terms)),
        lambda terms: jnp.log(0.3 * jnp.exp(1 * terms[0]) + jnp.exp(1 * terms[1]) / 2),
        lambda terms: (
            (top := jax.lax.stop_gradient(terms).max()) + jnp.log(jnp.exp(terms - top).sum())
        ),
        lambda terms: (top := terms.max()) + jnp.log(jnp.exp(terms - top).sum()),
    ],
)
def test_the_terms_of_a_mixture_are_found(total):
    jaxpr = jax.make_jaxpr(lambda x: total(-((x - np.array([1.0, 4.0])) ** 2)))(0.0)
    found = jax.jvp(branches_of(jaxpr, 1), (2.0,), (1.0,))
    np.testing.assert_allclose(found, [[-1, -4], [-2, 4]])


def test_links_and_bounds_are_no_mixtures():
    def density(x):
        return jax.nn.softplus(x[0]) + jnp.maximum(x[1], 0) + jnp.log(jnp.exp(x).sum() + 1)

    assert branches_of(jax.make_jaxpr(density)(np.ones(2)), 2) is None


def test_cost_counts_loops_and_products_but_not_work_on_data():
    data, x = np.ones((1000, 10)), np.ones(10)

    def cost(function):
        return jaxprs.cost_of(jax.make_jaxpr(function)(x))

    once = cost(lambda x: jnp.exp(data) @ x)
    looped = cost(lambda x: jax.lax.scan(lambda c, _: (c, data @ c), x, length=7)[1])
    assert (once.work, once.may_not_halt) == (pytest.approx(10_000, rel=0.01), False)
    assert looped.work >= 7 * 10_000
    assert cost(lambda x: jax.lax.while_loop(lambda y: y[0] > 1, jnp.sqrt, x)).may_not_halt


def test_inputs_are_followed_into_loops():
    def function(a, b):
        return jax.lax.scan(lambda c, _: ((c[0] + 1, c[1] * 2), None), (a, b), length=3)[0]

    examples = 1.0, 2.0
    assert jaxprs.inputs_read(jax.make_jaxpr(function)(*examples), slice(1), examples) == (
        True,
        False,
    )


@pytest.mark.parametrize(
    ("function", "counts", "periodic"),
    [
        (lambda x: logsumexp(x, axis=1), {3}, False),
        (lambda x: jnp.logaddexp(x[:, 0], x[:, 1]), {2}, False),
        (jax.nn.softplus, set(), False),
        (jnp.cos, set(), True),
        (lambda x: x % 2, set(), True),
    ],
)
def test_mixtures_and_periods_show(function, counts, periodic):
    jaxpr = jax.make_jaxpr(function)(np.ones((20, 3)))
    assert (jaxprs.component_counts(jaxpr), jaxprs.is_periodic(jaxpr)) == (counts, periodic)


@pytest.mark.parametrize(
    ("function", "counts", "sizes"),
    [
        (lambda x: x @ np.ones(3), {3}, set()),
        (lambda x: x.sum(axis=1).sum(), {3}, set()),
        (lambda x: jnp.outer(x[:, 0], x[0]), set(), {(20, 3)}),
        (lambda x: x[:, :1] * x[0], set(), {(20, 3)}),
        (lambda x: x[:, :1] * np.ones(3), set(), set()),
    ],
)
def test_summed_axes_and_outer_products_show(function, counts, sizes):
    jaxpr = jax.make_jaxpr(function)(np.ones((20, 3)))
    assert (jaxprs.summed_counts(jaxpr), jaxprs.outer_products(jaxpr)) == (counts, sizes)


def test_a_fingerprint_follows_code_and_data_and_nothing_else():
    def of(function, data):
        return fingerprint(jax.make_jaxpr(lambda x: jax.jit(function)(x * data))(1.0))

    ones = np.ones(3)
    assert of(jax.nn.relu, ones) == of(jax.nn.relu, ones.copy())
    assert len({of(jax.nn.relu, ones), of(jax.nn.relu, 2 * ones), of(jnp.abs, ones)}) == 3


def test_an_edit_in_place_is_seen_after_a_refresh():
    data = np.ones(50)

    def traced():
        return jax.make_jaxpr(lambda x: x * data)(1.0)

    before = traced()  # which holds JAX's converted copy
    data[0] = 7
    refresh_captured_arrays()
    assert fingerprint(traced()) != fingerprint(before)
