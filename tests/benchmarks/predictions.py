"""Networks, factor models and topic models, judged on what people read off them, in float64.

    python -m tests.benchmarks.predictions STUDY MODELS FOLDER [--only NAME ...] [--keys N ...]

MODELS is a Python file whose `load(name)` gives a model. FOLDER keeps the long independent runs.
"""

import argparse
import runpy
import time
from pathlib import Path

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm

_RNG = np.random.default_rng(5)
INSIDE = _RNG.uniform(-2, 2, (20, 2))
OUTSIDE = _RNG.uniform(2.5, 4, (20, 2)) * _RNG.choice([-1, 1], (20, 2))
WORDS = {"derived": lambda draw: {"mix": draw["theta"] @ draw["phi"]}, "var_names": "mix"}
QUESTIONS = {
    "network": {"predict_args": (np.vstack([INSIDE, OUTSIDE]), None)},
    "components": {"var_names": "fitted"},
    "count_factors": {"var_names": "rate"},
    "topics": WORDS,
    "lda": WORDS,
}
LONG_RUNS = {"network": 6000, "lda": 2500}  # draws of each chain, if not 10,000


def nuts_run(model, key, draws=1000, **options):
    start, chains = time.perf_counter(), {"num_chains": 4, "chain_method": "sequential"}
    mcmc = MCMC(
        NUTS(model, **options), num_warmup=1000, num_samples=draws, progress_bar=False, **chains
    )
    mcmc.run(key)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc, time.perf_counter() - start


def asked_rows(name, model, draws):
    """By NumPyro alone, from draws of the latent sites."""
    question, draws = (
        QUESTIONS[name],
        {n: v for n, v in draws.items() if n not in ("f", "fitted", "rate")},
    )
    if question is WORDS:
        return {"mix": draws["theta"] @ draws["phi"]}
    wanted = ["f", "y"] if name == "network" else [question["var_names"]]
    return Predictive(model, draws, return_sites=wanted)(
        jax.random.key(0), *question.get("predict_args", ())
    )


def against_truth(name, model, rows, folder):
    if not (path := folder / f"{name}_long.npz").exists():
        mcmc, _ = nuts_run(
            model, jax.random.key(78), LONG_RUNS.get(name, 10_000), target_accept_prob=0.9
        )
        np.savez(path, **mcmc.get_samples(group_by_chain=True))
    truth = asked_rows(
        name,
        model,
        {n: np.vstack([*v]) if v.ndim > 2 else v.ravel() for n, v in np.load(path).items()},
    )
    ratios, shifts = [], []
    for site, theirs in truth.items():
        ours = np.asarray(rows[site]).reshape(-1, *theirs.shape[1:])
        ratios += [*np.ravel(ours.std(axis=0) / theirs.std(axis=0))]
        shifts += [*np.ravel(np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) / theirs.std(axis=0))]
    return f"sds {min(ratios):.2f} to {max(ratios):.2f}, means within {max(shifts):.2f} sd"


def audited(name, model, key, **options):
    guide = AutoNormal(model)
    result = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO()).run(
        key, 3000, progress_bar=False
    )
    jax.block_until_ready(result.params)
    start = time.perf_counter()
    report = klm.audit(key, model, guide, result, progress_bar=False, **QUESTIONS[name], **options)
    state, found = (
        "; ".join(report.reference.problems) or "reliable",
        {f.code for f in report.findings},
    )
    notes = sorted(found & {"missed_mode", "reference_corrected"})
    return report, ", ".join(
        [f"audit {time.perf_counter() - start:.1f} s", report.verdict, state, *notes]
    )


def repair(name, model, key, folder):
    report, told = audited(name, model, key)
    told += f", {against_truth(name, model, report.draws['reference'].posterior, folder)}"
    start, better = time.perf_counter(), klm.repair(key, report, progress_bar=False)
    told += f"; repair {time.perf_counter() - start:.1f} s, {better.report.guide_name}"
    draws = Predictive(better.guide, params=better.params, num_samples=20_000, parallel=False)(key)
    rows = asked_rows(name, model, draws)
    return f"{told}, {better.report.verdict}, {against_truth(name, model, rows, folder)}"


def speed(name, model, key, folder):
    """NumPyro's default run, and audits without it and with it. None reuses another's programs."""
    told = audited(name, model, key)[1]
    jax.clear_caches()
    mcmc, seconds = nuts_run(model, key)
    jax.clear_caches()
    given = audited(name, model, key, reference=mcmc)[1]
    return f"{told}; NumPyro {seconds:.1f} s; given that run, {given}"


def main():
    studies = {study.__name__: study for study in (repair, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("models", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=QUESTIONS, default=QUESTIONS)
    parser.add_argument("--keys", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    numpyro.enable_x64()
    load = runpy.run_path(str(options.models))["load"]
    options.folder.mkdir(exist_ok=True)
    for name in options.only:
        for seed in options.keys:
            jax.clear_caches()
            told = studies[options.study](name, load(name), jax.random.key(seed), options.folder)
            print(f"{name}, key {seed}: {told}", flush=True)


if __name__ == "__main__":
    main()
