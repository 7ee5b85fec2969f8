"""Posteriors whose modes random starts miss, each with its exact masses."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy import stats as jstats
from jax.scipy.special import logsumexp
from scipy import special, stats


class Landscape(NamedTuple):
    priors: dict  # by site, each elementwise
    log_likelihood: Callable  # of the sites
    masses: np.ndarray
    label: Callable  # from draws of the sites to their modes, or −1

    def __call__(self):
        sites = {n: numpyro.sample(n, prior.to_event()) for n, prior in self.priors.items()}
        numpyro.factor("data", self.log_likelihood(**sites))

    def shares(self, samples, weights=None):
        """From (draw, ...) or (chain, draw, ...) arrays."""
        sites = {n: np.reshape(samples[n], (-1, *p.batch_shape)) for n, p in self.priors.items()}
        counts = np.bincount(self.label(**sites) + 1, weights, len(self.masses) + 1)
        return counts[1:] / counts.sum()


_BOX = 30.0


def mixture(dim, weights, widths, *, seed=0, tails=None, bend=0.0, stretch=1.0):
    """In a box, which cuts only the Student-t modes, and those by a known amount."""
    rng, count = np.random.default_rng([seed, dim]), len(weights)
    while True:
        centres = rng.uniform(-15, 15, (count, dim))
        if np.sum(np.linalg.norm(centres[:, None] - centres, axis=2) < 9) == count:
            break
    scales = np.c_[widths] * np.geomspace(1, 1 / stretch, dim)
    turns = np.linalg.qr(rng.normal(size=(count, dim, dim)))[0] if dim > 1 and not tails else None

    def parts(x):
        white = x[..., None, :] - centres
        white = (white if turns is None else jnp.einsum("...ki,kij->...kj", white, turns)) / scales
        white = white + bend * (white[..., :1] ** 2 - 1) * (np.arange(dim) == 1)
        terms = jstats.t.logpdf(white, tails) if tails else jstats.norm.logpdf(white)
        return terms.sum(axis=-1) + np.log(weights) - np.log(scales).sum(axis=1)

    law = stats.t(tails, centres, scales) if tails else None
    masses = weights * ((law.cdf(_BOX) - law.cdf(-_BOX)).prod(axis=1) if tails else np.ones(count))
    return Landscape(
        {"x": dist.Uniform(-_BOX, _BOX).expand([dim])},
        lambda x: logsumexp(parts(x)),
        masses / masses.sum(),
        lambda x: np.asarray(parts(x)).argmax(axis=1),
    )


def nights(rng, count=25, span=6000, jitter=0.063):
    return (
        np.sort(rng.choice(span, count, replace=False)) - span / 2 + jitter * rng.normal(size=count)
    )


def _wave_evidence(frequencies, t, y, noise):
    """With amplitudes of sd 2 integrated out."""
    found = []
    for some in np.array_split(frequencies, len(frequencies) // 20_000 + 1):
        phase = 2 * np.pi * some[:, None] * t
        design = np.stack([np.sin(phase), np.cos(phase)], axis=1) / noise
        precision = design @ design.swapaxes(1, 2) + np.eye(2) / 4
        pull = design @ y / noise
        fit = np.sum(np.linalg.solve(precision, pull[..., None])[..., 0] * pull, axis=1)
        found.append((fit - np.linalg.slogdet(precision)[1]) / 2)
    return np.concatenate(found)


def sinusoid(t, frequency, *, noise=0.3, seed=0):
    """The masses come from a grid over the frequency."""
    y = 2 * np.sin(2 * np.pi * frequency * t + 1) + np.random.default_rng(seed).normal(
        0, noise, len(t)
    )
    step = 0.02 / np.ptp(t)
    grid = np.arange(0.001 + step / 2, 5, step)
    masses, place = _peaks(grid, _wave_evidence(grid, t, y, noise) - np.log(grid), 20 * step)

    def log_likelihood(amplitude, period):
        phase = 2 * np.pi * t / period
        wave = amplitude[0] * jnp.sin(phase) + amplitude[1] * jnp.cos(phase)
        return jstats.norm.logpdf(y, wave, noise).sum()

    priors = {"amplitude": dist.Normal(0, 2).expand([2]), "period": dist.LogUniform(0.2, 1000)}
    return Landscape(priors, log_likelihood, masses, lambda period, **_: place(1 / period))


def _peaks(grid, log_p, reach):
    """The masses of a grid's peaks, and a function that gives the peak near each value."""
    weights = special.softmax(log_p)
    peaks = grid[(weights > np.fmax(np.roll(weights, 1), np.roll(weights, -1))) & (weights > 1e-5)]

    def place(x):
        nearest = np.searchsorted((peaks[1:] + peaks[:-1]) / 2, x)
        return np.where(np.abs(x - peaks[nearest]) < reach, nearest, -1)

    return np.bincount(place(grid[weights > 1e-12]) + 1, weights[weights > 1e-12])[1:], place


def wrapped_phases(reach=100.0):
    """A distance, from its phases at three wavelengths."""
    lengths = np.array([0.1903, 0.2442, 0.3571])

    def log_likelihood(distance):
        return 400 * jnp.cos(2 * np.pi * (distance[..., None] - 0.37 * reach) / lengths).sum(-1)

    grid = np.arange(0, reach, 1e-4)
    masses, place = _peaks(grid, np.asarray(log_likelihood(grid)), 0.02)
    priors = {"distance": dist.Uniform(0, reach)}
    return Landscape(priors, log_likelihood, masses, lambda distance: place(distance))


def waves(t, frequencies):
    """With phases and an unknown noise, which is so low that only the truth has any mass."""
    count, rng = len(frequencies), np.random.default_rng(0)

    def signal(size, phase, frequency):
        return jnp.sum(size * jnp.sin(2 * np.pi * frequency * t[:, None] + phase), axis=1)

    y = signal(np.geomspace(2, 1.2, count), np.linspace(3.1, 1, count), np.array(frequencies))
    y = np.asarray(y) + rng.normal(0, 0.2, len(t))
    priors = {
        "size": dist.HalfNormal(2).expand([count]),
        "phase": dist.Uniform(-np.pi, np.pi).expand([count]),
        "frequency": dist.Uniform(0, 3).expand([count]),
        "noise": dist.HalfNormal(1),
    }

    def label(frequency, **_):
        return np.all(np.abs(np.sort(frequency) - frequencies) * np.ptp(t) < 0.4, axis=1) - 1

    return Landscape(
        priors,
        lambda noise, **wave: jstats.norm.logpdf(y, signal(**wave), noise).sum(),
        np.ones(1),
        label,
    )


class Tags(NamedTuple):
    """Each is placed by its ranges to three beacons. Where those are in line, it has a mirror."""

    beacons: np.ndarray
    ranges: np.ndarray
    places: np.ndarray

    @classmethod
    def of(cls, count, ambiguous, seed=0):
        rng = np.random.default_rng(seed)
        places, turn = rng.uniform(-8, 8, (count, 2)), rng.uniform(0, 2 * np.pi, count)
        layout = np.array([[-5.0, 3], [0, 4.5], [5, 3]]) + rng.normal(0, 0.1, (count, 3, 2))
        layout[ambiguous] = [[-5, 3], [0, 3], [5, 3]]
        layout[ambiguous, 1, 1] += rng.uniform(0.02, 0.12, len(ambiguous))
        rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
        beacons = places[:, None] + np.einsum("ijt,tbj->tbi", rotation, layout)
        return cls(beacons, np.linalg.norm(beacons - places[:, None], axis=2), places)

    def log_likelihood(self, position):
        distance = jnp.linalg.norm(self.beacons - position[:, None], axis=2)
        return jstats.norm.logpdf(self.ranges, distance, 0.1).sum()

    def truth(self, tag):
        """By a grid: the mass near its true place, the mean and covariance there, and its sds."""
        axis = np.arange(-10, 10, 0.04)
        offsets = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
        points, near = self.places[tag] + offsets, np.linalg.norm(offsets, axis=1) < 2
        misfit = np.linalg.norm(points[:, None] - self.beacons[tag], axis=2) - self.ranges[tag]
        weights = special.softmax(
            -np.sum(misfit**2, axis=1) / 0.02 - np.sum(points**2, axis=1) / 200
        )
        own, whole = (np.cov(points.T, aweights=w, bias=True) for w in (weights * near, weights))
        mean = np.average(points, 0, weights * near)
        return weights[near].sum(), mean, own, np.sqrt(np.diag(whole))

    def landscape(self, ambiguous):
        """Its modes are the combinations of those tags' mirrors."""
        masses = np.ones(1)
        for tag in ambiguous:
            mass = self.truth(tag)[0]
            masses = np.outer([mass, 1 - mass], masses).ravel()

        def label(position):
            is_far = np.linalg.norm(position - self.places, axis=2) > 2
            found = is_far[:, ambiguous] @ 2 ** np.arange(len(ambiguous))
            return np.where(np.delete(is_far, ambiguous, axis=1).any(axis=1), -1, found)

        priors = {"position": dist.Normal(0, 10).expand(self.places.shape)}
        return Landscape(priors, self.log_likelihood, masses, label)
