"""Starting points that assume nothing about a model's location or scale."""

from collections.abc import Sequence

import numpy as np

from .. import effort
from ..gaussian import Gaussian, independent
from .density import Density

_MAX_LOG = 30.0  # bound on coordinates that are logarithms or logits
_CAUTIOUS_SCALE = 1.5  # the widest, for a model whose solver may never return from far out
_NEAR, _FAR = 30, 3000  # scales around the origin: for most such starts, and at the widest


class Starts:
    def __init__(self, density: Density, rng: np.random.Generator) -> None:
        self._density, self._rng = density, rng
        self._is_real = density.model.is_real
        count = effort.PRIOR_DRAWS(density)
        prior = density.prior_draws(rng, count)
        self._prior = self._bounded(np.where(np.isfinite(prior), prior, self._noise(count)))
        low, self._prior_centre, high = np.quantile(self._prior, [0.16, 0.5, 0.84], axis=0)
        self._prior_spread = (high - low) / 2
        # Within its error of zero is zero: a wide prior's noise would hide modes near the origin.
        self._prior_centre[np.abs(self._prior_centre) < 5 * self._prior_spread / np.sqrt(count)] = 0

    def _noise(self, count: int) -> np.ndarray:
        return self._rng.standard_normal((count, self._density.dim))

    def _bounded(self, z: np.ndarray) -> np.ndarray:
        return np.where(self._is_real, z, z.clip(-_MAX_LOG, _MAX_LOG))

    def _scales(self, count: int, low: float, high: float) -> np.ndarray:
        """Rising, so that neighbouring rows have like scales."""
        high = (
            min(high, max(low, _CAUTIOUS_SCALE)) if self._density.model.cost.may_not_halt else high
        )
        return np.geomspace(low, high, count + 2)[1:-1, None]

    def _from_prior(self, count: int) -> np.ndarray:
        # Jittered, so that a finite pool still reaches everywhere.
        rows = self._prior[self._rng.integers(len(self._prior), size=count)]
        return rows + 0.05 * self._prior_spread * self._noise(count)

    def _around_origin(self, count: int, widest: float) -> np.ndarray:
        scales = self._scales(count, 0.5, widest)
        return np.where(self._is_real, scales, 0.5 + np.log1p(scales) / 2) * self._noise(count)

    def blind(self, count: int) -> np.ndarray:
        """From the prior, narrowed and widened, and around the origin at many scales."""
        scales = self._scales(count // 4, 0.05, 4)
        spread = self._prior_spread * np.where(self._is_real, scales, np.minimum(scales, 1))
        families = [
            self._around_origin(count // 4, _NEAR),
            self._around_origin(count // 8, _FAR),
            self._prior_centre + spread * self._noise(count // 4),
        ]
        return np.concatenate([self._from_prior(count - sum(map(len, families))), *families])

    def prior_of(self, index: int) -> np.ndarray:
        """Sorted draws of one coordinate."""
        return np.sort(self._prior[:, index])

    def spanning(self) -> Gaussian:
        """About as wide as the prior."""
        return independent(self._prior_centre, self._prior_spread.clip(1e-100))

    def usable(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `count` blind starts with a finite density and gradient, and the densities."""
        for factor in (1, 8, np.clip(effort.START_POOL(self._density, count), 16, 256)):
            z = self.blind(factor * count)
            log_p, gradients = self._density.with_gradients(z)
            finite = np.flatnonzero(np.isfinite(log_p) & np.isfinite(gradients).all(axis=1))
            if len(finite) >= 0.75 * count:
                break
        if not len(finite):
            self._density.fail_on_no_finite_point(self._noise(8))
        keep = self._rng.permutation(finite)[:count]
        return z[keep], log_p[keep]

    def informed(self, count: int, modes: Sequence[Gaussian]) -> np.ndarray:
        """Where further modes tend to lie, given some: beside, among and opposite them."""
        rng, share = self._rng, max(count // 16, 1)
        locs = np.array([mode.loc for mode in modes])
        picks = rng.integers(len(modes), size=(3, share))

        steps = self._scales(share, 1.5, _FAR) * self._noise(share)
        for index, mode in enumerate(modes):
            steps[picks[0] == index] = mode.stretch(steps[picks[0] == index])
        beside = locs[picks[0]] + np.where(self._is_real, steps, 4 * np.tanh(steps / 4))

        # Most go among the modes, since in many dimensions only the right radius has a chance.
        unit, among = np.maximum(self._prior_spread, modes[0].sd), []
        for centre, part in ((self._prior_centre, 10), (locs.mean(axis=0), 3)):
            offsets = np.vstack([locs, self._prior_centre]) - centre
            reach = unit * np.sqrt(np.sum((offsets / unit) ** 2) / locs.size)
            among.append(
                centre + self._scales(part * share, 0.75, 1.6) * reach * self._noise(part * share)
            )

        mirrored = locs[picks[1]] * np.where(self._some_coordinates(share), -1, 1)
        redrawn = np.where(self._some_coordinates(share), self._from_prior(share), locs[picks[2]])
        return np.concatenate([beside, *among, mirrored, redrawn])

    def _some_coordinates(self, count: int) -> np.ndarray:
        """Masks over one coordinate (first half) or over whole sites (second half)."""
        rng, dim = self._rng, self._density.dim
        masks = np.arange(dim) == rng.integers(dim, size=(count, 1))
        sites = self._density.model.latents.values()
        for site in sites:
            chosen = rng.random((count - count // 2, 1)) < max(0.2, min(0.5, 2 / len(sites)))
            masks[count // 2 :, site.span] = chosen
        return masks
