"""Where NumPyro's autoguides keep their location and scale."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpyro.infer import autoguide

from ..compat.autoguides import sites_of
from ..effort import DENSE_LIMIT
from ..gaussian import Gaussian, from_factors, from_root, independent
from ..gaussian.low_rank import low_rank_factors
from ..model.flat import FlatModel
from .flat import FlatGuide
from .hierarchical import AutoHierarchical
from .set_up import parts_of

Family = Literal["diagonal", "low_rank", "full"]
_FAMILIES: dict[type, Family] = {
    autoguide.AutoNormal: "diagonal",
    autoguide.AutoDiagonalNormal: "diagonal",
    autoguide.AutoLowRankMultivariateNormal: "low_rank",
    autoguide.AutoMultivariateNormal: "full",
}


def positions(names: Iterable[str], model: FlatModel) -> np.ndarray:
    """The model's index of each entry, in a vector that holds these sites in this order."""
    indices = np.arange(model.dim)
    return np.concatenate([indices[model.latents[name].span] for name in names])


def _order(guide: Any, model: FlatModel) -> np.ndarray:
    """That of a flat guide, which depends on its first call."""
    return positions(sites_of(guide), model)


def _covers(guide: Any, model: FlatModel) -> bool:
    shapes = {name: site.free_shape for name, site in model.latents.items()}
    return bool(sites := sites_of(guide)) and sites.items() <= shapes.items()


@dataclass(frozen=True)
class GaussianLayout:
    """Converts between a Gaussian autoguide's params and a Gaussian in the model's order."""

    guide: Any
    model: FlatModel
    family: Family
    rank: int | None

    @classmethod
    def of(cls, flat: FlatGuide) -> GaussianLayout | None:
        guide = flat.guide
        family = next((f for kind, f in _FAMILIES.items() if isinstance(guide, kind)), None)
        if family is None or not _covers(guide, flat.model):
            return None
        if family == "full" and flat.model.dim > DENSE_LIMIT:
            return None
        factor = flat.param_types.get(f"{guide.prefix}_cov_factor")
        return cls(guide, flat.model, family, None if factor is None else factor.shape[-1])

    def read(self, params: Mapping) -> Gaussian:
        prefix = self.guide.prefix

        def get(suffix: str) -> np.ndarray:
            if isinstance(self.guide, autoguide.AutoNormal):
                parts = [np.ravel(params[f"{n}_{prefix}_{suffix}"]) for n in self.model.latents]
                return np.concatenate(parts).astype(float)
            back = np.argsort(_order(self.guide, self.model))
            return np.asarray(params[f"{prefix}_{suffix}"], float)[back]

        if self.family == "full":
            return from_root(get("loc"), get("scale_tril"))
        if self.rank:
            return from_factors(get("loc"), get("scale"), get("cov_factor"))
        return independent(get("loc"), get("scale"))

    def write(self, gaussian: Gaussian, *, forward: bool = False) -> dict[str, np.ndarray]:
        """Params of the family's nearest member; a diagonal one keeps the marginals."""
        prefix, arrays = self.guide.prefix, {"loc": gaussian.loc, "scale": gaussian.sd}
        if isinstance(self.guide, autoguide.AutoNormal):
            return {
                f"{name}_{prefix}_{suffix}": part
                for suffix, vector in arrays.items()
                for name, part in self.model.split(vector).items()
            }
        order = _order(self.guide, self.model)
        if self.rank:
            factors = low_rank_factors(gaussian, self.rank, forward=forward)
            arrays["scale"], arrays["cov_factor"] = factors
        params = {f"{prefix}_{name}": array[order] for name, array in arrays.items()}
        if self.family == "full":
            params[f"{prefix}_scale_tril"] = gaussian.cholesky(order)
            del params[f"{prefix}_scale"]
        return params


def location_params(flat: FlatGuide, z: np.ndarray, values: Mapping) -> dict[str, Any] | None:
    """Params that centre the guide on each row of `z`; None if it has no known location."""
    model, params = flat.model, {}
    for part in parts_of(flat.guide):
        if not sites_of(part):
            return None
        if isinstance(part, autoguide.AutoDelta):
            found = {f"{name}_{part.prefix}_loc": values[name] for name in sites_of(part)}
        elif isinstance(part, AutoHierarchical) and _covers(part, model):
            found = part.locations(
                {name: z[:, model.latents[name].span] for name in sites_of(part)}
            )
        elif not _covers(part, model):
            return None
        elif isinstance(part, autoguide.AutoNormal):
            sites = {name: model.latents[name] for name in sites_of(part)}
            found = {
                f"{name}_{part.prefix}_loc": z[:, site.span].reshape(len(z), *site.free_shape)
                for name, site in sites.items()
            }
        else:
            flat_z = z[:, _order(part, model)]
            found = {f"{part.prefix}_{name}": flat_z for name in ("loc", "z_0_loc")}
            initial = flat.initial_params.get(f"{part.prefix}_locs")
            if initial is not None:  # a mixture: each component takes another start's place
                rolled = [np.roll(flat_z, -shift, axis=0) for shift in range(len(initial))]
                jitter = 0.1 * (initial - np.mean(initial, axis=0))
                found = {f"{part.prefix}_locs": np.stack(rolled, axis=1) + np.asarray(jitter)}
        shapes = {
            name: (len(z), *flat.param_types[name].shape)
            for name in found
            if name in flat.param_types
        }
        found = {name: found[name].reshape(shape) for name, shape in shapes.items()}
        if not found:
            return None
        params.update(found)
    return params
