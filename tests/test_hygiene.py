"""No output, no global state, no stale answers, few compilations, and Ctrl-C works."""

import gc
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax.monitoring
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal
from threadpoolctl import threadpool_info, threadpool_limits

from .helpers import (
    audit,
    fixed_guide,
    reference,
    regression,
    regression_data,
    regression_posterior,
    run_svi,
)


def test_import_is_silent_and_changes_nothing():
    code = (
        "import sys, jax, numpyro; before = dict(jax.config.values); import numpyro_klmodes; "
        "assert before.items() <= jax.config.values.items(); "
        "assert not {'numpyro_klmodes.plots', 'numpyro_klmodes.theory'} & set(sys.modules)"
    )
    # Without the suite's settings, which would hide the package's making the same ones.
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    done = subprocess.run([sys.executable, "-c", code], env=plain, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_an_audit_compiles_few_programs_and_a_second_none():
    data = regression_data(rows=41)
    guide = AutoNormal(regression)
    result = run_svi(regression, guide, *data, steps=10)
    compilations = []

    def count(event, duration, **_):  # a hit in the cache on disk is such an event too
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        report = audit(regression, guide, result, model_args=data)
        first = len(compilations)
        other = {name: value + 1 for name, value in jax.device_get(result.params).items()}
        audit(regression, guide, other, model_args=data, reference=report.reference)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert 1 <= first <= 8
    assert len(compilations) == first


def test_changed_data_gets_a_new_answer_and_old_results_are_freed():
    x, y = regression_data()
    mean, cov = regression_posterior(x, y)
    guide = fixed_guide(beta=dist.MultivariateNormal(mean, cov))
    first = audit(regression, guide, {}, model_args=(x, y))
    y += 3 * x[:, 0]
    second = audit(regression, guide, {}, model_args=(x, y))
    assert (first.verdict, second.verdict) == ("trustworthy", "unreliable")
    np.testing.assert_allclose(
        second.variance["posterior_mean"], regression_posterior(x, y)[0], atol=0.02
    )
    with pytest.raises(ValueError, match="other data"):
        audit(regression, guide, {}, model_args=(x, y), reference=first.reference)
    compiled = weakref.ref(second.reference._posterior.density)
    del second
    gc.collect()
    assert compiled() is None


def test_calls_on_two_threads_are_right_and_leave_blas_as_it_was():
    def posterior_mean(mean):
        model = fixed_guide(x=dist.Normal(mean, 1))
        return reference(model, target_ess=400).samples["x"].mean()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        before = threadpool_info()
        means = list(pool.map(posterior_mean, [-5.0, 5.0]))
        assert threadpool_info() == before
    np.testing.assert_allclose(means, [-5, 5], atol=4.5 / 400**0.5)


LONG_RUN = """
import numpyro_klmodes as klm
from numpyro_klmodes.reference.nuts.chains import Chains
sample = Chains.sample
def announce_and_run_for_ever(self, mode, count):
    sample(self, mode, 1)
    print("sampling", flush=True)
    sample(self, mode, 10**9)
Chains.sample = announce_and_run_for_ever
klm.nuts_reference(0, klm.models.funnel(), progress_bar=False)
"""


def test_ctrl_c_stops_a_long_run():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    setup = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with subprocess.Popen([sys.executable, "-c", setup + LONG_RUN], **pipes) as process:
        try:
            assert process.stdout.readline() == "sampling\n"
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
