"""The --seed option, the slow tests, and settings that make many compilations cheaper."""

import gc
import os
import tempfile
from pathlib import Path

import pytest

# The tests' own SVI runs and eager operations take far longer to compile than to run. The
# package's programs keep the optimisation level that it asks for.
XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"

ENVIRONMENT = {
    # Two test processes on two cores: spinning BLAS threads would only get in each other's way.
    "OPENBLAS_NUM_THREADS": "1",
    "MPLBACKEND": "Agg",
    "XLA_FLAGS": XLA_FLAGS,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    # In the workers, glibc keeps freed memory instead of faulting it in again.
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TOP_PAD_": str(2**26),
}
for name, value in ENVIRONMENT.items():
    os.environ.setdefault(name, value)


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="seed of every random stream (default 0)")


def pytest_configure(config):
    # Through the environment, so that subprocesses get it too and helpers.py needs no pytest.
    os.environ["KLMODES_TEST_SEED"] = str(config.getoption("seed"))
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # the workers inherit this run's
        cache = tempfile.TemporaryDirectory(prefix="klmodes-jax-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name


def pytest_collection(session):
    # Only now, since importing them reads the settings above, and xdist's controller needs no JAX.
    session.config.pluginmanager.import_plugin("tests.fixtures")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = set(Path(__file__).with_name("slow.txt").read_text("utf-8").splitlines())
    for item in items:
        if item.nodeid in slow:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """JAX's caches grow to millions of objects, which each full collection would walk again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
