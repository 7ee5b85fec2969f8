"""Independent draws for the hard posteriors, made without the package.

Each function takes the module of the models, and gives draws by site as (draw, ...).
"""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import linalg, special, stats

from .posteriordb import _read

COUNT = 20_000


def published(stem):
    def draws(hard):
        chains = _read(hard.DATA.parents[2], "reference_posteriors/draws/draws", stem)
        sites = defaultdict(list)
        for key in chains[0]:
            sites[key.partition("[")[0]].append(np.concatenate([chain[key] for chain in chains]))
        return {name: np.squeeze(np.stack(columns, axis=-1)) for name, columns in sites.items()}

    return draws


def long_run(name, non_centred=(), accept=0.95, draws=3000):
    def run(hard):
        model = handlers.reparam(hard.load(name), {s: LocScaleReparam(0) for s in non_centred})
        kernel = NUTS(model, target_accept_prob=accept)
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=4 * draws, progress_bar=False)
        mcmc.run(jax.random.key(0))
        print(f"{name}: {mcmc.get_extra_fields()['diverging'].sum()} divergences in the long run")
        return {site: np.asarray(value) for site, value in mcmc.get_samples().items()}

    return run


def collapsed(terms, log_prior, low, high, count, inside=None):
    """Scales by importance sampling, and a vector that is Gaussian given them.

    `terms` holds (rows, targets, sd), for rows @ x − targets ~ N(0, sd). An int sd picks a scale.
    """
    rng, parts = np.random.default_rng(0), [(a.T @ a, a.T @ b, b @ b, len(b)) for a, b, _ in terms]

    def given(log_scales):
        sds = [np.exp(log_scales[sd]) if isinstance(sd, int) else sd for *_, sd in terms]
        precision, shift, square = (
            sum(p[i] / sd**2 for p, sd in zip(parts, sds, strict=True)) for i in range(3)
        )
        root = linalg.cholesky(precision, lower=True)
        white = linalg.solve_triangular(root, shift, lower=True)
        x = linalg.solve_triangular(
            root, white + rng.normal(size=len(shift)), lower=True, trans="T"
        )
        log_p = (white @ white - square) / 2 - np.log(np.diag(root)).sum()
        log_p -= sum(part[3] * np.log(sd) for part, sd in zip(parts, sds, strict=True))
        return x, log_p + log_prior(np.exp(log_scales)) + log_scales.sum()

    points = rng.uniform(low, high, (count // 4, len(low)))
    log_q = np.zeros(len(points))
    for size in (count // 4, count):
        weights = special.softmax(0.7 * (np.array([given(p)[1] for p in points]) - log_q))
        proposal = stats.multivariate_t(weights @ points, np.cov(points.T, aweights=weights), df=4)
        points = proposal.rvs(size, rng).clip(np.array(low) - 6, np.array(high) + 3)
        log_q = proposal.logpdf(points)
    x, log_p = map(np.array, zip(*map(given, points), strict=True))
    weights = special.softmax(np.where(inside(x) if inside else True, log_p - log_q, -np.inf))
    print(f"importance sampling has an ESS of {1 / np.sum(weights**2):,.0f}")
    picks = rng.choice(count, COUNT, p=weights)
    return np.exp(points[picks]), x[picks]


def pilots(hard):
    d = hard.data("pilots")
    eye, (a, b) = np.eye(15), (np.arange(5), 5 + np.arange(8))
    terms = [
        (eye[a] - 10 * eye[13], np.zeros(5), 0),
        (eye[b] - 10 * eye[14], np.zeros(8), 1),
        (eye[a[d["group_id"] - 1]] + eye[b[d["scenario_id"] - 1]], d["y"], 2),
        (eye[13:], np.zeros(2), 1.0),
    ]
    s, x = collapsed(
        terms, lambda s: 0 if s.max() < 100 else -np.inf, [-7, -3, -2], [1, 1, -1], 60_000
    )
    return {f"sigma_{k}": s[:, i] for i, k in enumerate("aby")} | {
        "a": x[:, a],
        "b": x[:, b],
        "mu_a": x[:, 13],
        "mu_b": x[:, 14],
    }


def radon_slopes(hard):
    d = hard.data("radon_mn")
    eye, a, b, county = np.eye(172), np.arange(85), 85 + np.arange(85), d["county_idx"] - 1
    terms = [
        (eye[a[county]] + d["floor_measure"][:, None] * eye[b[county]], d["log_radon"], 0),
        (eye[a] - eye[170], np.zeros(85), 1),
        (eye[b] - eye[171], np.zeros(85), 2),
        (eye[170:], np.zeros(2), 10.0),
    ]
    s, x = collapsed(terms, lambda s: -s @ s / 2, [-0.45, -1.9, -6], [-0.15, -0.5, 0], 20_000)
    return {f"sigma_{k}": s[:, i] for i, k in enumerate(("y", "alpha", "beta"))} | {
        "alpha": x[:, a],
        "beta": x[:, b],
        "mu_alpha": x[:, 170],
        "mu_beta": x[:, 171],
    }


def uk_drivers(hard):
    d = hard.data("uk_drivers")
    n, y, eye = d["n"], d["y"], np.eye(2 * d["n"] + 2)
    level, season = eye[:n], eye[n : 2 * n]
    terms = [
        (sum(season[lag : n - 11 + lag] for lag in range(12)), np.zeros(n - 11), 0),
        (np.diff(level, axis=0), np.zeros(n - 1), 1),
        (level + season + np.outer(d["x"], eye[-2]) + np.outer(d["w"], eye[-1]), y, 2),
    ]

    def log_prior(s):
        return -2.5 * np.log1p(s**2 / 4).sum() if np.all(np.diff(s) > 0) else -np.inf

    def inside(x):
        return np.abs(x[:, :n] - y.mean()).max(axis=1) < 3 * y.std(ddof=1)

    s, x = collapsed(terms, log_prior, [-9, -4.8, -3.1], [-4, -3.2, -2.5], 30_000, inside)
    return {
        "sigma": s,
        "mu": x[:, :n],
        "seasonal": x[:, n:-2],
        "beta": x[:, -2],
        "lambda": x[:, -1],
    }


def on_grid(axes, log_weights):
    """Cells by their weight, and a uniform point within each."""
    rng, cells = np.random.default_rng(0), np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
    picks = rng.choice(
        len(cells), COUNT, p=special.softmax(np.nan_to_num(log_weights(cells), nan=-np.inf))
    )
    return cells[picks] + rng.uniform(-0.5, 0.5, (COUNT, len(axes))) * [a[1] - a[0] for a in axes]


def trend(hard):
    model = hard.load("trend")

    def log_weight(log_s):
        return log_density(model, (), {}, {"s": jnp.exp(log_s)})[0] + log_s.sum()

    axes = *[np.linspace(-16, 1, 125)] * 2, np.linspace(-2, 0, 100)  # the noise is well known
    log_s = on_grid(axes, lambda cells: np.asarray(jax.lax.map(log_weight, cells, batch_size=4096)))
    return {"s": np.exp(log_s)}


def breakpoints(hard):
    model, rng = hard.load("breakpoints"), np.random.default_rng(1)

    def given(knots):
        def log_p(w):
            return log_density(model, (), {}, {"knots": knots, "w": w})[0]

        return *jax.value_and_grad(log_p)(jnp.zeros(4)), -jax.hessian(log_p)(jnp.zeros(4))

    def solved(knots):
        at_zero, shift, precision = map(np.asarray, jax.lax.map(given, knots, batch_size=2000))
        mean = np.linalg.solve(precision, shift[..., None])[..., 0]
        return (
            at_zero + np.sum(mean * shift, 1) / 2 - np.linalg.slogdet(precision)[1] / 2,
            mean,
            precision,
        )

    knots = on_grid([np.linspace(0.0125, 9.9875, 400)] * 2, lambda cells: solved(cells)[0])
    _, mean, precision = solved(knots)
    noise = np.linalg.cholesky(np.linalg.inv(precision)) @ rng.normal(size=(COUNT, 4, 1))
    return {"knots": knots, "w": mean + noise[..., 0]}


def sparse_counts(hard):
    trace = handlers.trace(handlers.seed(hard.load("sparse_counts"), 0)).get_trace()
    return {"p": np.random.default_rng(0).dirichlet(1 + trace["counts"]["value"], COUNT)}


def funnel(hard):
    white = np.random.default_rng(0).normal(size=(10 * COUNT, 10))
    return {"v": 3 * white[:, 0], "x": np.exp(1.5 * white[:, :1]) * white[:, 1:]}


TRUTHS = {
    "schools": published("eight_schools-eight_schools_noncentered"),
    "funnel": funnel,
    "pilots": pilots,
    "radon_slopes": radon_slopes,
    "irt": long_run("irt", ("theta", "b"), 0.9),
    "lsat": long_run("lsat", accept=0.8),
    "media_mix": long_run("media_mix"),
    "gp_poisson": published("gp_pois_regr-gp_pois_regr"),
    "accel_gp": long_run("accel_gp", accept=0.99, draws=2000),
    "lynx_hare": published("hudson_lynx_hare-lotka_volterra"),
    "uk_drivers": uk_drivers,
    "trend": trend,
    "sparse_counts": sparse_counts,
    "breakpoints": breakpoints,
}
