"""Tempered sequential Monte Carlo, which weighs basins without knowing where they are.

Particles go from a wide Gaussian to the posterior along their geometric mean. All of them move at
once on the density's compiled gradient, so nothing more is compiled.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from .. import effort
from ..effort import TEMPERED_RUNS
from ..gaussian import Gaussian
from ..model.job import Job

_LEAPFROGS = 5  # in one move; only fresh momenta change a particle's weight much
_ACCEPTANCE = 0.7
_JITTER = 0.4  # sd of a particle's log step size, since basins differ in width


class Pace(NamedTuple):
    particles: effort.Allowance  # in each run
    weight_spread: float  # sd of the log weights in one step
    moves: int  # in one step
    steps: int  # at most


WEIGHING = Pace(effort.TEMPERED_PARTICLES, 0.4, 3, 400)
SEARCHING = Pace(effort.SEARCHING_PARTICLES, 0.8, 2, 100)


class _Particles(NamedTuple):
    z: np.ndarray
    excess: np.ndarray  # log p less the log density of the base
    slopes: np.ndarray  # of that


class Tempered(NamedTuple):
    """Independent runs."""

    z: np.ndarray  # equally weighted within each, as (run, draw, coordinate)
    log_evidence: np.ndarray  # of each


def tempered(job: Job, base: Gaussian, pace: Pace = WEIGHING) -> Tempered | None:
    """None if it would take too many steps."""
    rng, count = job.rng, pace.particles(job.density)

    def at(z: np.ndarray) -> _Particles:
        log_p, gradients = job.density.with_gradients(z)
        excess = np.nan_to_num(
            log_p - base.log_density(z), nan=-np.inf, posinf=-np.inf, neginf=-np.inf
        )
        return _Particles(z, excess, np.nan_to_num(gradients - base.score(z), posinf=0, neginf=0))

    def move(old: _Particles, power: float, size: float) -> tuple[_Particles, float]:
        def force(particles: _Particles) -> np.ndarray:
            return base.score(particles.z) + power * particles.slopes

        def energy(particles: _Particles, momentum: np.ndarray) -> np.ndarray:
            log_p = base.log_density(particles.z) + power * particles.excess
            return np.sum(momentum**2, axis=1) / 2 - log_p

        unit = 1 / np.quantile(np.abs(force(old)), 0.68, axis=0)
        step = size * unit * rng.lognormal(0, _JITTER, (len(old.z), 1))
        new, momentum = old, rng.standard_normal(old.z.shape)
        before = energy(old, momentum)
        for _ in range(_LEAPFROGS):
            momentum += step / 2 * force(new)
            new = at(new.z + step * momentum)
            momentum += step / 2 * force(new)
        accepted = rng.exponential(size=len(before)) > energy(new, momentum) - before
        for kept, proposed in zip(old, new, strict=True):
            kept[accepted] = proposed[accepted]
        return old, size * np.exp(accepted.mean() - _ACCEPTANCE)

    with np.errstate(all="ignore"), job.progress("Tempering", "steps") as bar:
        particles, power, size = at(base.sample(rng, TEMPERED_RUNS * count)), 0.0, 0.3
        log_evidence = np.zeros(TEMPERED_RUNS)
        for _ in range(pace.steps):
            gain = _next_gain(particles.excess, 1 - power, pace.weight_spread)
            log_weights = gain * particles.excess.reshape(TEMPERED_RUNS, count)
            log_evidence += special.logsumexp(log_weights, axis=1, b=1 / count)
            rows = _resampled(rng, log_weights)
            power = 1.0 if gain == 1 - power else power + gain
            particles = _Particles(*(part[rows] for part in particles))
            for _ in range(pace.moves):
                particles, size = move(particles, power, size)
            bar.update()
            if power == 1:
                return Tempered(particles.z.reshape(TEMPERED_RUNS, count, -1), log_evidence)
    return None


def _next_gain(excess: np.ndarray, most: float, spread: float) -> float:
    excess = excess[np.isfinite(excess)]

    def surplus(log_gain: float) -> float:
        weights = special.softmax(np.exp(log_gain) * excess)
        return len(weights) * (weights @ weights) - 1 - spread**2

    return (
        most if surplus(np.log(most)) <= 0 else np.exp(optimize.brentq(surplus, -720, np.log(most)))
    )


def _resampled(rng: np.random.Generator, log_weights: np.ndarray) -> np.ndarray:
    """Systematically, within each run."""
    runs, count = log_weights.shape
    weights = special.softmax(log_weights.clip(-1e300), axis=1)
    levels = (np.arange(runs * count) + np.repeat(rng.random(runs), count)) / count
    return np.searchsorted(np.cumsum(weights), levels).clip(max=runs * count - 1)
