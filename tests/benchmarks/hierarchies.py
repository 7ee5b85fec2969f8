"""Hierarchies, time series and skewed posteriors, as their authors wrote them, in float64.

    python -m tests.benchmarks.hierarchies STUDY MODELS FOLDER [--only NAME ...] [--keys N ...]

MODELS is a Python file whose `load(name)` gives a model of no arguments. FOLDER keeps the
independent draws between runs.
"""

import argparse
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, init_to_median, init_to_uniform
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

import numpyro_klmodes as klm

from .hard_truths import TRUTHS

STEPS = 10_000  # of SVI, in the study of guides


def load(hard, name):
    return klm.models.funnel() if name == "funnel" else hard.load(name)


def start_for(name):
    return init_to_median if name == "lynx_hare" else init_to_uniform


def truth_of(hard, name, folder):
    if not (path := folder / f"{name}.npz").exists():
        np.savez(path, **TRUTHS[name](hard))
    return dict(np.load(path))


def gaps(draws, truth):
    """The worst of any entry: its median's shift in sds, and its 95% width over the true one."""
    shifts, ratios = [], []
    for name in truth.keys() & draws.keys():
        theirs = truth[name].reshape(len(truth[name]), -1)
        ours = np.reshape(draws[name], (-1, theirs.shape[1]))
        (low, middle, high), (left, centre, right) = (
            np.quantile(each, [0.025, 0.5, 0.975], axis=0) for each in (ours, theirs)
        )
        # A median between two modes has no precision, so there its level is compared.
        by_level = np.abs(np.mean(ours < centre, axis=0) - 0.5) * np.sqrt(2 * np.pi)
        in_gap = np.subtract(*np.quantile(theirs, [0.55, 0.45], axis=0)) > 0.2 * (right - left)
        shifts += [*np.where(in_gap, by_level, np.abs(middle - centre) / theirs.std(axis=0))]
        ratios += [*((high - low) / (right - left))]
    return f"median {max(shifts):.3f} sd, widths {min(ratios):.2f} to {max(ratios):.2f}"


def truths(hard, name, key, folder):
    return f"{len(truth_of(hard, name, folder))} sites"


def reference(hard, name, key, folder):
    start, found = (
        time.perf_counter(),
        klm.nuts_reference(key, load(hard, name), progress_bar=False),
    )
    seconds, state = time.perf_counter() - start, "; ".join(found.problems) or "reliable"
    told = gaps(found.samples, truth_of(hard, name, folder))
    return f"{state}, ESS {found.ess:,.0f}, {seconds:.1f} s, {told}"


def audited(hard, name, key):
    model = load(hard, name)
    guide = AutoNormal(model, init_loc_fn=start_for(name))
    result = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO()).run(
        key, 3000, progress_bar=False
    )
    start, report = time.perf_counter(), klm.audit(key, model, guide, result, progress_bar=False)
    state = "; ".join(report.reference.problems) or "reliable"
    return report, f"audit {time.perf_counter() - start:.1f} s, {report.verdict}, reference {state}"


def repair(hard, name, key, folder):
    (report, told), start = audited(hard, name, key), time.perf_counter()
    better = klm.repair(key, report, progress_bar=False)
    told += f"; repair {time.perf_counter() - start:.1f} s"
    told += f", {better.report.guide_name}, {better.report.verdict}"
    draws = Predictive(better.guide, params=better.params, num_samples=20_000)(key)
    return f"{told}, {gaps(draws, truth_of(hard, name, folder))}"


def speed(hard, name, key, folder):
    told, kernel = (
        audited(hard, name, key)[1],
        NUTS(load(hard, name), init_strategy=start_for(name)),
    )
    options = {"num_chains": 4, "chain_method": "sequential", "progress_bar": False}
    start, mcmc = time.perf_counter(), MCMC(kernel, num_warmup=1000, num_samples=1000, **options)
    mcmc.run(key)
    diverged = mcmc.get_extra_fields()["diverging"].sum()
    return f"{told}; NumPyro {time.perf_counter() - start:.1f} s, {diverged} divergences"


def guides(hard, name, key, folder):
    model, told = load(hard, name), []
    for kind in (AutoNormal, AutoMultivariateNormal, klm.AutoHierarchical):
        elbo, seconds = plain_svi(model, kind(model), key)
        told.append(f"{kind.__name__} {elbo:,.2f} at {1e6 * seconds:.0f} µs")
    return "; ".join(told)


def plain_svi(model, guide, key):
    """The ELBO at the end, and the time of a step once it is compiled."""
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    run = jax.jit(
        lambda state: jax.lax.scan(lambda s, _: svi.update(s), state, length=STEPS // 10)[0]
    )
    state, times = svi.init(key), []
    for _ in range(10):
        start, state = time.perf_counter(), jax.block_until_ready(run(state))
        times.append(time.perf_counter() - start)
    losses = jax.lax.map(
        lambda k: svi.evaluate(state._replace(rng_key=k)), jax.random.split(key, 4000)
    )
    return -float(losses.mean()), min(times) / (STEPS // 10)


def main():
    studies = {study.__name__: study for study in (truths, reference, repair, speed, guides)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("models", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=TRUTHS, default=TRUTHS)
    parser.add_argument("--keys", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    numpyro.enable_x64()
    hard = SimpleNamespace(**runpy.run_path(str(options.models)))
    options.folder.mkdir(exist_ok=True)
    for name in options.only:
        for seed in options.keys:
            told = studies[options.study](hard, name, jax.random.key(seed), options.folder)
            print(f"{name}, key {seed}: {told}", flush=True)


if __name__ == "__main__":
    main()
