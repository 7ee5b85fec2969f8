"""The ELBO, k̂ and KL of a guide, with the KL split into its causes."""

from dataclasses import dataclass, field

import numpy as np

from ..diagnostics.modes import mass_divergence, with_guide_mass
from ..diagnostics.verdict import Judgement
from ..fitting.causes import Walk, walk_gaussian, walk_other, walk_to_gaussian
from ..fitting.draws import Estimate, GuideDraws, mean_of
from ..numerics.gaussian import Gaussian
from ..numerics.importance import smoothed_weights
from ..posterior.pooled import Posterior
from ..results.report import KL
from .reference import mode_table
from .subject import Subject

_COSTLY = 10**6  # work per gradient


@dataclass(frozen=True)
class Explanation:
    elbo: Estimate
    khat: float
    kl: KL
    unavailable: dict[str, str] = field(default_factory=dict)
    is_mean_field: bool = False


def explain(
    subject: Subject,
    rng: np.random.Generator,
    draws: GuideDraws,
    log_weights: np.ndarray,
    posterior: Posterior,
    judgement: Judgement,
    progress_bar: bool,
) -> Explanation:
    sampler = subject.sampler
    padded = sampler.target.model.inert.any() and "the guide also covers masked placeholder entries"
    if reason := sampler.flat.no_density or padded:
        unavailable = dict.fromkeys(("elbo", "khat", "kl"), reason)
        return Explanation(Estimate(np.nan, np.nan), np.nan, KL(), unavailable)
    elbo, khat = mean_of(log_weights), smoothed_weights(log_weights)[1]
    if elbo.value == -np.inf and not judgement.checks["outside_support"].value[0]:
        unavailable = dict.fromkeys(("elbo", "kl"), "the model overflows at some of the draws")
        return Explanation(Estimate(np.nan, np.nan), khat, KL(), unavailable)
    if elbo.value == -np.inf:
        reason = "the guide has draws where the model has no density, so the total is infinite"
        return Explanation(elbo, khat, KL(np.inf, 0.0), {"kl.causes": reason})
    if posterior.improper or posterior.is_cut_off:
        reason = "the posterior is improper" if posterior.improper else "the reference is cut off"
        return Explanation(elbo, khat, KL(), {"kl": reason})
    log_evidence = Estimate(*posterior.log_evidence())
    if gaussian := sampler.as_gaussian(subject.params, draws):
        rank = sampler.layout.rank if sampler.layout else None
        if known := _costly_but_gaussian(posterior):
            walk = walk_to_gaussian(rng, gaussian, rank, known, draws, log_weights)
        else:
            walk = walk_gaussian(sampler.target, rng, gaussian, rank)
    else:
        walk = walk_other(
            sampler,
            rng,
            subject.params,
            draws,
            elbo,
            log_evidence.value,
            why_not_retrain=subject.why_not_retrain,
            progress_bar=progress_bar,
        )
    kl, unavailable = _split(walk, log_evidence, posterior)
    return Explanation(walk.elbo, khat, kl, unavailable, walk.is_mean_field)


def _costly_but_gaussian(posterior: Posterior) -> Gaussian | None:
    """The confirmed local Gaussian, if the model itself is too costly to optimise on."""
    confirmed = posterior.method == "local" and not posterior.problems and len(posterior.order) == 1
    if not confirmed or posterior.target.model.cost.work < _COSTLY:
        return None
    gaussian = posterior.sampler.partition.shapes[posterior.order[0]].gaussian
    return gaussian if gaussian.is_dense else None


def _split(walk: Walk, log_evidence: Estimate, posterior: Posterior) -> tuple[KL, dict[str, str]]:
    unavailable = {f"kl.{cause}": reason for cause, reason in walk.skipped.items()}
    labels, _, orders = posterior.assign(walk.end_draws)
    modes = with_guide_mass(mode_table(posterior), labels)
    causes = dict(walk.gains)
    causes["modes"] = Estimate(*mass_divergence(modes["guide_mass"].to_numpy(), modes, len(labels)))
    if posterior.labels_switch:
        unavailable["kl.symmetry"] = "the relabellings are not separated"
    else:
        shares = (
            np.unique(orders, axis=0, return_counts=True)[1] / len(labels) if orders.size else 1
        )
        covered = -np.sum(shares * np.log(shares))
        causes["symmetry"] = Estimate(float(np.log(float(posterior.copies)) - covered), 0.0)
    total = Estimate(
        log_evidence.value - walk.elbo.value, float(np.hypot(log_evidence.se, walk.elbo.se))
    )
    known = np.isfinite(total.value)
    if known and "shape" not in walk.skipped:
        error = np.linalg.norm([log_evidence.se, walk.end_elbo.se, causes["modes"].se])
        causes["shape"] = Estimate(
            total.value - sum(c.value for c in causes.values()), float(error)
        )
    if not known:
        unavailable["kl"] = unavailable["log_evidence"] = "the evidence is out of reach"
    kl = KL(
        total.value if known else None,
        total.se if known else None,
        errors={name: cause.se for name, cause in causes.items()},
        **{name: cause.value for name, cause in causes.items()},
    )
    return kl, unavailable
