"""A search for false passes, among guides whose every marginal is nearly right.

python -m tests.benchmarks.false_passes gaussians [--seeds A B] [--dims D ...]
python -m tests.benchmarks.false_passes shapes [--seeds A B]
"""

import argparse
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions.transforms import Transform

import numpyro_klmodes as klm

from ..helpers import fixed_guide

DIMS = (1, 2, 3, 8, 30, 120, 400, 700, 3500)
CONDITIONS = ("round", "stiff", "series", "spectrum")


class Map(Transform):
    """A bijection of vectors with a constant Jacobian."""

    domain = codomain = dist.constraints.real_vector

    def __init__(self, forward, backward, log_det=0.0):
        self.forward, self.backward, self.log_det = forward, backward, log_det

    def __call__(self, x):
        return self.forward(x)

    def _inverse(self, y):
        return self.backward(y)

    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.full(x.shape[:-1], self.log_det)

    def tree_flatten(self):
        return (), ((), vars(self))

    def eq(self, other, static=False):
        return self is other


def stretch(axes, factors):
    """Along orthonormal rows."""

    def by(gains):
        return lambda x: x + (x @ axes.T * (gains - 1)) @ axes

    return Map(by(factors), by(1 / factors), np.log(factors).sum())


def affine(loc, scale):
    return Map(lambda x: loc + scale * x, lambda y: (y - loc) / scale, np.log(scale).sum())


def autoregression(dim, rho):
    innovation = np.r_[1, np.full(dim - 1, np.sqrt(1 - rho**2))]

    def forward(x):
        steps = jnp.moveaxis(x * innovation, -1, 0)
        path = jax.lax.scan(lambda last, step: (rho * last + step,) * 2, 0 * steps[0], steps)[1]
        return jnp.moveaxis(path, 0, -1)

    def backward(y):
        return y.at[..., 1:].add(-rho * y[..., :-1]) / innovation

    return Map(forward, backward, np.log(innovation).sum())


def random_axes(rng, dim, count):
    return np.linalg.qr(rng.normal(size=(dim, min(count, dim))))[0].T


def normal_through(dim, maps):
    return dist.TransformedDistribution(dist.Normal(np.zeros(dim), 1).to_event(1), maps)


def posterior_maps(rng, dim, condition):
    """From standard normal noise to the posterior."""
    count, low = {"stiff": (3, -3), "spectrum": (dim, -3) if dim <= 400 else (60, -1)}.get(
        condition, (3, 0)
    )
    axes = random_axes(rng, dim, count)
    mixing = stretch(axes, 10 ** rng.uniform(low, 0.3, len(axes)))
    scale = 10 ** (rng.uniform(-2, 2, dim) * (condition != "round"))
    mixing = autoregression(dim, 0.9) if condition == "series" else mixing
    return [mixing, affine(rng.normal(size=dim) * scale, scale)]


@dataclass(frozen=True)
class Guide:
    kind: str
    distribution: dist.Distribution
    shift: float  # the largest over all linear functions, exactly
    ratio: float  # along the faulty direction, to within the background's 5%


def gaussian_guides(rng, dim, maps):
    """Each has small errors in every direction, and all but the first a clear fault in one."""
    faults = {
        "good": (1.0, 0.0),
        "shifted": (1.0, rng.uniform(1.5, 3)),
        "narrow": (rng.uniform(0.3, 0.55), 0.0),
        "wide": (rng.uniform(1.8, 3), 0.0),
    }
    for kind, (ratio, distance) in faults.items():
        axis, noise = random_axes(rng, dim, 1), random_axes(rng, dim, 1)[0]
        shift = distance * axis[0] if distance else min(0.03 * dim**0.5, 0.5) * noise
        errors = [stretch(axis, np.array([ratio])), affine(shift, rng.uniform(0.95, 1.05, dim))]
        yield Guide(kind, normal_through(dim, errors + maps), np.linalg.norm(shift), ratio)


def audit_gaussians(seed, dim, condition, reference):
    rng, key = np.random.default_rng([seed, dim]), jax.random.key(seed)
    maps = posterior_maps(rng, dim, condition)
    model = fixed_guide(x=normal_through(dim, maps))
    for guide in gaussian_guides(rng, dim, maps):
        key, drawing = jax.random.split(key)[0], fixed_guide(x=guide.distribution)
        report = klm.audit(key, model, drawing, {}, reference=reference, progress_bar=False)
        reference = report.reference
        yield guide, report


def cross(rho=0.99):
    """Uncorrelated, with standard normal marginals."""
    covariances = np.array([[[1, sign * rho], [sign * rho, 1]] for sign in (1, -1)])
    arms = dist.MultivariateNormal(np.zeros((2, 2)), covariances)
    return dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), arms)


class Tilted(dist.Distribution):
    """Standard normal marginals of every order but the last: the signs' product leans positive."""

    support = dist.constraints.real_vector

    def __init__(self, dim):
        super().__init__((), (dim,))

    def _lean(self, x):
        return jax.nn.log_sigmoid(30 * jnp.prod(jnp.tanh(3 * x), axis=-1))

    def sample(self, key, sample_shape=()):
        first, second = jax.random.split(key)
        x = jax.random.normal(first, (*sample_shape, *self.event_shape))
        keep = jax.random.bernoulli(second, jnp.exp(self._lean(x)))
        return x.at[..., 0].multiply(jnp.where(keep, 1, -1))

    def log_prob(self, value):
        return dist.Normal().log_prob(value).sum(-1) + self._lean(value) + np.log(2)


def wave(width=0.25):
    """y follows cos 3x, with which x is uncorrelated; its marginal is within the limits."""
    scale = np.sqrt(1 - width**2) * 2**0.5

    def by(sign):
        return lambda v: v.at[..., 1].add(sign * scale * jnp.cos(3 * v[..., 0]))

    return normal_through(2, [affine(0, np.array([1, width])), Map(by(1), by(-1))])


def comb():
    teeth = np.linspace(-3.5, 3.5, 29)
    return dist.MixtureSameFamily(
        dist.Categorical(logits=-(teeth**2) / 2), dist.Normal(teeth[:, None], 0.02).to_event(1)
    )


def shared_scale(dim=40, dof=8.0):
    return dist.MultivariateStudentT(dof, np.zeros(dim), np.eye(dim) * np.sqrt(1 - 2 / dof))


SHAPES = {
    "cross": cross,
    "wave": wave,
    "parity": lambda: Tilted(3),
    "comb": comb,
    "shared scale": shared_scale,
}


def cross_by_a_coin(padding):
    """A guide with no density of its own."""

    def guide():
        sign = 2 * numpyro.sample("coin", dist.Bernoulli(0.5)) - 1
        root = jnp.array([[1, 0], [0.99 * sign, np.sqrt(1 - 0.99**2)]])
        numpyro.sample("x", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root))
        numpyro.sample("rest", dist.Normal(np.zeros(padding), 1).to_event(1))

    return guide


def shape_pair(name, padding):
    """A distribution with hidden structure, and the standard normal with its moments."""
    odd = SHAPES[name]()
    plain, rest = (dist.Normal(np.zeros(n), 1).to_event(1) for n in (*odd.event_shape, padding))
    others = {"rest": rest} if padding else {}
    return fixed_guide(x=odd, **others), fixed_guide(x=plain, **others)


def summary(report, start):
    failed = report.checks.index[report.checks["verdict"] != "trustworthy"]
    return {
        "verdict": str(report.verdict),
        "by": " ".join(failed[:3]) if report.reference.reliable else "(doubted reference)",
        "seconds": round(time.perf_counter() - start),
    }


def gaussians(seed, dims):
    for index, dim in enumerate(dims):
        condition = CONDITIONS[(seed + index) % len(CONDITIONS)]
        for method in ("nuts", "local"):
            start = time.perf_counter()
            for guide, report in audit_gaussians(seed, dim, condition, method):
                yield {
                    "kind": guide.kind,
                    "method": method,
                    "dim": dim,
                    "draws": report.reference.samples["x"].size // dim,
                    "condition": condition,
                    "shift": round(guide.shift, 2),
                    "found": report.checks.loc["joint_shift", "value"].round(2),
                    "se": report.checks.loc["joint_shift", "se"].round(2),
                    "ratio": round(guide.ratio, 2),
                    "measured": report.checks.loc["joint_sd_ratio", "value"].round(2),
                    **summary(report, start),
                }


def shapes(seed, _):
    for padding in (0, 5, 100):
        pairs = {}
        for name in SHAPES:
            odd, plain = shape_pair(name, padding)
            pairs |= {f"{name} in the guide": (plain, odd), f"{name} in the model": (odd, plain)}
        if padding:
            pairs["cross by a coin"] = shape_pair("cross", padding)[1], cross_by_a_coin(padding)
        for kind, (model, guide) in pairs.items():
            start = time.perf_counter()
            report = klm.audit(jax.random.key(seed), model, guide, {}, progress_bar=False)
            shape = report.checks["value"].get("joint_shape", np.nan)
            row = {"kind": kind, "method": "nuts", "padding": padding, "shape": round(shape, 2)}
            yield {**row, **summary(report, start)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["gaussians", "shapes"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(4))
    parser.add_argument("--dims", type=int, nargs="+", default=DIMS)
    options, rows = parser.parse_args(), []
    for seed in options.seeds:
        for row in globals()[options.study](seed, options.dims):
            print(*row.values(), sep="  ", flush=True)
            rows.append(row)
        jax.clear_caches()
    table = pd.DataFrame(rows)
    print(pd.crosstab([table["method"], table["kind"]], table["verdict"]))


if __name__ == "__main__":
    main()
