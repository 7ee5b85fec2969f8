"""A transport from walks alone, for a funnel that is too large to sample without one."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from .. import effort
from ..gaussian import Gaussian
from ..gaussian.matching import matched
from ..model.density import Density
from .choose import with_soft_bounds
from .clouds import Cloud
from .hierarchy import hierarchy_of
from .marginal import Marginal
from .profiles import Profile
from .stages import PulledBack, Stages, Transport
from .survey import Survey, bends_among, drivers_in

_STRONG = 0.2  # a driver, under a Gaussian that is too narrow to show more than about 0.5
_JITTER = 0.1  # of the drivers' marginal sds, which a Gaussian over many entries can have


class Scouted(NamedTuple):
    """A mode as it is known before any sampling."""

    transport: Transport
    drivers: np.ndarray
    profiles: tuple[Profile, ...]
    gaussian: Gaussian  # around the peak of the drivers' marginal density
    log_mass: float


def scout(
    density: Density, rng: np.random.Generator, gaussian: Gaussian
) -> tuple[Scouted, Callable] | None:
    """With a test of whether a point leads into it. None if there is no such funnel."""
    if hierarchy_of(density).sites:  # the centring lets a pilot run, whose draws tell more
        return None
    count = effort.SCOUTING_DRAWS * density.dim
    if len((cloud := Cloud.of(density, gaussian.sample(rng, count))).z) < effort.FIRST_DRAWS:
        return None
    outer = with_soft_bounds(density, Stages(), cloud, is_narrow=True)
    found = drivers_in(density, outer, cloud := cloud.inside(outer).finite())
    if not any(driver.strength > _STRONG for driver in found):
        return None
    drivers, target = np.array([driver.coordinate for driver in found]), PulledBack(density, outer)
    marginal, near = (
        Marginal(target, rng, drivers, lambda z: np.ones(len(z))),
        matched(*cloud, drivers),
    )
    if not marginal.at(near.loc[drivers], near).is_sound:
        return None
    peak, metric, walks = marginal.explored(near)
    cloud = Cloud.of(target, marginal.draws_around(walks, metric, count))
    survey = Survey(density, outer, cloud, marginal, walks)
    layers = survey.layers(rng)
    layers = bends_among(drivers, cloud.inside(layers).finite()).then(layers)
    transport = Transport(matched(*cloud.inside(layers).finite(), drivers), layers.then(outer))
    z = marginal.draws_at(peak, count)
    z[:, drivers] += _JITTER * metric.stretch(rng.standard_normal((count, len(drivers))))
    local = matched(*Cloud.of(density, outer.image(z).z), drivers)
    log_mass, known = peak.log_density + metric.entropy - metric.dim / 2, [*chain(*walks)]
    scouted = Scouted(transport, drivers, survey.profiles(lambda: np.nan), local, log_mass)
    return scouted, lambda z: marginal.leads_to(known, metric, outer.whiten(z))
