"""Wall-clock time beside the peers, compilation included, each run in a fresh process.

python -m tests.benchmarks.speed POSTERIORDB [--only NAME ...] [--repeats N] [--once-above SECONDS]

It needs blackjax.
"""

import argparse
import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, psis_diagnostic
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import initialize_model
from scipy import stats

import numpyro_klmodes as klm
from numpyro_klmodes.montecarlo import spread_effective_size

from . import posteriordb
from .accuracy import errors_against
from .processes import in_fresh_process, report, timed

KEY = jax.random.key(0)
MANY_RUNS_ON = ("eight_schools", "kidiq", "diamonds")  # 32 runs of SVI take a minute each time
SAMPLERS = ("reference", "blackjax", "numpyro")
MAX_SD_ERROR = 0.06  # 4.5 errors of a ratio of sds, at an ESS of 4,000 against 10,000 draws


def quality(folder, name, samples):
    """The least ESS of any scalar or its squared deviations, and the worst error in an sd."""
    flat = {n: np.asarray(v).reshape(-1, *v.shape[2:]) for n, v in samples.items()}
    errors = errors_against(posteriordb.published_draws(folder, name), flat)
    ess = min(spread_effective_size(v.reshape(len(v), -1).T).min() for v in flat.values())
    return {"ess": ess, "sd_error": max(1 - errors["min_ratio"], errors["max_ratio"] - 1)}


def run_svi(model, kwargs, key=KEY):
    guide = AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    return guide, jax.block_until_ready(svi.run(key, 10_000, progress_bar=False, **kwargs))


def run_numpyro(model, kwargs, draws):
    options = {"num_chains": 4, "chain_method": "sequential", "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=int(draws), **options)
    mcmc.run(KEY, **kwargs)
    return jax.block_until_ready(mcmc.get_samples(group_by_chain=True))


def run_blackjax(model, kwargs, draws):
    import blackjax

    def chain(key):
        # Inside the one compiled program, so that nothing runs eagerly.
        keys = jax.random.split(key, 3)
        info = initialize_model(keys[0], model, model_kwargs=kwargs)

        def log_density(z):
            return -info.potential_fn(z)

        warmup = blackjax.window_adaptation(
            blackjax.nuts,
            log_density,
            is_mass_matrix_diagonal=False,
            adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
        )
        (state, tuning), _ = warmup.run(keys[1], info.param_info.z, 1000)
        kernel = blackjax.nuts(log_density, **tuning)

        def step(state, key):
            state = kernel.step(key, state)[0]
            return state, state.position

        positions = jax.lax.scan(step, state, jax.random.split(keys[2], int(draws)))[1]
        return jax.lax.map(info.postprocess_fn, positions)

    compiled = jax.jit(chain).lower(KEY).compile()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        chains = list(pool.map(lambda key: jax.device_get(compiled(key)), jax.random.split(KEY, 4)))
    return jax.tree.map(lambda *draws: np.stack(draws), *chains)


def sampler_job(sample, library="numpyro"):
    def job(folder, name, model, kwargs, *options):
        importlib.import_module(library)  # before the clock starts
        results = {}
        with timed(results):
            samples = sample(model, kwargs, *options)
        return {**results, **quality(folder, name, samples)}

    return job


def audit(folder, name, model, kwargs):
    results = {}
    with timed(results, "svi_seconds"):
        guide, fitted = run_svi(model, kwargs)
    if any(np.isnan(value).any() for value in fitted.params.values()):  # as it may on garch
        fitted = fitted._replace(params=klm.fit(KEY, model, guide, model_kwargs=kwargs).params)
    options = {"model_kwargs": kwargs, "progress_bar": False}
    with timed(results):
        first = klm.audit(KEY, model, guide, fitted, **options)
    moved = {name: np.asarray(value) * 1.01 for name, value in fitted.params.items()}
    with timed(results, "second_seconds"):
        klm.audit(KEY, model, guide, moved, reference=first.reference, **options)
    return {**results, "elbo": first.elbo}


def by_hand(folder, name, model, kwargs):
    import arviz
    from arviz_base import from_dict

    (guide, fitted), results = run_svi(model, kwargs), {}
    with timed(results):
        samples = run_numpyro(model, kwargs, 1000)
        draws = Predictive(guide, params=fitted.params, num_samples=4000)(KEY, **kwargs)
        psis_diagnostic(KEY, fitted.params, model, guide, **kwargs)
        for each in (samples, {n: v.reshape(4, 1000, *v.shape[1:]) for n, v in draws.items()}):
            arviz.summary(from_dict({"posterior": jax.device_get(each)}).posterior.to_dataset())
    return {**results, **quality(folder, name, samples)}


def fit(folder, name, model, kwargs):
    results = {}
    with timed(results):
        found = klm.fit(KEY, model, model_kwargs=kwargs, progress_bar=False)
    return {**results, "elbo": found.elbo, "converged": found.converged}


def many_svi_runs(folder, name, model, kwargs):
    results = {}
    with timed(results):
        runs = [run_svi(model, kwargs, key)[1] for key in jax.random.split(KEY, 32)]
    return {
        **results,
        "elbo": max(np.nan_to_num(-np.mean(run.losses[-2000:]), nan=-np.inf) for run in runs),
    }


JOBS = {
    "reference": sampler_job(
        lambda model, kwargs: (
            klm.nuts_reference(KEY, model, model_kwargs=kwargs, progress_bar=False).samples
        )
    ),
    "numpyro": sampler_job(run_numpyro),
    "blackjax": sampler_job(run_blackjax, "blackjax"),
    **{job.__name__: job for job in (audit, by_hand, fit, many_svi_runs)},
}


def measure(options, name):
    """Jobs take turns, so that a drift in the machine's speed falls on all of them alike."""

    def run(job, *extra):
        return in_fresh_process("tests.benchmarks.speed", job, options.folder, name, *extra)

    jobs = dict.fromkeys(("reference", "audit", "fit", "by_hand"), ())
    jobs |= {"many_svi_runs": ()} if name in MANY_RUNS_ON else {}
    runs = {job: [run(job)] for job in jobs}
    for peer, pilot in {"blackjax": run("blackjax", 1000), "numpyro": runs["by_hand"][0]}.items():
        # Capped, since a peer with a stuck chain would never catch up.
        jobs[peer] = (min(int(1000 * runs["reference"][0]["ess"] / pilot["ess"]), 10_000),)
        runs[peer] = [run(peer, *jobs[peer])]
    for _ in range(options.repeats - 1):
        for job, extra in jobs.items():
            if runs[job][0]["seconds"] < options.once_above:
                runs[job].append(run(job, *extra))
    found = {job: pd.DataFrame(results).median() for job, results in runs.items()}
    ours, whole, fitted = found["reference"], found["audit"], found["fit"]
    many = found.get("many_svi_runs", pd.Series({"seconds": np.nan, "elbo": np.nan}))
    return {
        "reference_s": ours.seconds,
        "audit_s": whole.seconds,
        "fit_s": fitted.seconds,
        **{f"x_{p}": found[p].seconds / ours.seconds for p in ("blackjax", "numpyro")},
        "x_by_hand": found["by_hand"].seconds / whole.seconds,
        "x_32_svi": many.seconds / fitted.seconds,
        "x_1_svi": whole.svi_seconds / fitted.seconds,
        "x_second_audit": whole.seconds / whole.second_seconds,
        **{f"{job}_{key}": found[job][key] for job in SAMPLERS for key in ("ess", "sd_error")},
        "elbo_gain": fitted.elbo - many.elbo,
        "converged": fitted.converged,
    }


def import_seconds():
    timings = [{} for _ in range(7)]
    for results in timings:
        for modules in ("numpyro_klmodes", "numpyro, arviz"):
            command = [sys.executable, "-c", f"import {modules}"]
            with timed(results, modules):
                subprocess.run(command, check=True, capture_output=True)
    return pd.DataFrame(timings).median()


def main():
    if sys.argv[1] == "job":
        job, folder, name, *extra = sys.argv[2:]
        return report(JOBS[job](folder, name, *posteriordb.load(folder, name), *extra))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--only", nargs="*", default=posteriordb.WITH_DRAWS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--once-above", type=float, default=np.inf, metavar="SECONDS")
    options, rows = parser.parse_args(), {}
    for name in options.only:
        rows[name] = measure(options, name)
        print(
            name,
            {key: round(float(value), 3) for key, value in rows[name].items()},
            file=sys.stderr,
        )
    table = pd.DataFrame(rows).T
    table.loc["geometric mean"] = table.filter(regex="^x_|_s$").apply(
        stats.gmean, nan_policy="omit"
    )
    print(table.round(2).to_string())
    print(import_seconds().round(2).to_string())
    wrong = table.query("reference_sd_error > @MAX_SD_ERROR or elbo_gain < -0.01 or converged < 1")
    return f"Too inaccurate to count: {', '.join(wrong.index)}" if len(wrong) else None


if __name__ == "__main__":
    sys.exit(main())
