"""Real posteriors from posteriordb, written as a NumPyro user would write them.

The data and the published draws are not part of this repository. Every function takes `folder`,
the path of a clone of github.com/stan-dev/posteriordb. To check each model against its draws::

    python -m tests.benchmarks.posteriordb FOLDER
"""

import argparse
import inspect
import json
import zipfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints
from numpyro.infer.util import potential_energy, unconstrain_fn


def flat(name, support=constraints.real, shape=()):
    return numpyro.sample(name, dist.ImproperUniform(support, (), shape))


def observe(name, distribution, values):
    with numpyro.plate("observation", len(values)):
        numpyro.sample(name, distribution, obs=values)


def eight_schools(y, sigma):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        z = numpyro.sample("z", dist.Normal(0, 1))
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(mom_iq, kid_score):
    beta = flat("beta", shape=(2,))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    observe("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), kid_score)


def earnings(height, male, earn):
    beta = flat("beta", shape=(4,))
    sigma = flat("sigma", constraints.positive)
    mean = beta[0] + beta[1] * height + beta[2] * male + beta[3] * height * male
    observe("log_earn", dist.Normal(mean, sigma), jnp.log(earn))


def sblrc(X, y):
    with numpyro.plate("predictor", X.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    observe("y", dist.Normal(jnp.dot(X, beta), sigma), y)


def diamonds(X, Y):
    centered = X[:, 1:] - X[:, 1:].mean(axis=0)
    with numpyro.plate("predictor", centered.shape[1]):
        b = numpyro.sample("b", dist.Normal(0, 1))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    observe("Y", dist.Normal(intercept + jnp.dot(centered, b), sigma), Y)


def ar_k(K, y):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    with numpyro.plate("lag", K):
        beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    lagged = jnp.stack([y[K - k : -k] for k in range(1, K + 1)], axis=1)
    observe("y", dist.Normal(alpha + lagged @ beta, sigma), y[K:])


def garch(sigma1, y):
    mu = flat("mu")
    alpha0 = flat("alpha0", constraints.positive)
    alpha1 = flat("alpha1", constraints.unit_interval)
    beta1 = flat("beta1", constraints.interval(0.0, 1 - alpha1))

    def step(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    _, variances = jax.lax.scan(step, sigma1**2, y)
    observe("y", dist.Normal(mu, jnp.sqrt(variances)), y)


def gp_regr(x, y):
    rho = numpyro.sample("rho", dist.Gamma(25, 4))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    kernel = alpha**2 * jnp.exp(-0.5 * (jnp.subtract(x[:, None], x) / rho) ** 2)
    # The published model adds sigma, not its square.
    numpyro.sample("y", dist.MultivariateNormal(0.0, kernel + sigma * jnp.eye(len(x))), obs=y)


def hmm(y):
    theta1 = numpyro.sample("theta1", dist.Dirichlet(jnp.ones(2)))
    theta2 = numpyro.sample("theta2", dist.Dirichlet(jnp.ones(2)))
    mu = flat("mu", constraints.positive_ordered_vector, (2,))
    numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
    log_transition = jnp.log(jnp.stack([theta1, theta2]))
    log_emission = dist.Normal(mu, 1).log_prob(y[:, None])

    def forward(log_state, emission):
        return jax.nn.logsumexp(log_state[:, None] + log_transition, axis=0) + emission, None

    log_state, _ = jax.lax.scan(forward, log_emission[0], log_emission[1:])
    numpyro.factor("y", jax.nn.logsumexp(log_state))


def gauss_mix(y):
    mu = flat("mu", constraints.ordered_vector, (2,))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    with numpyro.plate("component", 2):
        sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    mixing = dist.Categorical(jnp.stack([theta, 1 - theta]))
    observe("y", dist.MixtureSameFamily(mixing, dist.Normal(mu, sigma)), y)


def radon(J, county_idx, floor_measure, log_radon):
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1))
    with numpyro.plate("county", J):
        alpha = numpyro.sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
    beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    observe("log_radon", dist.Normal(alpha[county_idx] + beta * floor_measure, sigma_y), log_radon)


def irt_2pl(y):
    items = numpyro.plate("item", y.shape[0], dim=-2)
    people = numpyro.plate("person", y.shape[1], dim=-1)
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 5))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2))
    with people:
        theta = numpyro.sample("theta", dist.Normal(0, sigma_theta))
    with items:
        a = numpyro.sample("a", dist.LogNormal(0, sigma_a))
        b = numpyro.sample("b", dist.Normal(mu_b, sigma_b))
    with items, people:
        numpyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def election88(
    n_age, n_edu, n_age_edu, n_state, n_region_full,
    age, edu, age_edu, state, region_full, black, female, v_prev_full, y,
):  # fmt: skip
    with numpyro.plate("predictor", 5):
        beta = numpyro.sample("beta", dist.Normal(0, 100))
    logits = beta[0] + beta[1] * black + beta[2] * female + beta[3] * v_prev_full
    logits += beta[4] * female * black
    for group, size, index in [
        ("age", n_age, age),
        ("edu", n_edu, edu),
        ("age_edu", n_age_edu, age_edu),
        ("state", n_state, state),
        ("region", n_region_full, region_full),
    ]:
        sigma = numpyro.sample(f"sigma_{group}", dist.HalfNormal(1))
        with numpyro.plate(group, size):
            logits += numpyro.sample(f"b_{group}", dist.Normal(0, sigma))[index]
    observe("y", dist.Bernoulli(logits=logits), y)


def normal_5(K, y):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(K)))
    with numpyro.plate("component", K):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    observe("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(mu, sigma)), y)


class Posterior(NamedTuple):
    model: Callable
    data: str
    published_model: str | None = None  # the other half of the name of its file of draws
    indices: tuple[str, ...] = ()  # arguments that count from 1 in the data file


POSTERIORS = {
    "eight_schools": Posterior(eight_schools, "eight_schools", "eight_schools_noncentered"),
    "kidiq": Posterior(kidiq, "kidiq", "kidscore_momiq"),
    "earnings": Posterior(earnings, "earnings", "logearn_interaction"),
    "sblrc": Posterior(sblrc, "sblrc", "blr"),
    "diamonds": Posterior(diamonds, "diamonds", "diamonds"),
    "arK": Posterior(ar_k, "arK", "arK"),
    "garch": Posterior(garch, "garch", "garch11"),
    "gp_regr": Posterior(gp_regr, "gp_pois_regr", "gp_regr"),
    "hmm": Posterior(hmm, "hmm_example", "hmm_example"),
    "gauss_mix": Posterior(gauss_mix, "low_dim_gauss_mix", "low_dim_gauss_mix"),
    "radon_mn": Posterior(radon, "radon_mn", indices=("county_idx",)),
    "radon_all": Posterior(radon, "radon_all", indices=("county_idx",)),
    "irt_2pl": Posterior(irt_2pl, "irt_2pl"),
    "election88": Posterior(
        election88, "election88", indices=("age", "edu", "age_edu", "state", "region_full")
    ),
    "normal_5": Posterior(normal_5, "normal_5"),
}
WITH_DRAWS = tuple(name for name, entry in POSTERIORS.items() if entry.published_model)
WITHOUT_DRAWS = tuple(name for name in POSTERIORS if name not in WITH_DRAWS)


def _read(folder, subfolder, stem):
    path = Path(folder) / "posterior_database" / subfolder / f"{stem}.json.zip"
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(f"{stem}.json"))


def load(folder, name):
    """Return a posterior's model and the keyword arguments that hold its data."""
    if name not in POSTERIORS:
        raise ValueError(f"`name` must be one of {tuple(POSTERIORS)}, got {name!r}.")
    posterior = POSTERIORS[name]
    data = _read(folder, "data/data", posterior.data)
    kwargs = {
        key: np.array(data[key]) if isinstance(data[key], list) else data[key]
        for key in inspect.signature(posterior.model).parameters
    }
    return posterior.model, kwargs | {key: kwargs[key] - 1 for key in posterior.indices}


def published_draws(folder, name):
    """Return Stan's draws as site -> ``(chain, draw, ...)``, named and shaped as in the model."""
    if name not in WITH_DRAWS:
        raise ValueError(f"`name` must be one of {WITH_DRAWS}, got {name!r}.")
    posterior = POSTERIORS[name]
    stem = f"{posterior.data}-{posterior.published_model}"
    chains = _read(folder, "reference_posteriors/draws/draws", stem)
    draws, vectors = {}, defaultdict(list)
    for key in chains[0]:  # such as "sigma" or "beta[1]", with the indices in order
        site, bracket, _ = key.partition("[")
        values = np.array([chain[key] for chain in chains])
        if bracket:
            vectors[site].append(values)
        else:
            draws[site] = values
    draws |= {site: np.stack(columns, axis=-1) for site, columns in vectors.items()}
    if name == "eight_schools":  # only theta was published
        draws["z"] = (draws["theta"] - draws["mu"][..., None]) / draws["tau"][..., None]
    return draws


def stein_scores(folder, name):
    """Test a model against its published draws, with no sampling.

    If the draws u come from exp(−U), then E[∇U] = 0 and E[(u − E u)·∇U] = 1 in each unconstrained
    coordinate. The first catches a wrong location and the second a wrong scale. Returns the
    departures from both, in standard errors of these nearly independent draws.
    """
    model, kwargs = load(folder, name)
    draws = {k: v.reshape(-1, *v.shape[2:]) for k, v in published_draws(folder, name).items()}
    if name == "eight_schools":
        del draws["theta"]

    def position_and_gradient(draw):
        position = unconstrain_fn(model, (), kwargs, draw)
        gradient = jax.grad(lambda u: potential_energy(model, (), kwargs, u))(position)
        return ravel_pytree(position)[0], ravel_pytree(gradient)[0]

    with jax.enable_x64():
        u, gradient = map(np.asarray, jax.lax.map(position_and_gradient, draws, batch_size=100))
    terms = np.hstack([gradient, (u - u.mean(axis=0)) * gradient - 1])
    return terms.mean(axis=0) / terms.std(axis=0) * np.sqrt(len(terms))


def main():
    parser = argparse.ArgumentParser(description="Check each model against its published draws.")
    parser.add_argument("folder", type=Path, help="a clone of posteriordb")
    folder = parser.parse_args().folder
    failed = []
    for name in WITH_DRAWS:
        worst = np.max(np.abs(stein_scores(folder, name)))
        print(f"{name:14} largest departure {worst:.1f} standard errors")
        if not worst < 4:
            failed.append(name)
    if failed:
        raise SystemExit(f"These models do not match their draws: {', '.join(failed)}")


if __name__ == "__main__":
    main()
