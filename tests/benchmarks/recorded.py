"""Results of every public call for fixed keys, to hold a refactoring against.

python -m tests.benchmarks.recorded record FOLDER [CASE ...]
python -m tests.benchmarks.recorded compare BEFORE AFTER

A record is good for one machine and one set of libraries, so none is committed.
"""

import json
import sys
import time
import warnings
from dataclasses import asdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import RenyiELBO, autoguide
from scipy import stats

import numpyro_klmodes as klm

from ..helpers import (
    audit,
    compare,
    density_model,
    equicorrelated,
    fit,
    fixed_guide,
    reference,
    regression,
    regression_data,
    regression_posterior,
    repair,
    run_svi,
)
from .large import hierarchy, hierarchy_data

CASES = {}
OPTIMISER_TOLERANCE = 1e-4


def case(function):
    CASES[function.__name__] = function
    return function


def whole_job(model, *args, **options):
    fitted = fit(model, model_args=args)
    report = audit(model, fitted.guide, fitted, model_args=args, **options)
    return {"fit": fitted, "audit": report, "repair": repair(report)}


@case
def two_modes():
    model = klm.models.two_component_mixture()
    found, known = whole_job(model), reference(model)
    fitted, draws = found["fit"], found["audit"].draws["guide"]
    return found | {
        "reference": known,
        "again": audit(model, fitted.guide, fitted, reference=known),
        "local": audit(model, fitted.guide, fitted, reference="local"),
        "broad": audit(model, fixed_guide(x=dist.Normal(0.6, 3.3)), {}),
        "variance_table": klm.variance_table(draws, known),
        "mode_table": klm.mode_table(draws, known),
        "forward": fit(model, divergence="forward"),
    }


@case
def four_modes():
    return whole_job(klm.models.random_gaussian_mixture(7, 4, 4, spread=10.0))


@case
def correlated():
    guides = autoguide.AutoNormal, autoguide.AutoLowRankMultivariateNormal
    guides += (autoguide.AutoMultivariateNormal,)
    return dict(compare(klm.models.correlated_gaussian(equicorrelated(0.8, 12)), guides).items())


@case
def divergences():
    data = {"model_args": regression_data(200, 5, rho=0.7)}
    losses = {"forward": "forward", "ep": "ep", "renyi": RenyiELBO(0.5, 8)}
    return {name: fit(regression, divergence=loss, **data) for name, loss in losses.items()}


@case
def own_draws():
    args = regression_data(60, 3, rho=0.6)
    mean, covariance = regression_posterior(*args)
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, (4, 1000))
    guide = autoguide.AutoDiagonalNormal(regression)
    params = run_svi(regression, guide, *args, steps=100)
    options = {"model_args": args, "derived": lambda draw: {"total": draw["beta"].sum()}}
    references = {"kept": {"beta": draws}, "replaced": {"beta": draws + 0.3}, "local": "local"}
    return {
        name: audit(regression, guide, params, reference=given, **options)
        for name, given in references.items()
    }


@case
def schools():
    return whole_job(klm.models.eight_schools())


@case
def centred_schools():
    model = klm.models.eight_schools(centered=True)
    fitted = fit(model)
    methods = "nuts", "local"
    return {name: audit(model, fitted.guide, fitted, reference=name) for name in methods}


@case
def relabelled():
    def model(y):
        means = numpyro.sample("means", dist.Normal(0, 5).expand([2]).to_event(1))
        weights = dist.Categorical(numpyro.sample("weights", dist.Dirichlet(jnp.ones(2))))
        numpyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(means, 1)), obs=y)

    return whole_job(model, np.random.default_rng(0).normal(np.repeat([-3.0, 3.0], [30, 50])))


@case
def shapes():
    ring = density_model(lambda x: -(((x @ x) ** 0.5 - 3) ** 2) / 0.5, (2,))
    normal = klm.models.correlated_gaussian(np.eye(14))
    student = dist.MultivariateStudentT(8, jnp.zeros(14), 0.87 * jnp.eye(14))
    return {
        "ring": audit(ring, fixed_guide(x=dist.Normal(jnp.zeros(2), 2.2).to_event(1)), {}),
        "shared scale": audit(normal, fixed_guide(x=student), {}),
    }


@case
def many_latents():
    args = (hierarchy_data(520),)
    found = whole_job(hierarchy, *args)
    local = audit(hierarchy, found["fit"].guide, found["fit"], model_args=args, reference="local")
    return found | {"local": local}


@case
def low_rank():
    model = density_model(lambda x: -(x @ x) / 2 + 0.49 * x.sum() ** 2 / 600, (600,))
    found = whole_job(model, reference="local")
    return found | {"guide": fit(model, autoguide.AutoLowRankMultivariateNormal, num_starts=2)}


@case
def awkward():
    def rate():
        numpyro.sample("rate", dist.Gamma(3.0, 1.0))

    def unbounded():
        numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))

    def heavy():
        numpyro.sample("x", dist.StudentT(2.5))

    delta = autoguide.AutoDelta(rate)
    return {
        "outside": audit(rate, fixed_guide(rate=dist.Normal(3, 1.7)), {}),
        "point": audit(rate, delta, run_svi(rate, delta)),
        "improper": audit(unbounded, fixed_guide(x=dist.Normal()), {}),
        "heavy": audit(heavy, fixed_guide(x=dist.Normal(0, 1.2)), {}),
    }


@case
def hand_written():
    def model(y):
        noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 5)), noise), obs=y)

    def guide(y):
        sd = numpyro.param("sd", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("mu", dist.Laplace(numpyro.param("loc", 0.0), sd))

    y = np.random.default_rng(0).normal(2, 0.5, 30)
    report = audit(model, guide, run_svi(model, guide, y, steps=150), model_args=(y,))
    return {"audit": report, "repair": repair(report), "fit": fit(model, guide, model_args=(y,))}


def plain(result):
    """Nested dicts and lists of everything that a user can read."""
    if isinstance(result, klm.Report):
        names = "checks", "variance", "modes", "worst_direction", "elbo", "khat", "unavailable"
        fields = {name: getattr(result, name) for name in (*names, "reference")}
        return plain(fields | {"kl": asdict(result.kl), "text": str(result).splitlines()}) | {
            "findings": [[finding.code, finding.message] for finding in result.findings]
        }
    if isinstance(result, klm.Reference):
        names = (
            "modes",
            "mode_means",
            "log_evidence",
            "log_evidence_se",
            "problems",
            "ess",
            "method",
        )
        sds = {name: value.std(axis=(0, 1)) for name, value in result.samples.items()}
        return plain({name: getattr(result, name) for name in names} | {"sds": sds})
    if isinstance(result, klm.Fit):
        names = "params", "optima", "converged", "divergence", "report"
        return plain({name: getattr(result, name) for name in names})
    if hasattr(result, "to_dict"):
        return plain(result.to_dict())
    if isinstance(result, dict):
        return {str(name): plain(value) for name, value in result.items()}
    return np.asarray(result).tolist()


def record(folder, *names):
    Path(folder).mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    for name in names or CASES:
        start = time.perf_counter()
        (Path(folder) / f"{name}.json").write_text(json.dumps(plain(CASES[name]())))
        print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)


def standard_error(path, record):
    """The stated error of the number at `path`, if it has one."""
    *parents, last = path
    places = [(*parents, f"{last}_se")]
    if parents:
        *above, column = parents
        places += [(*above, "se" if column == "value" else f"{column}_se", last)]
        places += [(*parents, "errors", last)]
    return next((record[place] for place in places if record.get(place)), None)


def leaves(path):
    pairs = jax.tree.leaves_with_path(json.loads(path.read_text()))
    return {tuple(getattr(k, "key", getattr(k, "idx", k)) for k in keys): v for keys, v in pairs}


def decisions(record):
    """Headlines, the codes of findings, convergence and the numbers of modes and optima."""
    return {
        (path[: path.index("findings")], value) if "findings" in path else (path, value)
        for path, value in record.items()
        if path[-2:] == ("text", 0) or path[-1] == "converged" or path[-3::2] == ("findings", 0)
    } | {(path, None) for path in record if path[-2] in ("posterior_mass", "starts")}


def hold_against(before, after):
    """Whether any decision changed, or any estimate moved by more than its Monte Carlo error."""
    failed = False
    for path in sorted(Path(after).glob("*.json")):
        old, new, gaps = leaves(before / path.name), leaves(path), {}
        for place in old.keys() & new.keys():
            errors = [error for each in (old, new) if (error := standard_error(place, each))]
            # A repaired guide is fitted to the draws, so with other draws it is another guide.
            if errors and (place[0] != "repair" or "reference" in place):
                unit = np.linalg.norm([*errors, OPTIMISER_TOLERANCE])
                gaps[place] = np.nan_to_num(abs(old[place] - new[place]) / unit)
        changed, worst = decisions(old) ^ decisions(new), max(gaps, key=gaps.get)
        where = ".".join(map(str, worst))
        print(f"{path.stem}: the worst of {len(gaps)} gaps is {gaps[worst]:.1f} errors, at {where}")
        for decision in sorted(changed, key=str):
            print("    before:" if decision in decisions(old) else "    after:", *decision)
        failed |= bool(changed) or gaps[worst] > stats.norm.isf(0.001 / len(gaps))
    return failed


if __name__ == "__main__":
    if sys.argv[1] == "record":
        record(*sys.argv[2:])
    else:
        sys.exit(int(hold_against(Path(sys.argv[2]), sys.argv[3])))
