"""Averages over draws, with their errors. ESS and Pareto smoothing come from arviz-stats."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy import optimize, special

from .effort import BLOCK_ROWS, LARGE, NUM_CHAINS

_FLAT_SPREAD = 1e-4  # nats; below it the weights differ only by rounding
_MAX_RANGE = 300.0  # nats within the tail; over twice that, its weights underflow
_MIN_OVERLAP = 5.0  # draws in common, below which a bridge's error formula means nothing
_BATCHES, _LONGER = 16, 2.0  # and their variance over that of one lag, which is chance once in 80
_WILD_KURTOSIS = 30  # from which single draws set an ESS


class Estimate(NamedTuple):
    value: float
    se: float


def mean_of(values: np.ndarray) -> Estimate:
    """Of independent log weights, any of which may be minus infinity."""
    if not np.isfinite(values).all():
        return Estimate(-np.inf, 0.0)
    with np.errstate(over="ignore", invalid="ignore"):
        return Estimate(float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values))))


@dataclass(frozen=True)
class Design:
    """How a set of draws was made."""

    independent: bool = False
    labels: np.ndarray | None = None  # each draw's mode
    log_mass_se: np.ndarray | None = None  # given if each mode's count was set from its mass
    has_many_rows: bool = False

    def subset(self, keep: np.ndarray | slice) -> Design:
        labels = None if self.labels is None else self.labels[keep]
        return Design(self.independent, labels, self.log_mass_se, self.has_many_rows)

    def by_mode(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each mode's share of the draws, its means as (row, mode), and the residuals."""
        if self.labels is None or not self.labels.any():
            means = rows.mean(axis=1, keepdims=True)
            return np.ones(1), means, rows - means
        labels = self.labels.clip(0)
        members = labels[:, None] == np.arange(labels.max() + 1)
        counts = members.sum(axis=0)
        means = rows @ members / counts.clip(1)
        return counts / len(labels), means, rows - means[:, labels]

    def error_of_mean(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standard error of each row's mean, and the effective size behind it."""
        count, from_masses = rows.shape[1], 0.0
        if self.log_mass_se is not None and len(self.log_mass_se) > 1:
            shares, means, rows = self.by_mode(rows)
            rounding = 0.3 / (count * shares).clip(1)
            mass_se = np.hypot(self.log_mass_se[: len(shares)].clip(max=3), rounding)
            from_masses = (means - means @ shares[:, None]) ** 2 @ (shares * mass_se) ** 2
        size_of = _screened_size if self.has_many_rows else effective_size
        size = np.full(len(rows), float(count)) if self.independent else size_of(rows)
        return np.sqrt(rows.var(axis=1) / size + from_masses), size


def effective_size(rows: np.ndarray) -> np.ndarray:
    """ESS for the mean of each row of a (row, draw) array, and never more than the draws."""
    count = rows.shape[1] // NUM_CHAINS * NUM_CHAINS
    sizes = np.full(len(rows), float(rows.shape[1]))
    spread = rows[:, :count].std(axis=1) if count >= 16 * NUM_CHAINS else np.zeros(len(rows))
    varying = np.isfinite(spread) & (spread > 0)
    if varying.any():
        # Standardised, because ArviZ takes a small range for a constant.
        chains = (rows[varying, :count] / spread[varying, None]).reshape(
            varying.sum(), NUM_CHAINS, -1
        )
        sizes[varying] = array_stats.ess(chains, chain_axis=1, draw_axis=2, method="mean")
    return np.fmin(sizes, rows.shape[1])


def _screened_size(rows: np.ndarray) -> np.ndarray:
    """From the first autocorrelation, except where the means of batches show a longer memory.

    `effective_size` takes a quarter of a millisecond for each row.
    """
    if (count := rows.shape[1]) < 16 * NUM_CHAINS:
        return effective_size(rows)
    rows = rows - rows.mean(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        variance = np.einsum("ij,ij->i", rows, rows) / count
        first = (np.einsum("ij,ij->i", rows[:, 1:], rows[:, :-1]) / count / variance).clip(0, 0.999)
        sizes, length = np.fmin(count * (1 - first) / (1 + first), count), count // _BATCHES
        means = rows[:, : length * _BATCHES].reshape(len(rows), _BATCHES, length).mean(axis=2)
        is_odd = means.var(axis=1, ddof=1) / _BATCHES > _LONGER * variance / sizes
    is_odd |= sizes < 2 * _BATCHES  # as batches that short hide a memory
    sizes[is_odd] = effective_size(rows[is_odd])
    return sizes


def spread_effective_size(rows: np.ndarray) -> np.ndarray:
    """The lesser of each row's ESS for its mean and for its squared deviations."""
    sizes, size_of = [], _screened_size if len(rows) > LARGE else effective_size
    for start in range(0, len(rows), BLOCK_ROWS):
        block = np.array(rows[start : start + BLOCK_ROWS], float, order="C")
        block[~np.isfinite(block).all(axis=1)] = 0
        block -= block.mean(axis=1, keepdims=True)
        # One far draw makes an ESS meaningless, so heavy tails are clipped.
        squares = block**2
        heavy = np.mean(squares**2, axis=1) > _WILD_KURTOSIS * np.mean(squares, axis=1) ** 2
        if heavy.any():
            low, middle, high = np.quantile(block[heavy], [0.005, 0.5, 0.995], axis=1)[..., None]
            block[heavy] = block[heavy].clip(low, high) - middle
        sizes.append(np.minimum(size_of(block), size_of(block**2)))
    return np.concatenate(sizes)


def khat_limit(count: int) -> float:
    """The largest k̂ at which this many draws give a usable estimate."""
    return min(0.7, 1 - 1 / np.log10(max(count, 11)))


def smoothed_weights(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalised weights and k̂, which is −inf for an exact proposal."""
    finite = np.isfinite(log_weights)
    weights = np.zeros(len(log_weights))
    if finite.sum() < 50:
        return weights, np.inf
    kept = log_weights[finite] - log_weights[finite].max()
    if kept.clip(-_MAX_RANGE).std() < _FLAT_SPREAD:
        return finite / finite.sum(), -np.inf
    # Raising weights to a power multiplies the k̂ of a heavy tail by that power.
    tail_start = np.sort(kept)[-int(min(len(kept) / 5, 3 * len(kept) ** 0.5)) - 2]
    power = min(1.0, _MAX_RANGE / max(-tail_start, 1.0))
    try:
        with np.errstate(all="ignore"):
            smoothed, khat = array_stats.psislw(-power * kept, axis=-1)
    except ValueError:  # the largest weights are all equal, so they are bounded
        smoothed, khat = kept, -np.inf
    weights[finite] = np.exp(smoothed if power == 1 else kept)
    return weights / weights.sum(), float(khat) / power


def bridge(target_log_ratios: np.ndarray, proposal_log_ratios: np.ndarray) -> tuple[float, float]:
    """Log normalising constant of a target, by Meng and Wong's (1996) bridge sampling.

    Both arguments hold log target − log proposal: at a chain of draws from the target, and at
    independent draws from the proposal. The error is Frühwirth-Schnatter's (2004).
    """
    proposal_log_ratios = np.nan_to_num(proposal_log_ratios, nan=-np.inf, neginf=-np.inf)
    target_size = float(effective_size(target_log_ratios[None])[0])
    odds = np.log(target_size / proposal_log_ratios.size)

    def shares(log_z: float) -> tuple[np.ndarray, np.ndarray]:
        return (
            special.expit(log_z - odds - target_log_ratios),
            special.expit(proposal_log_ratios + odds - log_z),
        )

    def imbalance(log_z: float) -> float:
        of_target, of_proposal = shares(log_z)
        return target_size * of_target.mean() - of_proposal.sum()

    both = np.concatenate([target_log_ratios, proposal_log_ratios])
    both = both[np.isfinite(both)]
    log_z = optimize.brentq(imbalance, both.min() - 800, both.max() + 800, maxiter=2000)
    of_target, of_proposal = shares(log_z)
    if of_proposal.sum() < _MIN_OVERLAP:
        return log_z, np.inf
    relative_variance = of_proposal.var() / of_proposal.mean() ** 2 / of_proposal.size
    relative_variance += (
        of_target.var() / of_target.mean() ** 2 / effective_size(of_target[None])[0]
    )
    return log_z, float(np.sqrt(relative_variance))
