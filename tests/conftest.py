import os

# Two test processes on two cores: spinning BLAS threads would only get in each other's way.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="seed of every random stream (default 0)")


def pytest_configure(config):
    # Through the environment, so that subprocesses get it too and helpers.py needs no pytest.
    os.environ["KLMODES_TEST_SEED"] = str(config.getoption("seed"))
    # Only now, since importing them reads the seed.
    config.pluginmanager.import_plugin("tests.fixtures")
