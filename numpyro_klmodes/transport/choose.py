"""Transports from draws and their gradients. Each stage is kept only if it measures better."""

from collections.abc import Callable, Collection

import numpy as np

from .. import effort
from ..effort import DENSE_LIMIT
from ..gaussian import Gaussian, independent
from ..gaussian.curvature import low_rank_curvature
from ..gaussian.matching import matched
from ..gaussian.moments import refit, tamed
from ..model.density import Density
from ..montecarlo import effective_size
from .bounds import SoftEdges, SoftFloors
from .centring import Centring
from .clouds import CLEARLY, NO_DRIVERS, Cloud, misfit
from .hierarchy import Hierarchy, hierarchy_of, smallest_sites
from .margins import Margins
from .stages import PulledBack, Stages, Transport
from .survey import Survey, bends_among, kept_by

_FAR_WORSE = 2.0  # misfit at which a centring is given up, though it may see further than the draws
_LOOSE = 0.5  # conditional over marginal sd


def blank_transport(density: Density) -> Transport:
    """With the stages of `first_transport`, so that their kernel can be compiled early."""
    hierarchy, frame = hierarchy_of(density), independent(density.model.example)
    return Transport(
        frame, Stages((Centring(hierarchy, hierarchy.no_data),) if hierarchy.sites else ())
    )


def first_transport(density: Density, rng: np.random.Generator, gaussian: Gaussian) -> Transport:
    """Before any sampling: the Gaussian itself, unless the model has a hierarchy."""
    if not (hierarchy := hierarchy_of(density)).sites:
        return Transport(gaussian)
    z = gaussian.sample(rng, effort.FIRST_DRAWS + 2 * min(density.dim, DENSE_LIMIT))
    return _centred(hierarchy, rng, z) or blank_transport(density)


def local_transport(density: Density, z: np.ndarray, roaming: Collection[str]) -> Transport | None:
    """With the stages of `first_transport`, for a posterior whose tight directions turn.

    Its scales come from the gradients alone, which a chain shows long before it has mixed.
    """
    cloud, hierarchy, outer = Cloud.of(density, z), hierarchy_of(density), Stages()
    if hierarchy.sites and len(cloud.z) > 1:
        outer = Stages((Centring.fitted(hierarchy, cloud.z, cloud.gradients, roaming),))
        cloud = cloud.inside(outer).finite()
    if len(cloud.z) < 2 or not (steepness := tamed(cloud.gradients).std(axis=0)).all():
        return None
    return Transport(independent(cloud.z.mean(axis=0), 1 / steepness), outer)


def refitted(
    density: Density, rng: np.random.Generator, old: Transport, z: np.ndarray, ess: float
) -> Transport:
    """With the same stages, so that the same kernel serves."""
    match old.outer.maps:
        case [Centring(hierarchy)]:
            old = _centred(hierarchy, rng, z) or old
    return old._replace(frame=refit(old.frame, old.outer.whiten(z), ess))


def _centred(hierarchy: Hierarchy, rng: np.random.Generator, z: np.ndarray) -> Transport | None:
    """None if too few of the draws have a finite gradient on both sides."""
    density = hierarchy.density
    if len((cloud := Cloud.of(density, z)).z) >= effort.FIRST_DRAWS / 2:
        outer = Stages((Centring.fitted(hierarchy, *cloud),))
        if len((cloud := cloud.inside(outer).finite()).z) >= effort.FIRST_DRAWS / 2:
            return Transport(_frame(density, rng, outer, cloud, NO_DRIVERS), outer)
    return None


def _frame(
    density: Density, rng: np.random.Generator, outer: Stages, cloud: Cloud, drivers: np.ndarray
) -> Gaussian:
    frame = matched(*cloud, drivers)
    if density.dim <= DENSE_LIMIT:
        return frame
    slopes, products = PulledBack(density, outer).with_gradients, effort.HESSIAN_PRODUCTS(density)
    with np.errstate(all="ignore"):
        return low_rank_curvature(slopes, frame, rng, products)


def best_survey(
    density: Density, rng: np.random.Generator, cloud: Cloud, belong: Callable
) -> Survey:
    """In the model's own coordinates, or in its plain or its thorough centring."""
    fitted, held = cloud.split()
    best, least = None, misfit(fitted, held)
    for hierarchy in (hierarchy_of(density), hierarchy_of(density, thorough=True)):
        if not hierarchy.adds_nothing:
            stages = Stages((Centring.fitted(hierarchy, *fitted),))
            found = misfit(fitted.inside(stages), held.inside(stages))
            if found < least * (CLEARLY if hierarchy.thorough else _FAR_WORSE):
                best, least = hierarchy, found
    outer = with_soft_bounds(
        density, Stages((Centring.fitted(best, *cloud),) if best else ()), cloud
    )
    return Survey.of(density, rng, outer, cloud, belong)


def with_soft_bounds(
    density: Density, outer: Stages, cloud: Cloud, *, is_narrow: bool = False
) -> Stages:
    """For large sites between bounds and for ordered ones, if that measures better.

    A cloud that `is_narrow` cannot show the bend in a few gaps, so they are straightened anyway.
    """
    model, is_kept = density.model, kept_by(density, outer)
    is_gap = np.concatenate(
        [
            np.ravel(s.is_ordered & (np.indices(s.free_shape or (1,))[-1] > 0))
            for s in model.latents.values()
        ]
    )
    is_between = is_kept & model.by_coordinate("is_interval")
    is_between[smallest_sites(model, is_kept, effort.MAX_SLID)] = False  # as they may be drivers
    for kind, columns in ((SoftEdges, is_between), (SoftFloors, is_gap & is_kept)):
        if columns.any():
            inside = cloud.inside(outer).finite()
            stage = Stages((kind.around(matched(*inside, NO_DRIVERS), np.flatnonzero(columns)),))
            before, after = (misfit(*each.split()) for each in (inside, inside.inside(stage)))
            outer = (
                stage.then(outer) if after < before or (is_narrow and kind is SoftFloors) else outer
            )
    return outer


def completed(
    density: Density, rng: np.random.Generator, outer: Stages, cloud: Cloud, drivers: np.ndarray
) -> Transport:
    """`outer`, with all that lies inside it: bends among the drivers, margins and a frame."""
    cloud = cloud.inside(outer).finite()
    bends = bends_among(drivers, cloud)
    outer, cloud = bends.then(outer), cloud.inside(bends).finite()
    frame, left = _frame(density, rng, outer, cloud, drivers), np.arange(density.dim)
    # A curve would bend a tight ridge, so a coordinate on one gets its curve after whitening.
    if margins := Margins.fitted(cloud.z, left[frame.conditional_sd > _LOOSE * frame.sd]):
        outer, cloud = Stages((margins,)).then(outer), cloud.inside(Stages((margins,))).finite()
        frame, left = (
            _frame(density, rng, outer, cloud, drivers),
            np.setdiff1d(left, margins.columns),
        )
    ess = float(np.median(effective_size(frame.whiten(cloud.z).T[:64] ** 2)))
    frame = refit(frame, cloud.z, ess)
    return Transport(frame, outer, Margins.fitted(frame.whiten(cloud.z), left, standard=True))


def full_transport(survey: Survey, rng: np.random.Generator, cloud: Cloud) -> Transport:
    outer = survey.layers(rng).then(survey.outer)
    return completed(survey.density, rng, outer, cloud, survey.marginal.drivers)
