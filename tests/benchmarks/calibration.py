"""Verdicts and stated errors on generated pairs of model and guide with exact answers.

python -m tests.benchmarks.calibration [--models N] [--methods NAME ...]    six guides for each
python -m tests.benchmarks.calibration --questions N     N pairs of each kind, on chosen rows
"""

import argparse
from dataclasses import dataclass

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer.importance import psis_diagnostic

import numpyro_klmodes as klm

from ..helpers import fixed_guide
from .questions import MAKERS

DIMS = (1, 2, 5, 10, 20, 50)
T_DOF = 10
GOOD_JOINT_SHIFT = 0.7


@dataclass(frozen=True)
class Member:
    """One distribution of a family, with its exact moments."""

    distribution: dist.Distribution
    mean: np.ndarray
    sd: np.ndarray
    weights: np.ndarray | float = 1.0
    correlation: np.ndarray | None = None  # None if there is none within a mode


def random_root(rng, dim, sds):
    raw = rng.normal(size=(dim, dim + 3))
    return np.linalg.cholesky(np.atleast_2d(np.corrcoef(raw))) * sds[:, None]


def gaussian(rng, dim, heavy=False):
    sds = 10 ** rng.uniform(-2, 2, dim)
    loc, root = rng.normal(0, 3, dim) * sds, random_root(rng, dim, sds)

    def member(stretch, shift, weight):
        mean, scaled = loc + shift * sds, root * stretch[:, None]
        distribution = dist.MultivariateNormal(mean, scale_tril=scaled)
        if heavy:
            distribution = dist.MultivariateStudentT(T_DOF, mean, scaled * np.sqrt(1 - 2 / T_DOF))
        return Member(distribution, mean, sds * stretch, 1.0, root @ root.T / np.outer(sds, sds))

    return member


def gamma(rng, dim, shapes=(4, 20)):
    shape, rate = rng.uniform(*shapes, dim), 10 ** rng.uniform(-2, 2, dim)

    def member(stretch, shift, weight):
        mean, sd = (shape + shift * np.sqrt(shape)) / rate, np.sqrt(shape) / rate * stretch
        return Member(dist.Gamma((mean / sd) ** 2, mean / sd**2).to_event(1), mean, sd)

    return member


def two_modes(rng, dim):
    heavy, axis = rng.uniform(0.5, 0.85), rng.normal(size=dim)
    locs = np.outer([1, -1], axis / np.linalg.norm(axis)) * rng.uniform(4, 10)
    truth = np.array([heavy, 1 - heavy])
    centre = truth @ locs
    sds = np.sqrt(1 + truth @ (locs - centre) ** 2)

    def member(stretch, shift, weight):
        weights = np.array([1 - (1 - heavy) * weight, (1 - heavy) * weight])
        moved = centre + shift * sds + (locs - centre) * stretch
        parts = dist.Normal(moved, stretch).to_event(1)
        mean = weights @ moved
        sd = np.sqrt(stretch**2 + weights @ (moved - mean) ** 2)
        return Member(dist.MixtureSameFamily(dist.Categorical(weights), parts), mean, sd, weights)

    return member


def contaminated(rng, dim):
    """A tenth of the first coordinate's mass is ten times as wide."""
    scales = np.where(np.arange(dim) == 0, [[1], [10]], 1)
    sds = np.sqrt([0.9, 0.1] @ scales**2)

    def member(stretch, shift, weight):
        weights, mean = np.array([1 - 0.1 * weight, 0.1 * weight]), shift * sds
        parts = dist.Normal(mean, scales * stretch).to_event(1)
        sd = np.sqrt(weights @ scales**2) * stretch
        return Member(dist.MixtureSameFamily(dist.Categorical(weights), parts), mean, sd)

    return member


FAMILIES = {
    "gaussian": gaussian,
    "student": lambda rng, dim: gaussian(rng, dim, True),
    "gamma": gamma,
    "two modes": two_modes,
    "skewed": lambda rng, dim: gamma(rng, dim, (1.5, 3)),
    "contaminated": contaminated,
}


def faults(rng, dim, family, correlation):
    """Stretch, shift and the light mode's share of its true mass. Bad ones are only just so."""
    ones, none = np.ones(dim), np.zeros(dim)
    one = np.arange(dim) == rng.integers(dim)
    correlation = np.eye(dim) if correlation is None else correlation

    def jointly(shift):
        return np.sqrt(shift @ np.linalg.solve(correlation, shift))

    # Between modes, a common stretch or shift would move every component off its own mode.
    slack = 0.15 if family in ("two modes", "contaminated") else 1
    for _ in range(1 if family == "two modes" else 2):
        stretch, shift = ones + slack * rng.uniform(-0.1, 0.1), slack * rng.uniform(-0.1, 0.1, dim)
        yield "good", stretch, shift * min(1, GOOD_JOINT_SHIFT / jointly(shift)), 1.0
    # Signs that follow the tightest direction, so that each row moves as little as it can.
    signs = np.sign(np.linalg.eigh(correlation)[1][:, 0] + 1e-9 * rng.normal(size=dim))
    yield "jointly shifted", ones, signs / jointly(signs) * rng.uniform(1.3, 1.7), 1.0
    yield "narrow", np.where(one, rng.uniform(0.55, 0.69), 1), none, 1.0
    yield "wide", np.where(one, rng.uniform(1.45, 1.8), 1), none, 1.0
    yield "shifted", ones, one * rng.uniform(0.51, 0.7), 1.0
    if family == "two modes":
        yield "mode-missing", ones, none, rng.choice([1e-9, 0.3])
    if family == "contaminated":
        yield "tail-missing", ones, none, 1e-9


def score(seed, methods):
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    family, dim = list(FAMILIES)[seed % len(FAMILIES)], DIMS[seed // len(FAMILIES) % len(DIMS)]
    member = FAMILIES[family](rng, dim)
    truth = member(np.ones(dim), np.zeros(dim), 1.0)
    model, references = fixed_guide(x=truth.distribution), {name: name for name in methods}
    for kind, *fault in faults(rng, dim, family, truth.correlation):
        approximation = member(*fault)
        guide, reports = fixed_guide(x=approximation.distribution), {}
        for method, reference in references.items():
            reports[method] = klm.audit(
                key, model, guide, {}, reference=reference, progress_bar=False
            )
            references[method], key = reports[method].reference, jax.random.split(key)[0]
        rows, found = reports[methods[0]].variance, reports[methods[0]].reference
        errors = {
            "sd_ratio": (rows["sd_ratio"] - approximation.sd / truth.sd) / rows["sd_ratio_se"],
            "mean_shift": (rows["mean_shift"] - (approximation.mean - truth.mean) / truth.sd)
            / rows["mean_shift_se"],
            "log_evidence": found.log_evidence / np.hypot(found.log_evidence_se, 1e-5),
        }
        if family == "two modes" and len(found.modes) == 2:
            heaviest = found.modes.iloc[0]
            errors["mode_mass"] = (heaviest["posterior_mass"] - truth.weights[0]) / np.hypot(
                heaviest["posterior_mass_se"], 1e-5
            )
        yield {
            "kind": kind,
            "family": family,
            "dim": dim,
            **{f"{method} passes": r.verdict == "trustworthy" for method, r in reports.items()},
            "rows pass": (rows["verdict"] == "trustworthy").all(),
            "undecided": reports[methods[0]].verdict == "inconclusive",
            "psis passes": psis_diagnostic(key, {}, model, guide, num_particles=4000) < 0.7,
            **{f"{name} covered": np.mean(np.abs(z) < 1.96) for name, z in errors.items()},
        }


def score_questions(seed):
    rng = np.random.default_rng(seed)
    for kind, is_good, model, guide, options in (pair for make in MAKERS for pair in make(rng)):
        report = klm.audit(jax.random.key(seed), model, guide, {}, progress_bar=False, **options)
        yield {
            "guide": "good" if is_good else "bad",
            "kind": kind,
            **{str(verdict): report.verdict == verdict for verdict in klm.Verdict},
            "missed_mode": any(finding.code == "missed_mode" for finding in report.findings),
        }
    jax.clear_caches()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=36)
    parser.add_argument("--methods", nargs="+", default=["nuts", "hmc", "local"])
    parser.add_argument("--questions", type=int, default=0)
    options, rows = parser.parse_args(), []
    if options.questions:
        table = pd.DataFrame(
            row for seed in range(options.questions) for row in score_questions(seed)
        )
        print(table.groupby(["guide", "kind"]).sum().to_string())
        return
    for seed in range(options.models):
        rows += score(seed, options.methods)
        jax.clear_caches()
    table = pd.DataFrame(rows)
    by_kind = table.groupby("kind", sort=False)
    print(
        by_kind.sum(numeric_only=True)
        .filter(regex="pass|undecided")
        .assign(pairs=by_kind.size())
        .to_string()
    )
    print(table.filter(like="covered").mean().round(3).to_string())
    wrong = table[table[f"{options.methods[0]} passes"] != (table["kind"] == "good")]
    print(wrong.iloc[:, :7].to_string() if len(wrong) else "The first method was always right.")


if __name__ == "__main__":
    main()
