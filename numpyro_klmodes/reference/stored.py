"""The `Reference` of an earlier call: used again, unless the model or the guides outdate it."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..model.density import Density
from ..model.flat import FlatModel
from ..model.job import Job
from ..model.periodic import density_of
from ..results.reference import Reference
from .posterior import Posterior, ReferenceMethod, Request
from .problems import Problem

MODEL_CHANGED = Problem("model_changed", "the model has changed since it was made")
_LOW = 5.0  # nats under the reference's typical density, where a guide's draw proves nothing


def density_for(model: FlatModel, reference: Any) -> Density:
    """The reference's own, with all that it has compiled, if model and data are unchanged."""
    if isinstance(reference, Reference) and model.is_same_as(reference._posterior.density.model):
        return reference._posterior.density
    return density_of(model)


class Stored(ReferenceMethod):
    def __init__(self, reference: Reference, density: Density) -> None:
        self.coords, self.dims = reference.coords, reference.dims
        self._stored: Posterior = reference._posterior
        self._is_current = _has_same_density(self._stored, density)

    def estimate(self, job: Job, request: Request) -> Posterior:
        stored = self._stored
        if stored.density is not job.density:
            stored = replace(stored, density=job.density)
        wanted = np.arange(job.density.dim) if request.wanted is None else request.wanted
        covers = self._is_current and (
            stored.solved is None or np.isin(wanted, stored.solved).all()
        )
        if covers and not any(_shows_new_mode(stored, z) for z in request.guide_draws):
            return stored
        new = stored.method.estimate(
            job, request.with_hints(stored.z)._replace(budget=stored.budget)
        )
        return new if self._is_current else replace(new, replaced=MODEL_CHANGED)


def _has_same_density(stored: Posterior, density: Density) -> bool:
    """Refuses a density that differs at the draws. One that agrees there may differ elsewhere."""
    ours, theirs = (
        {name: site.free_shape for name, site in t.model.latents.items()}
        for t in (density, stored.density)
    )
    if list(ours.items()) != list(theirs.items()):
        raise ValueError(f"reference has the latent sites {theirs}, but the model has {ours}.")
    z, log_p = stored.landmarks
    slack = 10 * np.finfo(np.float32).eps  # data may have passed through float32
    near, far = np.split(np.isclose(density.log_density(z), log_p, slack, 1e-3), 2)
    if not near.all():
        raise ValueError(
            "reference was made for another model, other data or other values of the model's "
            "own params: its log density differs. Leave it out to have a new one made."
        )
    return bool(far.all()) and stored.density_id == density.model.density_id


def _shows_new_mode(stored: Posterior, z: np.ndarray) -> bool:
    """Whether guide draws are as dense as the reference's, yet where it has none."""
    labels, z, _ = stored.assign(z)
    typical = np.median(np.split(stored.landmarks[1], 2)[0])
    dense = stored.density.log_density(z) > typical - _LOW
    for mode in np.unique(labels[dense]):
        shape = stored.modes[mode].shape.gaussian
        reach = shape.distance2(stored.z[stored.labels == mode][:2000]).max(initial=4.0 * shape.dim)
        if np.sum(shape.distance2(z[dense & (labels == mode)]) > 2 * reach) > 3:
            return True
    return False
