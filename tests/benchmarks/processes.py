"""Each timed job runs in a fresh process, so compilation counts and memory is its own."""

import json
import resource
import subprocess
import sys
import time
from contextlib import contextmanager


def in_fresh_process(module, *arguments, timeout=None):
    """Run `python -m module job ...`, and return the dict that it reports."""
    command = [sys.executable, "-m", module, "job", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=timeout)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def report(results):
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({**results, "gigabytes": gigabytes}, default=float))


@contextmanager
def timed(results, name="seconds"):
    start = time.perf_counter()
    yield
    results[name] = time.perf_counter() - start
