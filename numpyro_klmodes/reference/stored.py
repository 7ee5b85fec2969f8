"""The `Reference` of an earlier call: used again, unless the model or the guides outdate it."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..model.density import Density
from ..model.flat import FlatModel
from ..model.identified import focus, unseen_by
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
        is_known = covers and not any(_shows_new_mode(job, stored, z) for z in request.guide_draws)
        is_known = is_known and _folds_only_copies(job, stored)
        if is_known and (found := stored.method.for_question(job, stored)):
            return found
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


def _folds_only_copies(job: Job, stored: Posterior) -> bool:
    symmetry = stored.unlisted.symmetry if stored.unlisted else stored.symmetry
    found = None
    if symmetry and job.fold_relabellings:
        found = unseen_by(job.asked, symmetry, stored.landmarks[0][:4])
    return symmetry is None or (found is not None and found.groups == symmetry.groups)


def _shows_new_mode(job: Job, stored: Posterior, z: np.ndarray) -> bool:
    """Whether guide draws are as dense as the reference's, yet where it has none."""
    labels, z, _ = stored.assign(z)
    typical = np.median(np.split(stored.landmarks[1], 2)[0])
    dense = stored.density.log_density(z) > typical - _LOW
    if stored.unlisted:  # where only the asked rows tell one basin from another
        asked, excused = focus(job.asked, stored.blurring(job.asked), stored.z)
        known = asked.at(stored.z[:: max(len(stored.z) // 2000, 1)])
        low, high, rows = known.min(axis=0), known.max(axis=0), asked.at(z)[dense]
        is_beyond = (np.abs(2 * rows - low - high) > 1.5 * (high - low)) & (high > low)
        return bool(np.sum((is_beyond & ~np.asarray(excused)).any(axis=1)) > 3)
    for mode in np.unique(labels[dense]):
        shape = stored.modes[mode].shape.gaussian
        reach = shape.distance2(stored.z[stored.labels == mode][:2000]).max(initial=4.0 * shape.dim)
        if np.sum(shape.distance2(z[dense & (labels == mode)]) > 2 * reach) > 3:
            return True
    return False
