"""Slips in how a guide was set up, which look like a poor fit and have a plainer cure."""

from collections.abc import Iterator

import numpy as np

from .. import effort
from ..checks.base import Judgement
from ..compat.autoguides import model_order, sites_of
from ..guides.layouts import positions
from ..guides.sampler import GuideDraws, GuideSampler
from ..guides.set_up import flat_parts
from ..results.report import KL
from ..results.verdicts import Finding

_CLEAR_GAIN = 1.0  # nats
_EAGER_CALL = "numpyro.handlers.seed(guide, 0)(*model_args)"


def find_set_up_fault(
    sampler: GuideSampler,
    draws: GuideDraws,
    judgement: Judgement,
    kl: KL,
    lost: list[str],
    remedy: str,
) -> Finding | None:
    """`lost` is what `lost_bounds` gives, and `remedy` is for that."""
    if not judgement.verdict and (finding := _scrambled(sampler, draws)):
        return finding
    if lost:
        return Finding(
            "lost_bound",
            f"An autoguide freezes the bound of {lost[0]} at its first call, and params do not "
            "hold it. This guide object is new, or was first run under jit or vmap, so its draws "
            f"of {lost[0]} rest on another bound than SVI's. {remedy}",
        )
    if not judgement.verdict and (unfitted := sampler.density.model.unfitted):
        return Finding(
            "missing_param",
            f"params lacks the model's own param {unfitted[0]}, so the posterior is that at its "
            "initial value. Pass all the params that SVI returned.",
        )
    # A guide that was refitted on these data keeps its first ones too, but is at its optimum.
    is_adrift = kl.causes.get("optimization", np.inf) > _CLEAR_GAIN
    return _other_data(sampler) if is_adrift and judgement.has_failed("mean_shift") else None


def _scrambled(sampler: GuideSampler, draws: GuideDraws) -> Finding | None:
    """Whether the params make far more sense with a flat guide's sites in their other order."""
    density = sampler.density
    z = draws.z[: effort.PROBES(density)]
    for part in flat_parts(sampler.flat.guide):
        used, natural = list(sites_of(part)), model_order(part)
        other = sorted(used) if used == natural else natural
        if other == used or not density.model.latents.keys() >= set(used):
            continue
        swapped = z.copy()
        swapped[:, positions(other, density.model)] = z[:, positions(used, density.model)]
        before, after = (np.median(density.log_density(each)) for each in (z, swapped))
        if after > before + _CLEAR_GAIN:
            call = (
                f"first call it as {_EAGER_CALL}" if other == natural else "first call it under jit"
            )
            return Finding(
                "site_order",
                f"The params hold the sites in the order {', '.join(other[:4])}, but Predictive "
                f"reads them from this guide object as {', '.join(used[:4])}: a flat guide's "
                f"first call sets its order. Make a new guide, and {call}.",
            )
    return None


def lost_bounds(sampler: GuideSampler) -> list[str]:
    """Sites whose bound SVI's guide froze at a value that this guide object does not hold."""
    density, frozen = sampler.density, sampler.flat.set_up.new_bounds
    bounded = [n for n, site in density.model.latents.items() if n in frozen and not site.is_real]
    return list(filter(density.has_moving_support, bounded))


def _other_data(sampler: GuideSampler) -> Finding | None:
    now = sampler.density.model.observed
    for name, then in sampler.flat.set_up.observed.items():
        if name in now and not _same_data(then, now[name]):
            return Finding(
                "other_data",
                f"The guide was first run with other values of {name} than these. Unless those "
                "were a minibatch, pass the data that it was fitted to, or refit it on these.",
            )
    return None


def _same_data(then: np.ndarray, now: np.ndarray) -> bool:
    return np.shape(then) == np.shape(now) and np.allclose(then, now, 1e-5, 0, equal_nan=True)


def order_note(sampler: GuideSampler) -> Iterator[Finding]:
    if sampler.flat.set_up.is_order_open:
        yield Finding(
            "site_order",
            "This flat guide has never been called, so it is judged as Predictive will draw it, "
            "with its sites in sorted order. A first call through svi.init would reorder them.",
        )
