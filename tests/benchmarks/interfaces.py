"""Seconds for every public call on four models, and memory over 50 audits.

python -m tests.benchmarks.interfaces [memory]
"""

import io
import resource
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from numpyro.infer import RenyiELBO

import numpyro_klmodes as klm

from ..helpers import audit, compare, fit, reference, regression, regression_data, repair
from .large import hierarchy, hierarchy_data
from .processes import timed

CASES = {
    "5 x 200 regression": (regression, regression_data(200, 5, rho=0.7)),
    "8 modes in 4-d": (klm.models.random_gaussian_mixture(7, 4, 8, spread=10.0), ()),
    "300 x 2,000 regression": (regression, regression_data(2000, 300, rho=0.5)),
    "hierarchy of 1,000": (hierarchy, (hierarchy_data(1000),)),
}


def time_calls(model, args):
    seconds, data = {}, {"model_args": args}

    def run(name, function, *inputs, **options):
        with timed(seconds, name):
            return function(*inputs, **options)

    run("nuts_reference", reference, model, **data)
    fitted = run("fit", fit, model, **data)
    report = run("audit", audit, model, fitted.guide, fitted, **data)
    run("audit, local", audit, model, fitted.guide, fitted, reference="local", **data)
    run("compare", compare, model, **data)
    run("repair", repair, report)
    run("fit, forward", fit, model, divergence="forward", **data)
    run("fit, Renyi", fit, model, divergence=RenyiELBO(0.5, 8), **data)
    if args and args[0].shape[1] <= 50:
        run("fit, ep", fit, model, divergence="ep", **data)
    run("variance_table", klm.variance_table, report.draws["guide"], report.reference)
    run("mode_table", klm.mode_table, report.draws["guide"], report.reference)
    run("print and HTML", lambda: (str(report), report._repr_html_()))
    run("plot", lambda: report.plot().savefig(io.BytesIO()))
    run("theory.mixture_optima", klm.theory.mixture_optima, 0.7, 3 + len(report.variance) / 100)
    plt.close("all")
    return seconds


def memory_over_audits():
    fitted, megabytes = fit(regression, model_args=regression_data()), []
    for seed in range(50):
        audit(regression, fitted.guide, fitted, model_args=regression_data(seed=seed))
        megabytes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return np.round(megabytes[9::10])


if __name__ == "__main__":
    if sys.argv[1:] == ["memory"]:
        print("Peak MB after every tenth audit:", memory_over_audits())
    else:
        print(
            pd.DataFrame({name: time_calls(*case) for name, case in CASES.items()})
            .round(2)
            .to_string()
        )
