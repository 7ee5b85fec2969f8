"""A guide with its params, ready to be audited."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.autoguide import AutoGuide, AutoLaplaceApproximation
from numpyro.infer.svi import SVIRunResult
from numpyro.primitives import Messenger

from ..compat.traces import is_stein_result
from ..model import inputs
from ..model.density import Density
from ..model.flat import FlatModel
from ..results.fit import Fit
from .flat import FlatGuide
from .sampler import GuideDraws, GuideSampler, set_up
from .set_up import PLAIN_GUIDES, parts_of

_MARK = "_klmodes_fitted_for"


def checked_params(params: Any) -> dict[str, Any]:
    """Parameter values and mutable state by name."""
    if isinstance(params, SVIRunResult):
        params = {**params.params, **(params.state.mutable_state or {})}
    if isinstance(params, Fit) or is_stein_result(params):
        params = params.params
    if not isinstance(params, Mapping):
        raise TypeError(
            f"params must be an SVIRunResult or a dict such as svi.get_params(state), not a "
            f"{type(params).__name__}. The order of arguments is rng_key, model, guide, params."
        )
    for name, value in params.items():
        if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(value) if inputs.is_float(leaf)):
            raise ValueError(
                f"params[{name!r}] holds NaN, so SVI diverged. Lower the step size, pass "
                "stable_update=True to svi.run, or refit with klm.fit."
            )
    return dict(params)


@dataclass(frozen=True)
class OwnGuide:
    """The user's, as a report keeps it."""

    guide: Any  # None once a pickle has lost it
    params: Mapping[str, Any]
    is_amortised: bool  # so that it serves new data too

    def __reduce__(self) -> tuple:
        """A report can be pickled even if its guide cannot, as with a flow."""
        try:
            pickle.dumps(self.guide)
        except pickle.PicklingError, AttributeError, TypeError:
            if not self.is_amortised:
                return OwnGuide, (None, {}, False)
        return OwnGuide, (self.guide, self.params, self.is_amortised)


@dataclass(frozen=True)
class FittedGuide:
    sampler: GuideSampler
    params: Mapping[str, Any]
    divergence: str

    @classmethod
    def of(
        cls, guide: Any, params: Mapping, density: Density, divergence: str | None = None
    ) -> Self:
        # An autoguide that is set up cannot change, so its compiled sampler can serve again.
        prototype = getattr(guide, "prototype_trace", None) if type(guide) in PLAIN_GUIDES else None
        sampler, _ = density.kept(
            "sampler",
            prototype and id(prototype),  # which stays its own while it is kept too
            lambda: (GuideSampler(set_up(guide, density, params), density, params), prototype),
        )
        sampler.flat.check_state(params)
        if np.isnan(sampler.flat.scale):
            raise ValueError(
                "guide has a handlers.scale that differs between its sites, so SVI's optimum is "
                "no posterior. Pass the model and the guide without those scales."
            )
        if abs(sampler.flat.scale - 1) > 1e-4:
            raise ValueError(
                f"guide is scaled by {sampler.flat.scale:g}. Pass it and the model without that "
                "shared scale, or use klm.audit, which cancels it."
            )
        return cls(sampler, params, divergence or _marked_divergence(guide, params))

    def draw(self, rng: np.random.Generator, count: int) -> GuideDraws:
        return self.sampler.draw(rng, self.params, count)

    @property
    def name(self) -> str:
        return name_of(self.sampler.flat.guide)

    def kept(self) -> OwnGuide:
        flat = self.sampler.flat
        return OwnGuide(flat.guide, self.params, flat.is_amortised(self.params))

    @property
    def why_not_retrain(self) -> str | None:
        if any(isinstance(p, AutoLaplaceApproximation) for p in parts_of(self.sampler.flat.guide)):
            return "a Laplace guide is not trained on its own ELBO"
        return None if self.divergence == "reverse" else "the guide was not fitted on the ELBO"


def without_shared_scale(model: FlatModel, guide: Any, params: Mapping) -> tuple[FlatModel, Any]:
    """Scaling both model and guide, as by 1/N, rescales the ELBO and leaves its optimum alone."""
    if isinstance(guide, AutoGuide):  # they have no handlers inside, and are slow to set up
        return model, guide
    scale = FlatGuide(guide, model, params).scale
    if np.isnan(scale) or np.isclose(scale, 1):
        return model, guide
    unscaled = handlers.scale(model.model, 1 / scale)
    return FlatModel(unscaled, model.args, model.kwargs, params), handlers.scale(guide, 1 / scale)


def name_of(guide: Any) -> str:
    while isinstance(guide, Messenger):
        guide = guide.fn
    named = getattr(guide, "func", guide)
    return getattr(named, "__name__", type(named).__name__)


def mark_divergence(guide: Any, divergence: str, all_params: list[Mapping]) -> None:
    """Let `audit(key, model, fit.guide, fit.params)` know that the ELBO was not the aim."""
    if isinstance(guide, AutoGuide):
        setattr(guide, _MARK, (divergence, all_params))


def _marked_divergence(guide: Any, params: Mapping) -> str:
    divergence, all_params = getattr(guide, _MARK, ("reverse", []))
    return divergence if any(inputs.same_values(dict(params), p) for p in all_params) else "reverse"


def _axes(tree: Any) -> int:
    return sum(leaf.ndim for leaf in jax.tree.leaves(tree))


def as_stein_mixture(guide: Callable, model: FlatModel, result: Any) -> Callable:
    """The guide; or for a result of SteinVI, one that draws as `MixtureGuidePredictive` does."""
    if not is_stein_result(result):
        return guide
    params = result.params
    flat = FlatGuide(guide, model, params)
    own = {name: params[name] for name in flat.param_types if name in params}
    stacked = {
        name: value for name, value in own.items() if _axes(value) > _axes(flat.param_types[name])
    }
    if len(own) < len(flat.param_types) or not stacked:
        raise ValueError("params has no particles for this guide. Pass SteinVI's own `guide`.")
    count = len(jax.tree.leaves(stacked)[0])

    def SteinVI(*args: Any, **kwargs: Any) -> None:  # the name is that of the report
        choice = dist.Categorical(logits=np.zeros(count))
        index = numpyro.sample("_particle", choice, infer={"is_auxiliary": True})
        one = jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stacked)
        with handlers.block(hide_fn=lambda site: site["type"] == "param"):
            handlers.substitute(flat.guide, {**own, **one})(*args, **kwargs)

    return SteinVI
