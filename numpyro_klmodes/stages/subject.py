"""A guide with its params, ready to be audited."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpyro.infer.autoguide import AutoGuide, AutoLaplaceApproximation

from ..adapters.guide_setup import PLAIN_GUIDES, parts_of
from ..fitting.draws import GuideSampler, set_up
from ..posterior.target import Target

_MARK = "_klmodes_fitted_for"


@dataclass(frozen=True)
class Subject:
    sampler: GuideSampler
    params: Mapping[str, Any]
    divergence: str

    @classmethod
    def of(cls, guide: Any, params: Mapping, target: Target, divergence: str | None) -> "Subject":
        # An autoguide that is set up cannot change, so its compiled sampler can serve again.
        prototype = getattr(guide, "prototype_trace", None) if type(guide) in PLAIN_GUIDES else None
        known, sampler = target.reusable.get("sampler", (None, None))
        if prototype is None or prototype is not known:
            sampler = GuideSampler(set_up(guide, target, params), target, params)
            target.reusable["sampler"] = prototype, sampler
        return cls(sampler, params, divergence or _marked_divergence(guide, params))

    @property
    def name(self) -> str:
        return name_of(self.sampler.flat.guide)

    @property
    def why_not_retrain(self) -> str | None:
        if any(isinstance(p, AutoLaplaceApproximation) for p in parts_of(self.sampler.flat.guide)):
            return "a Laplace guide is not trained on its own ELBO"
        return None if self.divergence == "reverse" else "the guide was not fitted on the ELBO"


def name_of(guide: Any) -> str:
    named = getattr(guide, "func", guide)
    return getattr(named, "__name__", type(named).__name__)


def mark_divergence(guide: Any, divergence: str, all_params: list[Mapping]) -> None:
    """Let `audit(key, model, fit.guide, fit.params)` know that the ELBO was not the aim."""
    if isinstance(guide, AutoGuide):
        setattr(guide, _MARK, (divergence, all_params))


def _marked_divergence(guide: Any, params: Mapping) -> str:
    divergence, all_params = getattr(guide, _MARK, ("reverse", []))
    leaves = jax.tree.leaves(dict(params))
    for marked in map(jax.tree.leaves, all_params):
        if len(marked) == len(leaves) and all(map(np.array_equal, marked, leaves)):
            return divergence
    return "reverse"
