"""Slips in how a guide was set up, which look like a poor fit and have a plainer cure."""

from collections.abc import Iterator
from itertools import chain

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
    sampler: GuideSampler, draws: GuideDraws, judgement: Judgement, kl: KL, lost: list[str]
) -> Finding | None:
    """`lost` is what `lost_bounds` gives."""
    # A guide that was refitted on these data keeps its first ones too, but is at its optimum.
    is_adrift = kl.causes.get("optimization", np.inf) > _CLEAR_GAIN
    found = chain(
        () if judgement.verdict else _scrambled(sampler, draws),
        map(_lost_bound, lost),
        () if judgement.verdict else map(_unfitted_param, sampler.density.model.unfitted),
        _other_data(sampler) if is_adrift and judgement.has_failed("mean_shift") else (),
    )
    return next(found, None)


def _scrambled(sampler: GuideSampler, draws: GuideDraws) -> Iterator[Finding]:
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
            yield Finding(
                "site_order",
                f"The params hold the sites in the order {', '.join(other[:4])}, but Predictive "
                f"reads them from this guide object as {', '.join(used[:4])}: a flat guide's "
                f"first call sets its order. Make a new guide, and {call}.",
            )


def lost_bounds(sampler: GuideSampler) -> list[str]:
    """Sites whose bound SVI's guide froze at a value that this guide object does not hold."""
    density, frozen = sampler.density, sampler.flat.set_up.new_bounds
    bounded = [n for n, site in density.model.latents.items() if n in frozen and not site.is_real]
    return list(filter(density.has_moving_support, bounded))


def _lost_bound(name: str) -> Finding:
    return Finding(
        "lost_bound",
        f"An autoguide freezes the bound of {name} at its first call, and params do not hold it. "
        f"This guide object is new, or was first run under jit or vmap, so its draws of {name} "
        "rest on another bound than SVI's. Use klm.repair, whose guides recompute it.",
    )


def _unfitted_param(name: str) -> Finding:
    return Finding(
        "missing_param",
        f"params lacks the model's own param {name}, so the posterior is that at its initial "
        "value. Pass all the params that SVI returned.",
    )


def _other_data(sampler: GuideSampler) -> Iterator[Finding]:
    now = sampler.density.model.observed
    for name, then in sampler.flat.set_up.observed.items():
        if name in now and not _same_data(then, now[name]):
            yield Finding(
                "other_data",
                f"The guide was first run with other values of {name} than these. Unless those "
                "were a minibatch, pass the data that it was fitted to, or refit it on these.",
            )


def _same_data(then: np.ndarray, now: np.ndarray) -> bool:
    return np.shape(then) == np.shape(now) and np.allclose(then, now, 1e-5, 0, equal_nan=True)


def order_note(sampler: GuideSampler) -> Iterator[Finding]:
    if sampler.flat.set_up.is_order_open:
        yield Finding(
            "site_order",
            "This flat guide has never been called, so it is judged as Predictive will draw it, "
            "with its sites in sorted order. A first call through svi.init would reorder them.",
        )
