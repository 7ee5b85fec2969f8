"""The ELBO, k̂ and KL of a guide, with the KL split into its causes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import entropy

from ..checks.base import Judgement
from ..checks.pairing import Pairing, with_guide_mass
from ..effort import COSTLY, MANY_LATENTS
from ..fitting.svi import retrained
from ..gaussian import Gaussian
from ..gaussian.gains import StandIn, Walk, walk_gaussian
from ..guides.fitted import FittedGuide
from ..model.job import Job
from ..montecarlo import Estimate, mean_of, smoothed_weights
from ..reference.posterior import Posterior
from ..reference.problems import IMPROPER
from ..results.report import KL
from .spreads import Dependence, lost_dependence

_WORTH_SPLITTING = 0.03  # nats
_UNLISTED = "the modes are not listed"
_TOO_LARGE = "it would take a full covariance over thousands of latents"
_UNKNOWN = Estimate(np.nan, np.nan)


class KLSplit(NamedTuple):
    elbo: Estimate
    khat: float
    kl: KL
    unavailable: dict[str, str]  # why a number is missing, by its name
    is_mean_field: bool = False
    dependence: Dependence | None = None  # that the guide lacks


def split_kl(job: Job, guide: FittedGuide, pair: Pairing, judgement: Judgement) -> KLSplit:
    padded = job.density.model.inert.any() and "the guide also covers masked placeholder entries"
    if reason := guide.sampler.flat.no_density or padded:
        return KLSplit(_UNKNOWN, np.nan, KL(), dict.fromkeys(("elbo", "khat", "kl"), reason))
    elbo, khat = mean_of(pair.log_weights), smoothed_weights(pair.log_weights)[1]
    if elbo.value == -np.inf and not judgement["outside_support"].value[0]:
        reason = "the model overflows at some of the draws"
        return KLSplit(_UNKNOWN, khat, KL(), dict.fromkeys(("elbo", "kl"), reason))
    if elbo.value == -np.inf:
        reason = "the guide has draws where the model has no density, so the total is infinite"
        return KLSplit(elbo, khat, KL(np.inf, 0.0), {"kl.causes": reason})
    if fatal := pair.posterior.fatal:
        reason = "posterior is improper" if fatal.code == IMPROPER.code else "reference is cut off"
        return KLSplit(elbo, khat, KL(), {"kl": f"the {reason}"})
    gaussian = guide.sampler.as_gaussian(guide.params, pair.draws)
    walk = (
        _walk_gaussian(job, guide, pair, gaussian)
        if gaussian
        else _walk_other(job, guide, pair, judgement)
    )
    kl, unavailable = _split(walk, pair.posterior)
    is_misshapen = not judgement.verdict and (kl.shape is None or kl.shape > _WORTH_SPLITTING)
    is_misshapen = is_misshapen and not (pair.posterior.unlisted or pair.blurring)
    dependence = lost_dependence(pair, gaussian is not None) if is_misshapen else None
    kl = replace(kl, why_shape=dependence and str(dependence))
    return KLSplit(walk.elbo, khat, kl, unavailable, walk.is_mean_field, dependence)


def _walk_gaussian(job: Job, guide: FittedGuide, pair: Pairing, gaussian: Gaussian) -> Walk:
    """On a costly model that is known to be a Gaussian, the real density only corrects the ELBO."""
    known, layout = pair.posterior.gaussian, guide.sampler.layout
    rank = layout.rank if layout else None
    if pair.posterior.unlisted or pair.posterior.strands:
        walk = walk_gaussian(job.density, job.rng, gaussian, rank, steps=("optimization",))
        if pair.posterior.unlisted:
            return replace(walk, skipped={"factorization": _UNLISTED})
        return replace(walk, skipped=dict.fromkeys(("factorization", "shape"), _TOO_LARGE))
    if known is None or job.density.work < COSTLY:
        return walk_gaussian(job.density, job.rng, gaussian, rank)
    walk = walk_gaussian(StandIn(known), job.rng, gaussian, rank)
    z, log_q = (each[: len(pair.log_weights)] for each in (pair.draws.z, pair.draws.log_q))
    offset = mean_of(pair.log_weights + log_q - known.log_density(z))
    first, last = (Estimate(e.value + offset.value, offset.se) for e in (walk.elbo, walk.end_elbo))
    return replace(walk, elbo=first, end_elbo=last)


def _walk_other(job: Job, guide: FittedGuide, pair: Pairing, judgement: Judgement) -> Walk:
    """For any guide with a density, the optimum of its family is where more SVI leads."""
    flat, elbo, why_not = guide.sampler.flat, mean_of(pair.log_weights), guide.why_not_retrain
    skipped = {"factorization": "the guide is not a Gaussian in the model's coordinates"}
    if pair.posterior.log_evidence.value - elbo.value < _WORTH_SPLITTING:
        why_not = "the total is too small to split"
    elif judgement.verdict and (job.density.dim > MANY_LATENTS or pair.quantities.restricted):
        why_not = "the guide passes, and to train it further would take long"
    elif not flat.param_types or flat.param_types.keys() & job.density.model.fixed:
        why_not = "the guide has no parameters, or shares some with the model"
    if why_not:
        return Walk(elbo, elbo, pair.draws.z, {}, {**skipped, "optimization": why_not})
    trained = guide.sampler.draw(job.rng, retrained(job, guide), len(pair.draws.z))
    after = mean_of(trained.log_weights(job.density))
    gain = Estimate(max(after.value - elbo.value, 0.0), float(np.hypot(after.se, elbo.se)))
    end, z = (after, trained.z) if gain.value else (elbo, pair.draws.z)
    return Walk(elbo, end, z, {"optimization": gain}, skipped)


def _between_masses(posterior: Posterior, labels: np.ndarray) -> Estimate:
    """The KL between the guide's mode masses and the posterior's."""
    modes = with_guide_mass(posterior.mode_table(), labels).query("guide_mass > 0")
    q, p, p_se = modes[["guide_mass", "posterior_mass", "posterior_mass_se"]].to_numpy().T
    terms = np.log(q / p)
    variance = (q @ terms**2 - (q @ terms) ** 2) / len(labels) + np.sum((q / p * p_se) ** 2)
    return Estimate(float(q @ terms), float(np.sqrt(max(variance, 0))))


def _split(walk: Walk, posterior: Posterior) -> tuple[KL, dict[str, str]]:
    unavailable = {f"kl.{cause}": reason for cause, reason in walk.skipped.items()}
    (labels, _, orders), log_evidence = posterior.assign(walk.end_draws), posterior.log_evidence
    causes = walk.gains | {"modes": _between_masses(posterior, labels)}
    if posterior.labels_switch or posterior.unlisted:
        unavailable["kl.symmetry"] = "the relabellings are not separated"
    else:
        counts = np.unique(orders, axis=0, return_counts=True)[1] if orders.size else [1]
        causes["symmetry"] = Estimate(float(np.log(float(posterior.copies)) - entropy(counts)), 0.0)
    total = log_evidence.value - walk.elbo.value, float(np.hypot(log_evidence.se, walk.elbo.se))
    if not (known := np.isfinite(total[0])):
        unavailable["kl"] = unavailable["log_evidence"] = (
            _UNLISTED if posterior.unlisted else "the evidence is out of reach"
        )
    elif posterior.strays(walk.end_draws).mean() > 0.5:  # whose own mass is not measured
        rest = total[0] - sum(c.value for name, c in causes.items() if name != "modes")
        causes["modes"] = Estimate(rest, float(np.hypot(log_evidence.se, walk.end_elbo.se)))
        unavailable["kl.shape"] = "the guide is in no mode, so that counts under modes"
    elif "shape" not in walk.skipped:
        error = np.linalg.norm([log_evidence.se, walk.end_elbo.se, causes["modes"].se])
        causes["shape"] = Estimate(total[0] - sum(c.value for c in causes.values()), float(error))
    values: dict[str, Any] = {name: cause.value for name, cause in causes.items()}
    values |= {"total": total[0], "total_se": total[1]} if known else {}
    return KL(errors={name: cause.se for name, cause in causes.items()}, **values), unavailable
