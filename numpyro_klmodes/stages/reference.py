"""From whatever the user gives as a reference to a posterior, and from that to a `Reference`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..adapters.draws import read_draws
from ..adapters.model import FlatModel
from ..posterior.estimate import estimate_posterior, start_compiling
from ..posterior.local import local_posterior
from ..posterior.periodic import target_of
from ..posterior.pooled import TARGET_ESS, Budget, Posterior
from ..posterior.target import Target
from ..results.reference import Reference
from .quantities import Quantities, by_chain

_HINTS = 8
_LARGE, _FIRST_ESS = 100, 1000  # latent dimensions, and the first precision above them


def target_for(model: FlatModel, reference: Any) -> Target:
    """The reference's own, with all that it has compiled, if model and data are unchanged."""
    if isinstance(reference, Reference) and model.is_same_as(reference._posterior.target.model):
        return reference._posterior.target
    return target_of(model)


def spaced(z: np.ndarray, count: int = _HINTS) -> np.ndarray:
    finite = z[np.isfinite(z).all(axis=1)]
    return finite[:: max(len(finite) // count, 1)][:count]


class ReferenceSource:
    """Checks the `reference` argument at once, and builds the posterior when asked."""

    def __init__(self, given: Any, target: Target, *, fold: bool, progress_bar: bool) -> None:
        self._target, self._fold, self._progress_bar = target, fold, progress_bar
        self._local = isinstance(given, str) and given == "local"
        self._stored: Posterior | None = None
        self._user_values, self._user_diverged, self._is_current = None, False, True
        self.coords: dict[str, Any] = {}
        self.dims: dict[str, list[str]] = {}
        if isinstance(given, Reference):
            self.coords, self.dims = given.coords, given.dims
            self._stored = given._posterior
            self._is_current = _has_same_density(given._posterior, target)
            return
        if not isinstance(given, str):
            draws = read_draws(given, "reference")
            shapes = {name: site.shape for name, site in target.model.latents.items()}
            self._user_values = draws.matching(shapes, "reference")
            self._user_diverged, self.coords, self.dims = draws.diverged, draws.coords, draws.dims
        elif self._local:
            target.start_compiling(
                "gradient_program", "prior_program", "point_program", "density_program"
            )
            return
        elif given != "nuts":
            raise ValueError(
                f"reference must be 'nuts', 'local', a Reference or draws, not {given!r}."
            )
        start_compiling(target)

    def posterior(
        self, rng: np.random.Generator, guide_draws: list[np.ndarray], wanted: np.ndarray
    ) -> Posterior:
        """The guides' draws seed the mode search, so that no mode they cover is missed."""
        # A large model starts with fewer draws; the audit asks for more if it is undecided.
        target = self._target
        budget = Budget(_FIRST_ESS, cautious_ess=TARGET_ESS) if target.dim > _LARGE else Budget()
        hints = [spaced(z, max(_HINTS // len(guide_draws), 2)) for z in guide_draws]
        options = {"fold": self._fold, "progress_bar": self._progress_bar}
        if stored := self._stored:
            covers = stored.solved is None or np.isin(wanted, stored.solved).all()
            if stored.target is not target:
                stored = replace(stored, sampler=stored.sampler.fork(target, rng))
            is_whole = covers and self._is_current
            if is_whole and not any(_shows_new_mode(stored, target, z) for z in guide_draws):
                return stored
            budget = stored.budget
            hints.append(spaced(stored.z))
        if self._local or (stored and stored.method == "local"):
            posterior = local_posterior(target, rng, wanted, hints=np.concatenate(hints), **options)
        else:
            user_z = None if self._user_values is None else target.unconstrain(self._user_values)
            hints += [] if user_z is None else [spaced(user_z, 2 * _HINTS)]
            user_z = None if self._user_diverged else user_z
            posterior = estimate_posterior(
                target, rng, budget, hints=np.concatenate(hints), user_draws=user_z, **options
            )
        if self._user_diverged:
            return replace(posterior, user_draws_rejected="it has divergent transitions")
        if not self._is_current:
            return replace(posterior, user_draws_rejected="the model has changed since it was made")
        return posterior


def _has_same_density(stored: Posterior, target: Target) -> bool:
    """Refuses a density that differs at the draws. One that agrees there may differ elsewhere."""
    ours, theirs = (
        {name: site.free_shape for name, site in t.model.latents.items()}
        for t in (target, stored.target)
    )
    if list(ours.items()) != list(theirs.items()):
        raise ValueError(f"reference has the latent sites {theirs}, but the model has {ours}.")
    z, log_p = stored.landmarks
    slack = 10 * np.finfo(np.float32).eps  # data may have passed through float32
    near, far = np.split(np.isclose(target.log_density(z), log_p, slack, 1e-3), 2)
    if not near.all():
        raise ValueError(
            "reference was made for another model, other data or other values of the model's "
            "own params: its log density differs. Leave it out to have a new one made."
        )
    return bool(far.all()) and stored.density_id == target.model.density_id


def _shows_new_mode(stored: Posterior, target: Target, z: np.ndarray) -> bool:
    """Whether guide draws are as dense as the reference's, yet where it has none."""
    assignment = stored.assign(spaced(z, 64))
    dense = (
        target.log_density(assignment.z) > np.median(np.split(stored.landmarks[1], 2)[0]) - 5
        if len(assignment.z)
        else []
    )
    for mode in np.unique(assignment.labels[dense]):
        shape = stored.sampler.partition.shapes[stored.order[mode]].gaussian
        reach = shape.distance2(stored.z[stored.labels == mode][:2000]).max(initial=4.0 * shape.dim)
        far = shape.distance2(assignment.z[dense & (assignment.labels == mode)]) > 2 * reach
        if far.sum() > 3:
            return True
    return False


def mode_table(posterior: Posterior) -> pd.DataFrame:
    masses = posterior.masses
    columns = {"posterior_mass": masses.shares, "posterior_mass_se": masses.share_se}
    return pd.DataFrame({**columns, "copies": posterior.copies}).rename_axis("mode")


def as_reference(
    posterior: Posterior, quantities: Quantities, computed: Mapping[str, np.ndarray]
) -> Reference:
    """`computed` is what `quantities` gives for the posterior's draws."""
    left_out = {*quantities.sampled, *quantities.derived_names}
    samples = {**posterior.values, **{n: v for n, v in computed.items() if n not in left_out}}
    by_mode = [
        _draws_of_mode(posterior, quantities, samples, m) for m in range(len(posterior.order))
    ]
    log_evidence, log_evidence_se = posterior.log_evidence()
    return Reference(
        samples=by_chain(samples, independent=posterior.method == "local"),
        modes=mode_table(posterior),
        mode_means={n: np.array([draws[n].mean(axis=0) for draws in by_mode]) for n in samples},
        log_evidence=log_evidence,
        log_evidence_se=log_evidence_se,
        problems=posterior.problems,
        ess=posterior.ess,
        num_starts=posterior.sampler.modes.num_starts,
        method=posterior.method,
        coords=quantities.labels.coords,
        dims=quantities.labels.dims,
        _posterior=posterior,
    )


def _draws_of_mode(
    posterior: Posterior, quantities: Quantities, samples: dict[str, np.ndarray], mode: int
) -> dict[str, np.ndarray]:
    """A light mode has more draws than its share of the pooled ones."""
    members = posterior.labels == mode
    if members.all():
        return samples
    if members.sum() >= 1000:
        return {name: value[members] for name, value in samples.items()}
    values = posterior.target.constrain(posterior.sampler.draws_in(posterior.order[mode])[0])
    return {**values, **quantities(values)}
