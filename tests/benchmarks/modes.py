"""Multimodal posteriors with exact masses: which modes are found, beside other samplers.

    python -m tests.benchmarks.modes STUDY [--only NAME ...] [--keys N ...]

`found` audits a guide that sits on one mode. `peers` needs blackjax and dynesty.
"""

import argparse
import time
from functools import partial

import jax
import numpy as np
import numpyro
from numpyro.infer.autoguide import AutoMultivariateNormal
from scipy import stats

import numpyro_klmodes as klm

from ..landscapes import Tags, mixture, nights, sinusoid, waves, wrapped_phases

_NARROW = {1: 0.003, 2: 0.02, 5: 0.15, 10: 0.3, 20: 0.5, 50: 0.75}  # of the other modes' widths
_THREE, _EIGHT = [0.55, 0.33, 0.12], np.arange(5, 13) / 68


def _periodic(seed, frequency, noise, **sampling):
    return sinusoid(nights(np.random.default_rng(seed), **sampling), frequency, noise=noise)


def _tags(count, ambiguous):
    return Tags.of(count, ambiguous).landscape(ambiguous)


LANDSCAPES = {
    **{f"unequal{d}": partial(mixture, d, [0.82, 0.12, 0.06], [1, 1.2, 0.9]) for d in _NARROW},
    **{f"narrow{d}": partial(mixture, d, _THREE, [1, w, 1], seed=1) for d, w in _NARROW.items()},
    **{f"heavy{d}": partial(mixture, d, _THREE, [0.5, 0.3, 0.8], seed=2, tails=3) for d in _NARROW},
    **{
        f"curved{d}": partial(mixture, d, _THREE, [0.7, 0.6, 0.8], seed=3, bend=0.6)
        for d in (2, 5, 10, 20, 50)
    },
    **{
        f"eight{d}": partial(mixture, d, _EIGHT, [1.0] * 8, seed=4, stretch=stretch)
        for d, stretch in ((3, 10), (10, 3), (30, 1.5))
    },
    "aliases": partial(_periodic, 1, 2.31, 0.5, count=20, span=1000, jitter=0.02),
    "faint": partial(_periodic, 2, 0.37, 0.8, span=2000),
    "tags20": partial(_tags, 10, [3]),
    "tags50": partial(_tags, 25, [2, 7, 11]),
}
_TIMES = np.random.default_rng(3).uniform(0, 1000, 40)
VARIANTS = {
    "needle10": partial(mixture, 10, _THREE, [1, 0.03, 1], seed=1),
    "nightly": partial(_periodic, 0, 1.03, 0.3),
    "irregular": partial(sinusoid, _TIMES[:15], 4.2),
    "seasons": partial(sinusoid, _TIMES % 30 + 365 * (_TIMES // 250), 0.77),
    "phase": partial(waves, _TIMES, [2.31]),
    "two_waves": partial(waves, _TIMES, [0.43, 2.31]),
    "wrapped": wrapped_phases,
    "tags400": partial(_tags, 200, [3, 50, 77, 120, 160, 199]),
}


def scored(landscape, shares):
    """The modes over 5% that were found, how many there are, and the worst error of a mass."""
    heavy = landscape.masses > 0.05
    found = shares[heavy] > landscape.masses[heavy] / 10
    return found.sum(), heavy.sum(), np.abs(shares - landscape.masses).max()


def ours(landscape, key):
    return klm.nuts_reference(key, landscape, progress_bar=False).samples, None


def found(landscape, key):
    """With a Gaussian guide at the optimum of one start, which sits on one mode."""
    fit = klm.fit(key, landscape, AutoMultivariateNormal, num_starts=1, progress_bar=False)
    start = time.perf_counter()
    report = klm.audit(key, landscape, fit.guide, fit.params, progress_bar=False)
    draws = {name: report.draws["guide"].posterior[name].values for name in landscape.priors}
    missed = (landscape.masses - landscape.shares(draws)).clip(0).sum()
    hits, count, error = scored(landscape, landscape.shares(report.reference.samples))
    state = "; ".join(report.reference.problems) or "reliable"
    told = (
        f"{hits} of {count}, masses within {error:.3f}, {state}, {report.verdict} at {missed:.2f}"
    )
    figures = hits == count, error < 0.02, report.reference.reliable, bool(report) and missed > 0.1
    return f"{told} missed, {time.perf_counter() - start:.1f} s", figures


def peers(landscape, key):
    from . import samplers

    told, figures = [], []
    for sampler in (ours, *samplers.ALL):
        jax.clear_caches()
        start = time.perf_counter()
        draws, weights = sampler(landscape, key)
        seconds = time.perf_counter() - start
        hits, count, error = scored(landscape, landscape.shares(draws, weights))
        told.append(f"{sampler.__name__} {hits}/{count} ±{error:.3f} {seconds:.1f} s")
        figures.append((hits, error, seconds))
    return ", ".join(told), figures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=["found", "peers"])
    parser.add_argument("--only", nargs="+", choices=LANDSCAPES | VARIANTS, default=LANDSCAPES)
    parser.add_argument("--keys", nargs="+", type=int, default=[0])
    options, results = parser.parse_args(), []
    numpyro.enable_x64()
    for name in options.only:
        landscape = (LANDSCAPES | VARIANTS)[name]()
        for seed in options.keys:
            told, figures = globals()[options.study](landscape, jax.random.key(seed))
            results.append(figures)
            print(f"{name}, key {seed}: {told}", flush=True)
    if options.study == "found":
        counts = np.sum(results, axis=0)
        what = "every mode", "masses within 0.02", "reliable", "false passes"
        print(f"Of {len(results)} runs:", dict(zip(what, counts.tolist(), strict=True)))
    else:
        hits, errors, seconds = np.transpose(results, (2, 0, 1))
        print("Modes found", hits.sum(axis=0), "median error", np.median(errors, axis=0).round(3))
        print("Geometric mean of the seconds", stats.gmean(seconds).round(1))


if __name__ == "__main__":
    main()
