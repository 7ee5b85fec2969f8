"""Bounds that explain why the two directions of KL disagree on the mixture."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import log_expit, logit, ndtr

from ..arguments import as_number
from ._mixture import Mixture
from ._quadrature import LOG_SQRT_2PI, normal_rule

_LOG_2 = float(np.log(2))


class FitBounds(NamedTuple):
    """Limits on a Gaussian N(m, s²): on s², and on ||m| − a|, its offset from a component."""

    min_variance: float
    max_variance: float
    max_offset: float


def component_overlap(weight: float, separation: float) -> float:
    """The δ ≥ 0 in KL(N(a, 1)‖p) = −log w − δ.

    Ignoring the other component costs only −log w, however far away it is, less this credit for
    its tail. δ is computed directly, so it keeps its relative precision when it is tiny.
    """
    p = Mixture.checked(weight, separation)
    offset, slope = p.log_odds(p.a, 1.0)
    z, weights = normal_rule(offset, slope)
    return float(weights @ -log_expit(offset + slope * z))


def component_overlap_bound(weight: float, separation: float) -> float:
    """An upper bound on `component_overlap`: √((1 − w)/w)·exp(−a²/2), from log(1 + t) ≤ √t."""
    w, a = Mixture.checked(weight, separation)
    return float(np.exp(-(logit(w) + a**2) / 2))


def component_forward_kl_bound(weight: float, separation: float) -> float:
    """A lower bound on KL(p‖N(a, 1)): 2(1 − w)·a² − ½·log(1 + 4w(1 − w)·a²).

    In the forward direction, the cost of ignoring a component grows with its squared distance.
    The bound holds because p has no more entropy than a Gaussian with its variance.
    """
    p = Mixture.checked(weight, separation)
    return float(2 * (1 - p.w) * p.a**2 - np.log(p.variance) / 2)


def moment_matched_kl_rate(weight: float) -> float:
    """The limit of KL(q‖p)/a² as a grows, when q has the mean and variance of p.

    In the reverse direction, the cost of covering both components grows with their squared
    distance. The rate is ½·E(|c + dZ| − 1)², with c = 2w − 1, d = 2√(w(1 − w)) and Z ~ N(0, 1).
    """
    w = as_number("weight", weight, 0, 1)
    d = 2 * np.sqrt(w * (1 - w))
    k = abs(2 * w - 1) / d
    # Since c² + d² = 1 the rate is 1 − E|c + dZ|, written so as not to cancel at extreme weights.
    tail = np.exp(-(k**2) / 2 - LOG_SQRT_2PI) - k * ndtr(-k)
    return float(2 * min(w, 1 - w) - 2 * d * tail)


def reverse_fit_bounds(max_kl: float = _LOG_2) -> FitBounds:
    """Limits on every Gaussian with KL(q‖p) ≤ `max_kl`, whatever the weight and separation.

    The heavier component is always within log 2 of p, so the default covers every global optimum:
    however far apart the components are, the best fit stays narrow and near one of them.
    `max_kl` may be from 0 to 300, where the least variance is 1e-261.

    p(x) is at most the standard normal density at |x| − a, and Var|x| ≥ (1 − 2/π)·s² under q. So
    2·KL ≥ (E|x| − a)² + (1 − 2/π)·s² − log s² − 1. Also, E|x| is within s·√(2/π) of |m|.
    """
    budget = 2 * as_number("max_kl", max_kl, 0, 300, "[]") + 1
    folded = 1 - 2 / np.pi

    def slack(log_variance: float) -> float:
        return budget + log_variance - folded * np.exp(log_variance)

    def offset(log_variance: float) -> float:
        return np.sqrt(max(slack(log_variance), 0)) + np.sqrt(2 / np.pi * np.exp(log_variance))

    peak = -np.log(folded)
    low, high = brentq(slack, -budget - 1, peak), brentq(slack, peak, budget + 3)
    # Both terms of the offset rise until the slack peaks, so its maximum lies beyond that.
    widest = minimize_scalar(lambda v: -offset(v), bounds=(peak, high), method="bounded")
    return FitBounds(float(np.exp(low)), float(np.exp(high)), float(-widest.fun))
