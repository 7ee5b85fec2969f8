"""A site whose spread depends on another, as in a funnel, where the guide's does not."""

from typing import NamedTuple

import numpy as np

from .. import effort
from ..checks.pairing import Pairing
from ..checks.parts import Side
from ..transport.clouds import Cloud
from ..transport.drivers import find_drivers, normal_scores
from ..transport.hierarchy import hierarchy_of

_NOTABLE = 0.1  # a driver's strength, which is about the nats that a Gaussian loses to it
_MAIN_SITE = 0.25  # of the strength, relative to the site with the most
_LACKING = 0.1  # the guide's strength over the posterior's
_LEAST_DRAWS = 100
_MAX_NAMED = 3


class Dependence(NamedTuple):
    sites: list[str]
    parents: list[str]
    is_in_prior: bool  # so that `AutoHierarchical` follows it

    def __str__(self) -> str:
        return f"the spread of {_listed(self.sites)} depends on {_listed(self.parents)}"


def _listed(names: list[str]) -> str:
    *first, last = names[:_MAX_NAMED] + ["more"] * (len(names) > _MAX_NAMED)
    return f"{', '.join(first)} and {last}" if first else last


def lost_dependence(pair: Pairing, is_gaussian: bool) -> Dependence | None:
    """Within the mode that holds most of the guide."""
    density, mode = pair.posterior.density, int(pair.modes["guide_mass"].argmax())
    model, count = density.model, effort.DRIVER_DRAWS(density)
    ours, theirs = (_some(side, mode, 2 * count) for side in (pair.guide, pair.reference))
    if min(len(ours), len(theirs)) < _LEAST_DRAWS:
        return None
    cloud = Cloud.of(density, theirs[::2])
    sites, parents = dict[str, None](), []
    for coordinate, strength, slopes in find_drivers(model, *cloud, np.ones(density.dim, bool)):
        shares = {name: np.sum(own**2) for name, own in model.split(slopes).items()}
        if strength > _NOTABLE and (is_gaussian or _lacks(ours, theirs, coordinate)):
            sites |= {
                n: None for n, share in shares.items() if share >= _MAIN_SITE * max(shares.values())
            }
            parents.append(str(pair.names[coordinate]))
    if not parents:
        return None
    return Dependence(
        list(sites), parents, not sites.keys().isdisjoint(hierarchy_of(density).sites)
    )


def _some(side: Side, mode: int, most: int) -> np.ndarray:
    rows = np.flatnonzero(side.design.labels == mode)
    return side.z[rows[:: max(-(-len(rows) // most), 1)]]


def _lacks(ours: np.ndarray, theirs: np.ndarray, driver: int) -> bool:
    def strength(z: np.ndarray) -> float:
        """From two halves of the draws, so that noise adds nothing."""
        gaps = np.abs(np.delete(z, driver, axis=1) - np.delete(np.median(z, axis=0), driver))
        sizes = np.log(gaps + 0.01 * np.median(gaps, axis=0) + 1e-300)
        products = normal_scores(z[:, [driver]]) * (sizes - sizes.mean(axis=0))
        first, second = (half.mean(axis=0) for half in np.array_split(products, 2))
        return float(first @ second)

    return max(strength(ours), _LACKING * _NOTABLE) < _LACKING * strength(theirs)
