"""Models with many rows or many latents.

python -m tests.benchmarks.large STUDY [POSTERIORDB]      STUDY: rows, latents or nuts
"""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import special, stats

import numpyro_klmodes as klm

from . import posteriordb
from .processes import in_fresh_process, report, timed

KEY = jax.random.key(0)
OBSERVATIONS_PER_GROUP = 5


def logistic(x, y, batch=1000):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(y), subsample_size=batch):
        logits = numpyro.subsample(x, event_dim=1) @ beta
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=numpyro.subsample(y, event_dim=0))


def logistic_data(rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 50), np.float32)
    for column in range(1, 50):
        x[:, column] = 0.8 * x[:, column - 1] + 0.6 * x[:, column]
    y = rng.random(rows) < special.expit(x @ rng.normal(0, 0.2, 50).astype(np.float32))
    return jnp.asarray(x), jnp.asarray(y)


def laplace_sds(x, y):
    beta = np.zeros(50)
    for _ in range(8):
        hessian, gradient = np.eye(50) / 4, -beta / 4
        for start in range(0, len(y), 50_000):
            rows = np.asarray(x)[start : start + 50_000].astype(float)
            chance = special.expit(rows @ beta)
            hessian += rows.T * (chance * (1 - chance)) @ rows
            gradient += rows.T @ (np.asarray(y)[start : start + 50_000] - chance)
        beta += np.linalg.solve(hessian, gradient)
    return np.sqrt(np.diag(np.linalg.inv(hessian)))


def hierarchy(y):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("tau", dist.HalfNormal(5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    with numpyro.plate("groups", y.shape[1]):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        with numpyro.plate("repeats", len(y)):
            numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def hierarchy_data(groups):
    rng = np.random.default_rng(0)
    return rng.normal(rng.normal(1, 0.7, groups), 1.5, (OBSERVATIONS_PER_GROUP, groups))


def hierarchy_sds(y):
    """By quadrature, with the groups integrated out."""
    count, groups = y.shape
    means, within = y.mean(axis=0), y.var(axis=0).sum() * count
    reach = 25 * np.linspace(-1, 1, 81) / np.sqrt(groups)
    mu, tau, sigma = np.meshgrid(1 + reach / 2, 0.7 + reach / 2, 1.5 + reach / 4, sparse=True)
    spread = tau**2 + sigma**2 / count
    log_p = -groups / 2 * (np.log(spread) + (means.var() + (means.mean() - mu) ** 2) / spread)
    log_p = log_p - groups * (count - 1) * np.log(sigma) - within / (2 * sigma**2)
    log_p = log_p + stats.norm.logpdf(mu, 0, 10) - (tau**2 + sigma**2) / 50
    weights = special.softmax(log_p)
    return [np.sqrt(np.sum(weights * (v - np.sum(weights * v)) ** 2)) for v in (mu, tau, sigma)]


def trained(model, results, *args, **kwargs):
    guide = AutoNormal(model)
    with timed(results, "svi_seconds"):
        svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
        fitted = jax.block_until_ready(svi.run(KEY, 10_000, *args, progress_bar=False, **kwargs))
    return guide, fitted


def audit_locally(model, args, exact_sds, **options):
    results = {}
    guide, fitted = trained(model, results, *args)
    with timed(results):
        audit = klm.audit(
            KEY,
            model,
            guide,
            fitted,
            model_args=args,
            progress_bar=False,
            **options,
        )
    error = np.abs(audit.variance["posterior_sd"] / exact_sds(*args) - 1).max()
    return {
        **results,
        "sd_error": error,
        "confirmed": audit.reference.reliable,
        "verdict": audit.verdict,
    }


def gradient_seconds(rows):
    """NumPyro's NUTS costs this much for each leapfrog step."""
    x, y = logistic_data(int(rows))
    results = {}

    def energy(beta, x, y):
        return -numpyro.infer.util.log_density(logistic, (x, y, None), {}, {"beta": beta})[0]

    gradient = jax.jit(jax.value_and_grad(energy))
    jax.block_until_ready(gradient(jnp.zeros(50), x, y))
    with timed(results):
        for _ in range(100):
            jax.block_until_ready(gradient(jnp.zeros(50), x, y))
    return {"seconds": results["seconds"] / 100}


def leapfrogs_to_ess_400(rows):
    """Counted on fewer rows, which leaves the posterior's shape, and so the count, as it is."""
    mcmc = MCMC(NUTS(logistic), num_warmup=1000, num_samples=1000, progress_bar=False)
    data = logistic_data(int(rows))
    mcmc.warmup(KEY, *data, None, extra_fields=["num_steps"], collect_warmup=True)
    warmup = int(mcmc.get_extra_fields()["num_steps"].sum())
    mcmc.run(KEY, *data, None, extra_fields=["num_steps"])
    ess = numpyro.diagnostics.effective_sample_size(
        np.asarray(mcmc.get_samples(True)["beta"])
    ).min()
    return {"leapfrogs": warmup + int(mcmc.get_extra_fields()["num_steps"].sum()) * 400 / ess}


def audit_with_nuts(folder, name):
    (model, kwargs), results = posteriordb.load(folder, name), {}
    guide, fitted = trained(model, results, **kwargs)
    with timed(results):
        audit = klm.audit(KEY, model, guide, fitted, model_kwargs=kwargs, progress_bar=False)
    found = audit.reference
    return {
        "seconds": results["seconds"],
        "ess": found.ess,
        "reliable": found.reliable,
        "modes": len(found.modes),
    }


def default_nuts(folder, name):
    (model, kwargs), results = posteriordb.load(folder, name), {}
    options = {
        "num_warmup": 1000,
        "num_samples": 1000,
        "num_chains": 4,
        "chain_method": "sequential",
    }
    with timed(results):
        mcmc = MCMC(NUTS(model), progress_bar=False, **options)
        mcmc.run(KEY, **kwargs)
        jax.block_until_ready(mcmc.get_samples())
    return results


JOBS = {
    "rows": lambda rows: audit_locally(logistic, logistic_data(int(rows)), laplace_sds),
    "latents": lambda groups: audit_locally(
        hierarchy, (hierarchy_data(int(groups)),), hierarchy_sds, var_names=["mu", "tau", "sigma"]
    ),
    **{
        job.__name__: job
        for job in (gradient_seconds, leapfrogs_to_ess_400, audit_with_nuts, default_nuts)
    },
}


def main(study, *arguments):
    def run(*job, timeout=None):
        return in_fresh_process("tests.benchmarks.large", *job, timeout=timeout)

    if study == "job":
        return report(JOBS[arguments[0]](*arguments[1:]))
    if study == "nuts":
        rows = {}
        for name in arguments[1:] or ("radon_all", "irt_2pl", "election88"):
            rows[name] = ours = run("audit_with_nuts", arguments[0], name)
            limit = 1.3 * ours["seconds"] + 30  # no need to wait once the peer has clearly lost
            try:
                ours["numpyro"] = run("default_nuts", arguments[0], name, timeout=limit)["seconds"]
            except subprocess.TimeoutExpired:
                ours["numpyro"] = f"stopped at {limit:.0f}"
    else:
        sizes = {"rows": (100_000, 1_000_000), "latents": (2_000, 20_000)}[study]
        rows = {size: run(study, size) for size in sizes}
    print(pd.DataFrame(rows).T.to_string())
    if study == "rows":
        steps, each = (
            run("leapfrogs_to_ess_400", 20_000)["leapfrogs"],
            run("gradient_seconds", 10**6)["seconds"],
        )
        print(f"NumPyro's NUTS: {steps:,.0f} leapfrogs at {each:.4f} s, or {steps * each:,.0f} s")
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
