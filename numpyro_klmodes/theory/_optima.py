"""Every local optimum of the reverse KL to the mixture, and where they appear and win.

The search is exhaustive because it reduces to one dimension. Let k be the distance, in sds of q,
from the point where the two components are equally likely to the mean of q. For each k exactly one
scale makes the KL stationary in s, and that scale does not depend on w. The KL is stationary in m
as well for exactly one weight. So each separation has one odd curve, logit(w) against k, and the
stationary points for a given weight are where the curve crosses its level: minima where it rises,
saddles where it falls. On k > 0 it falls on at most one interval, between two folds, which leaves
at most three minima: a broad one, and one on each component.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize_scalar
from scipy.special import expit, logit

from ..arguments import as_number
from ._divergences import reverse_kl
from ._mixture import Mixture, bend, scale_bracket, scale_residual
from ._profiles import forward_profile
from ._quadrature import normal_rule

_FAR = 10.0  # both folds have k below this: further out, q does not feel the other component
_NEARLY_GAUSSIAN = 1e-8  # below this separation, matching moments is exact to rounding
_TIE_DECIMALS = 12  # mirror-image optima have KLs that differ only by rounding


class Optimum(NamedTuple):
    """A Gaussian N(`loc`, `scale`²) at a local minimum of a divergence, whose value is `kl`."""

    loc: float
    scale: float
    kl: float


def forward_optimum(weight: float, separation: float) -> Optimum:
    """The only minimum of KL(p‖q): p's own moments, m = (2w − 1)·a and s² = 1 + 4w(1 − w)·a²."""
    p = Mixture.checked(weight, separation)
    return Optimum(*map(float, forward_profile(p.mean, *p)))


def mixture_optima(weight: float, separation: float) -> tuple[Optimum, ...]:
    """Every local minimum of KL(q‖p) over Gaussians q: the places where SVI can end.

    There are one to three, best first. Of two that tie, the one on the right comes first.
    """
    p = Mixture.checked(weight, separation)
    if p.a < _NEARLY_GAUSSIAN:
        return (forward_optimum(*p),)
    found = [optimum for optimum in _branch_optima(p) if optimum is not None]
    return tuple(sorted(found, key=lambda each: (round(each.kl, _TIE_DECIMALS), -each.loc)))


def onset_separation(weight: float = 0.5) -> float:
    """The separation above which a component of this weight has a reverse-KL optimum of its own.

    At w = ½ both side optima appear together. Otherwise ``onset_separation(weight)`` is for the
    component at +a, and ``onset_separation(1 - weight)`` for the one at −a. Raises `ValueError` if
    the component is so heavy that the only optimum slides onto it, and no new one appears.
    """
    weight = as_number("weight", weight, 0, 1)
    _require_jump(weight, weight)

    def excess(a: float) -> float:
        return _point(a, _folds(a)[-1]).log_odds - logit(weight)

    low, high = _cusp().separation, 2 * _cusp().separation
    while excess(high) > 0:
        low, high = high, 2 * high
    return brentq(excess, low, high, xtol=1e-10)


def critical_separation(weight: float = 0.5) -> float:
    """The separation at which the best reverse-KL fit jumps from both components to the heavier.

    Raises `ValueError` if one component is so heavy that the best fit slides onto it with no jump.
    """
    weight = as_number("weight", weight, 0, 1)
    heavier = max(weight, 1 - weight)
    _require_jump(weight, heavier)

    def advantage_of_broad(a: float) -> float:
        _, broad, side = _branch_optima(Mixture(heavier, a))
        if broad is None or side is None:
            return 1.0 if side is None else -1.0
        return side.kl - broad.kl

    return brentq(advantage_of_broad, _cusp().separation, 2 * _cusp().separation, xtol=1e-10)


class _Point(NamedTuple):
    """A stationary point of the KL, for the weight whose logit is `log_odds`."""

    loc: float
    scale: float
    log_odds: float
    stiffness: float  # s⁴·det(Hessian), which has the sign of the curve's slope


def _point(a: float, k: float) -> _Point:
    # Along a line of fixed k the residual only rises, so this root is unique.
    s = brentq(lambda s: scale_residual(a, 2 * a * s * k, s), *scale_bracket(a), xtol=1e-15)
    z, weights = normal_rule(2 * a * s * k, 2 * a * s)
    log_odds = 2 * a * s * (k + z)
    m = a * (weights @ np.tanh(log_odds / 2))  # the condition E[(log p)′] = 0
    curvature = (a * s) ** 2 * weights * bend(log_odds)
    stiffness = 2 - curvature @ (z**2 - 1) - (curvature @ z) ** 2
    return _Point(float(m), s, 2 * a * (s * k - m), stiffness)


def _softest(a: float) -> tuple[float, float]:
    """The k > 0 with the least stiffness, and that stiffness."""
    # The grid keeps the minimiser off the plateau at large k.
    grid = np.linspace(0.0, 5.0, 11)
    k = min(grid[1:-1], key=lambda k: _point(a, k).stiffness)
    bounds = (k - grid[1], k + grid[1])
    result = minimize_scalar(lambda k: _point(a, k).stiffness, bounds=bounds, method="bounded")
    return result.x, result.fun


def _folds(a: float) -> list[float]:
    """The two k > 0 between which the curve falls, or none."""
    softest, stiffness = _softest(a)
    if stiffness >= 0:
        return []
    brackets = pairwise([0.0, softest, _FAR])
    return [brentq(lambda k: _point(a, k).stiffness, low, high) for low, high in brackets]


def _branch_optima(p: Mixture) -> list[Optimum | None]:
    """The minimum, if there is one, on each rising branch of the curve from left to right."""
    level = logit(p.w)
    end = _FAR + 2 * p.a + abs(level) / p.a  # enough, because |m| < a and s ≥ 1
    folds = _folds(p.a)
    edges = [-end, *(-k for k in reversed(folds)), *folds, end]

    def excess(k: float) -> float:
        return _point(p.a, k).log_odds - level

    def optimum(low: float, high: float) -> Optimum | None:
        if level == 0 and low < 0 < high:
            k = 0.0  # by symmetry: at a huge separation this branch is too flat to search
        elif excess(low) < 0 < excess(high):
            k = brentq(excess, low, high)
        else:
            return None
        m, s, *_ = _point(p.a, k)
        return Optimum(m, s, float(reverse_kl(m, s, *p)))

    return [optimum(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True)]


class _Cusp(NamedTuple):
    separation: float
    weight: float


@cache
def _cusp() -> _Cusp:
    """Where the folds are born. With less separation or more weight, the best fit never jumps."""
    # Up to a = 1 the target is log-concave, so the KL is convex. Ask for a stiffness a hair under
    # zero, so that the folds are there to be found at the separation returned.
    a = brentq(lambda a: _softest(a)[1] + 1e-8, 1.0, 3.0)
    return _Cusp(a, float(expit(_point(a, _folds(a)[-1]).log_odds)))


def _require_jump(weight: float, component_weight: float) -> None:
    if component_weight >= _cusp().weight:
        raise ValueError(
            f"There is no such separation at `weight` = {weight}. When a component has more than "
            f"{_cusp().weight:.4f} of the mass, the best fit moves onto it smoothly."
        )
