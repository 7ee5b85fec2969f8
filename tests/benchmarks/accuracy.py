"""Accuracy with default options over several seeds, against exact answers and published draws.

python -m tests.benchmarks.accuracy STUDY [--posteriordb FOLDER] [--seeds N] [--only NAME ...]
"""

import argparse
import time

import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro.infer import SVI, Predictive, RenyiELBO, Trace_ELBO
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal, AutoNormal

import numpyro_klmodes as klm

from ..helpers import codes, equicorrelated, loc_and_scale
from . import posteriordb

QUIET = {"progress_bar": False}


def errors_against(published, draws):
    """The worst mean shift in sds, and the least and greatest sd ratio, over (draw, ...) arrays."""
    shifts, ratios = [], []
    for name in published.keys() & draws.keys():
        ours = np.reshape(draws[name], (-1, *published[name].shape[2:]))
        mean, sd = published[name].mean((0, 1)), published[name].std((0, 1))
        shifts.append(np.ravel(np.abs(ours.mean(0) - mean) / sd))
        ratios.append(np.ravel(ours.std(0) / sd))
    ratios = np.concatenate(ratios)
    return {
        "shift": np.concatenate(shifts).max(),
        "min_ratio": ratios.min(),
        "max_ratio": ratios.max(),
    }


def stopped_early(key, model, kwargs):
    guide = AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    return guide, svi.run(key, 2000, progress_bar=False, stable_update=True, **kwargs)


def mixture(key, seed, options):
    model, exact = klm.models.two_component_mixture(0.6, 3.2), klm.theory.mixture_optima(0.6, 3.2)
    for kind in (AutoNormal, AutoDiagonalNormal):
        best, light = (
            klm.fit(key, model, kind, **QUIET),
            klm.fit(key, model, kind, init={"x": -3.0}, **QUIET),
        )
        pairs = [*zip(best.solutions[:2], exact[:2], strict=True), (light, exact[1])]
        report = klm.audit(key, model, light.guide, light.params, **QUIET)
        broad = {n: np.full_like(v, exact[2][n.endswith("scale")]) for n, v in light.params.items()}
        straddling = klm.audit(key, model, light.guide, broad, **QUIET)
        yield {
            "case": kind.__name__,
            "param_error": max(
                np.abs(np.subtract(loc_and_scale(f.params), o[:2])).max() for f, o in pairs
            ),
            "elbo_error": max(abs(f.elbo + o.kl) for f, o in pairs),
            "missed_mass": report.missed_mass,
            "kl_error": max(
                abs(report.kl.total - exact[1].kl), abs(straddling.kl.total - exact[2].kl)
            ),
            "as_expected": (report.verdict, report.captured_mode, len(straddling.modes))
            == ("unreliable", 1, 2)
            and codes(straddling)[0] == "straddles_modes",
        }


def search(key, seed, options):
    cases = {
        "far apart": klm.models.two_component_mixture(0.9, 8),
        **{f"10-d #{i}": klm.models.random_gaussian_mixture(4 * seed + i + 100) for i in range(4)},
        "eggbox": klm.models.eggbox(),
        "shells 2": klm.models.gaussian_shells(2),
        "shells 5": klm.models.gaussian_shells(5),
        "double well": klm.models.double_well(),
        "funnel": klm.models.funnel(),
        "centred schools": klm.models.eight_schools(centered=True),
    }
    for name, model in cases.items():
        if options.only and name.split(" #")[0] not in options.only:
            continue
        found = klm.nuts_reference(key, model, **QUIET)
        masses, all_found = (
            found.modes["posterior_mass"],
            len(found.modes) == len(model.mode_masses),
        )
        yield {
            "case": name.split(" #")[0],
            "all_modes": all_found,
            "mass_error": np.abs(masses - model.mode_masses).max() if all_found else np.nan,
            "evidence_error": abs(found.log_evidence - model.log_evidence),
            "reliable": found.reliable,
        }


def gaussians(key, seed, options):
    root = np.random.default_rng(seed).normal(size=(50, 100))
    cases = {f"rho {rho}": equicorrelated(rho) for rho in (0.5, 0.9, 0.99)}
    for name, cov in {
        **cases,
        "random 50": root @ root.T / 100,
        "0.3 in 50": equicorrelated(0.3, 50),
    }.items():
        model, conditional = klm.models.correlated_gaussian(cov), 1 / np.diag(np.linalg.inv(cov))
        result = klm.compare(key, model, [AutoNormal, AutoMultivariateNormal], **QUIET)
        report, fit = result["AutoNormal"], result.fits["AutoNormal"]
        local = klm.audit(key, model, fit.guide, fit.params, reference="local", **QUIET)
        yield {
            "case": name,
            "variance_error": np.abs(fit.params["x_auto_scale"] ** 2 / conditional - 1)
            .max()
            .item(),
            "ratio_error": np.abs(
                report.variance["sd_ratio"] / np.sqrt(conditional / np.diag(cov)) - 1
            ).max(),
            "factorization_error": abs(report.kl.factorization - klm.theory.mean_field_kl(cov)),
            "jointly": "too_narrow_jointly" in codes(report),
            "full_passes": result["AutoMultivariateNormal"].verdict == "trustworthy",
            "local_sd_error": np.abs(local.variance["posterior_sd"] / model.sd["x"] - 1).max(),
        }


def divergences(key, seed, options):
    cov = equicorrelated(0.9)
    model, two_modes = (
        klm.models.correlated_gaussian(cov),
        klm.models.two_component_mixture(0.6, 3.2),
    )
    loc, scale = loc_and_scale(klm.fit(key, two_modes, divergence="forward", **QUIET).params)
    errors = loc / two_modes.mean["x"] - 1, (scale / two_modes.sd["x"]) ** 2 - 1
    yield {"case": "forward, mixture", "error": np.abs(errors).max()}
    cases = {
        f"Renyi {a}": (RenyiELBO(a, 128), klm.theory.renyi_mean_field(cov, a))
        for a in (0.25, 0.5, 0.9)
    }
    for name, (divergence, exact) in {"forward": ("forward", 1.0), **cases}.items():
        scale = klm.fit(key, model, divergence=divergence, **QUIET).params["x_auto_scale"]
        yield {"case": name, "error": np.abs(scale**2 / exact - 1).max().item()}


def real(key, seed, options):
    for name in options.only or (*posteriordb.WITH_DRAWS, "radon_mn"):
        model, kwargs = posteriordb.load(options.posteriordb, name)
        found = klm.nuts_reference(key, model, model_kwargs=kwargs, **QUIET)
        row = {
            "case": name,
            "other_modes": 1 - found.modes["posterior_mass"].iloc[0],
            "reliable": found.reliable,
        }
        if name in posteriordb.WITH_DRAWS:
            row |= errors_against(
                posteriordb.published_draws(options.posteriordb, name), found.samples
            )
        yield {**row, "log_evidence": found.log_evidence}


def local(key, seed, options):
    for name in options.only or (*posteriordb.WITH_DRAWS, "irt_2pl"):
        model, kwargs = posteriordb.load(options.posteriordb, name)
        fit = klm.fit(
            key, model, AutoMultivariateNormal, model_kwargs=kwargs, num_starts=2, **QUIET
        )
        report = klm.audit(
            key, model, fit.guide, fit.params, model_kwargs=kwargs, reference="local", **QUIET
        )
        row = {
            "case": name,
            "confirmed": report.reference.reliable,
            "trustworthy": report.verdict == "trustworthy",
        }
        if name in posteriordb.WITH_DRAWS:
            published = posteriordb.published_draws(options.posteriordb, name)
            sds = {n: v.std((0, 1)) for n, v in report.reference.samples.items() if n in published}
            errors = np.concatenate([np.ravel(sds[n] / published[n].std((0, 1)) - 1) for n in sds])
            guide = errors_against(
                published, {n: v.values for n, v in report.draws["guide"].posterior.items()}
            )
            row |= {
                "median_sd_error": np.median(np.abs(errors)),
                "guide_min_ratio": guide["min_ratio"],
            }
        yield row


def repair(key, seed, options):
    exact = {
        "mixture": klm.models.two_component_mixture(0.6, 3.2),
        "gaussian": klm.models.correlated_gaussian(equicorrelated(0.9)),
        "10-d": klm.models.random_gaussian_mixture(seed + 200),
    }
    for name in options.only or (*exact, *posteriordb.WITH_DRAWS):
        model, kwargs = (
            (exact[name], {}) if name in exact else posteriordb.load(options.posteriordb, name)
        )
        report = klm.audit(
            key, model, *stopped_early(key, model, kwargs), model_kwargs=kwargs, **QUIET
        )
        better = klm.repair(key, report, **QUIET)
        row = {
            "case": name,
            "guide": f"{type(better.guide).__name__} {getattr(better.guide, 'num_components', '')}",
            "trustworthy": better.report.verdict == "trustworthy",
            "kl": better.report.kl.total,
        }
        if name in posteriordb.WITH_DRAWS:
            draws = Predictive(better.guide, params=better.params, num_samples=20_000)(
                key, **kwargs
            )
            row |= errors_against(posteriordb.published_draws(options.posteriordb, name), draws)
        yield row


STUDIES = {
    study.__name__: study
    for study in (mixture, search, gaussians, divergences, real, local, repair)
}


def summarised(column):
    """Yes-or-no results as a count, numbers as their range."""
    column = column.dropna()
    if column.dtype == bool:
        return f"{column.sum()}/{len(column)}"
    if column.dtype == float:
        return f"{column.min():.3f} to {column.max():.3f}" if len(column) else ""
    return ", ".join(sorted(set(map(str, column))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--posteriordb")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="*")
    options = parser.parse_args()
    rows, clock = [], time.perf_counter()
    for seed in range(options.seeds):
        for row in STUDIES[options.study](jax.random.key(seed), seed, options):
            rows.append({**row, "seconds": time.perf_counter() - clock})
            clock = time.perf_counter()
    print(pd.DataFrame(rows).groupby("case", sort=False).agg(summarised).to_string())


if __name__ == "__main__":
    main()
