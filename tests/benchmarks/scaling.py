"""Audits and repairs of centred models of any size, against quadrature and beside SVI.

    python -m tests.benchmarks.scaling KIND:SIZE ... [--keys N ...] [--repair]

KIND is poisson, binomial or series. The guide is AutoNormal after 10,000 steps of Adam at 0.01.
"""

import argparse
import resource
import sys

import jax
import numpyro
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm

from .. import large
from .processes import in_fresh_process, report, timed


def job(case, seed, repair):
    kind, size = case.split(":")
    made = large.series(int(size)) if kind == "series" else large.groups(int(size), kind)
    key, guide, found = jax.random.key(int(seed)), AutoNormal(made.model), {}
    with timed(found, "svi"):
        svi = SVI(made.model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
        result = jax.block_until_ready(svi.run(key, 10_000, progress_bar=False))
    with timed(found, "audit"):
        audit = klm.audit(key, made.model, guide, result, progress_bar=False)
    found["audit_gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    found |= {"verdict": audit.verdict, "problems": audit.reference.problems}
    for name, (mean, sd) in made.truth().items():
        ours = audit.variance.loc[name]
        found[name] = (ours["posterior_mean"] - mean) / sd, ours["posterior_sd"] / sd
    if repair == "True":
        with timed(found, "repair"):
            better = klm.repair(key, audit, progress_bar=False).report
        found["repaired"] = better.verdict, *map(str, better.findings[:1])
    report(found)


def main():
    if sys.argv[1:2] == ["job"]:
        return job(*sys.argv[2:])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--keys", nargs="+", type=int, default=[0])
    parser.add_argument("--repair", action="store_true")
    options = parser.parse_args()
    for case in options.cases:
        for seed in options.keys:
            found = in_fresh_process("tests.benchmarks.scaling", case, seed, options.repair)
            found = jax.tree.map(lambda x: round(x, 2) if isinstance(x, float) else x, found)
            print(f"{case}, key {seed}: {found}", flush=True)


if __name__ == "__main__":
    main()
