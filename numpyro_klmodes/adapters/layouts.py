"""Where NumPyro's autoguides keep their location and scale."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpyro.infer import autoguide

from .guide import FlatGuide
from .guide_setup import parts_of
from .model import FlatModel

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
    return positions(guide._init_locs, model)


def _covers(guide: Any, model: FlatModel) -> bool:
    locs = getattr(guide, "_init_locs", {})
    return bool(locs) and all(
        name in model.latents and np.shape(loc) == model.latents[name].free_shape
        for name, loc in locs.items()
    )


@dataclass(frozen=True)
class GaussianLayout:
    """Converts between a Gaussian autoguide's params and arrays in the model's order.

    `scale` is a vector of sds or, for the full family, a root of the covariance. `factor` belongs
    to the low-rank family alone.
    """

    guide: Any
    model: FlatModel
    family: Family
    rank: int | None

    @classmethod
    def of(cls, flat: FlatGuide) -> "GaussianLayout | None":
        guide = flat.guide
        family = next((f for kind, f in _FAMILIES.items() if isinstance(guide, kind)), None)
        if family is None or not _covers(guide, flat.model):
            return None
        factor = flat.param_types.get(f"{guide.prefix}_cov_factor")
        return cls(guide, flat.model, family, None if factor is None else factor.shape[-1])

    def read(self, params: Mapping) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        prefix = self.guide.prefix

        def get(suffix: str) -> np.ndarray:
            if isinstance(self.guide, autoguide.AutoNormal):
                parts = [np.ravel(params[f"{n}_{prefix}_{suffix}"]) for n in self.model.latents]
                return np.concatenate(parts).astype(float)
            back = np.argsort(_order(self.guide, self.model))
            return np.asarray(params[f"{prefix}_{suffix}"], float)[back]

        scale = get("scale_tril" if self.family == "full" else "scale")
        return get("loc"), scale, get("cov_factor") if self.rank else None

    def write(
        self, loc: np.ndarray, scale: np.ndarray, factor: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        prefix = self.guide.prefix
        if isinstance(self.guide, autoguide.AutoNormal):
            return {
                f"{name}_{prefix}_{suffix}": part
                for suffix, vector in (("loc", loc), ("scale", scale))
                for name, part in self.model.split(vector).items()
            }
        order = _order(self.guide, self.model)
        params = {f"{prefix}_loc": loc[order]}
        if self.family == "full":
            return {**params, f"{prefix}_scale_tril": lower_triangular(scale[order])}
        if factor is not None:
            params[f"{prefix}_cov_factor"] = factor[order]
        return {**params, f"{prefix}_scale": scale[order]}


def lower_triangular(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor of `root @ root.T`, by QR, which does not square the conditioning."""
    lower = np.transpose(np.linalg.qr(root.T, mode="r"))
    return lower * np.sign(np.diag(lower))


def location_params(flat: FlatGuide, z: np.ndarray, values: Mapping) -> dict[str, Any] | None:
    """Params that centre the guide on each row of `z`; None if it has no known location."""
    model, params = flat.model, {}
    for part in parts_of(flat.guide):
        if not isinstance(part, autoguide.AutoGuide) or not hasattr(part, "_init_locs"):
            return None
        if isinstance(part, autoguide.AutoDelta):
            found = {f"{name}_{part.prefix}_loc": values[name] for name in part._init_locs}
        elif not _covers(part, model):
            return None
        elif isinstance(part, autoguide.AutoNormal):
            sites = {name: model.latents[name] for name in part._init_locs}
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
