"""A KL that the other limits cannot explain, which is the sign of a fault that has no check."""

from collections.abc import Iterator

import numpy as np

from ..montecarlo import Estimate, mean_of
from ..results.verdicts import Tolerances, with_error
from .base import Check, Context, Fault, Measurement
from .pairing import Pairing
from .parts import Part

_WORST_SHARE = 0.05  # of draws, whose log weights could make the KL anything
_SAFETY = 0.8  # since the bounds that make a KL harmless are those of Gaussians


def _bulk_kl(pair: Pairing) -> Estimate | None:
    """KL(q‖p) up to relabelling, with the worst draws counted as the next worst."""
    posterior, (log_evidence, error) = pair.posterior, pair.posterior.log_evidence
    floor = np.quantile(pair.log_weights, _WORST_SHARE, method="higher")
    has_density = not (np.isnan(pair.draws.log_q).all() or posterior.density.model.inert.any())
    if not (has_density and np.isfinite(log_evidence + floor)):
        return None
    elbo = mean_of(pair.log_weights.clip(floor))
    value = log_evidence - np.log(float(posterior.copies)) - elbo.value
    return Estimate(value, float(np.hypot(error, elbo.se)))


def _kl_of_ratios(ratios: tuple[float, float]) -> np.ndarray:
    return (np.square(ratios) - 1) / 2 - np.log(ratios)


def _harmless_kl(tolerances: Tolerances) -> float:
    """Under this KL no joint limit can be broken; for the shape, by Pinsker's inequality."""
    others = tolerances.joint_shift**2 / 2, 2 * tolerances.joint_shape**2
    return _SAFETY * min(*_kl_of_ratios(tolerances.joint_sd_ratio), *others)


def _allowed_kl(tolerances: Tolerances, dim: int) -> float:
    """The KL of a Gaussian with every coordinate, and its joint measures, at their limits."""
    each = _kl_of_ratios(tolerances.sd_ratio).max() + tolerances.mean_shift**2 / 2
    joint = _kl_of_ratios(tolerances.joint_sd_ratio).max() + tolerances.joint_shift**2 / 2
    return dim * each + joint - np.log(max(1 - tolerances.missed_mass, 1e-6))


def suspect_parts(pair: Pairing) -> list[Part]:
    """Those that deserve a closer look: each heavy mode or else the whole, unless KL is small."""
    kl = pair.once(_bulk_kl)
    is_close = kl is not None and kl.value + 2 * kl.se < _harmless_kl(pair.tolerances)
    return [] if is_close else pair.parts[1:] or pair.parts


def _measure(pair: Pairing) -> Measurement | None:
    if not pair.is_whole or (kl := pair.once(_bulk_kl)) is None:
        return None
    limit = _allowed_kl(pair.tolerances, pair.posterior.density.dim)
    return Measurement.of(*kl, "the guide", limit)


def _explain(found: Measurement, context: Context) -> Iterator[Fault]:
    kl, se, _, severity, _ = found.worst()
    yield Fault(
        "unexplained_kl",
        f"Every other check passes, but the KL of {with_error(kl, se)} is over the "
        f"{found.high:.2f} that their limits allow, so the guide is wrong in some other way. "
        + context.remedy,
        severity,
    )


KL = Check("kl", "The KL of", _measure, _explain)
