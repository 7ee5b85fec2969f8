"""The checks that read the model's density at the guide's draws."""

import numpy as np

from ..diagnostics.verdict import Check, share_check
from ..fitting.draws import Estimate, GuideDraws, mean_of
from ..posterior.pooled import Posterior
from ..posterior.walls import overflow_share
from ..results.verdicts import Tolerances

LIKELIHOOD = "the likelihood or a factor"
_WORST_SHARE = 0.05  # of draws, whose log weights could make the KL anything


def support_checks(
    draws: GuideDraws, log_weights: np.ndarray, posterior: Posterior, tolerances: Tolerances
) -> dict[str, Check]:
    """Draws with no finite density: beyond a bound, or where the arithmetic fails."""
    names, count = list(posterior.target.model.latents), len(log_weights)
    inside, finite = draws.inside.all(axis=1), np.isfinite(draws.z).all(axis=1)
    walled = draws.z[:count][finite[:count] & ~np.isfinite(log_weights)]
    anchor = posterior.landmarks[0][posterior.landmarks[1].argmax()]
    numerical = overflow_share(posterior.target, anchor, walled) if len(walled) else 0.0
    at_site, in_likelihood = np.mean(~inside), (1 - numerical) * len(walled) / count
    site = names[draws.inside.sum(axis=0).argmin()]
    where = site if at_site > in_likelihood else LIKELIHOOD if in_likelihood else "any site"
    shares = {"outside_support": (at_site + in_likelihood, where)}
    if overflow := np.mean(inside & ~finite) + numerical * len(walled) / count:
        shares["overflow"] = overflow, "the guide"
    size, limit = count if len(walled) else len(draws.z), tolerances.outside_support
    return {
        name: share_check(share, np.sqrt(share * max(1 - share, 0) / size), limit, where)
        for name, (share, where) in shares.items()
    }


def bulk_kl(draws: GuideDraws, log_weights: np.ndarray, posterior: Posterior) -> Estimate | None:
    """KL(q‖p) up to relabelling, with the worst draws counted as the next worst."""
    log_evidence, error = posterior.log_evidence()
    floor = np.quantile(log_weights, _WORST_SHARE, method="higher")
    if not np.isfinite(log_evidence + floor) or np.isnan(draws.log_q).all():
        return None
    elbo = mean_of(log_weights.clip(floor))
    value = log_evidence - np.log(float(posterior.copies)) - elbo.value
    return Estimate(value, float(np.hypot(error, elbo.se)))


def _kl_of_ratios(ratios: tuple[float, float]) -> np.ndarray:
    return (np.square(ratios) - 1) / 2 - np.log(ratios)


def harmless_kl(tolerances: Tolerances) -> float:
    """Under this KL no joint limit can be broken; for the shape, by Pinsker's inequality."""
    others = tolerances.joint_shift**2 / 2, 2 * tolerances.joint_shape**2
    return 0.8 * min(*_kl_of_ratios(tolerances.joint_sd_ratio), *others)


def allowed_kl(tolerances: Tolerances, dim: int) -> float:
    """The KL of a Gaussian with every coordinate, and its joint measures, at their limits."""
    each = _kl_of_ratios(tolerances.sd_ratio).max() + tolerances.mean_shift**2 / 2
    joint = _kl_of_ratios(tolerances.joint_sd_ratio).max() + tolerances.joint_shift**2 / 2
    return dim * each + joint - np.log(max(1 - tolerances.missed_mass, 1e-6))
