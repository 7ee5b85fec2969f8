"""Rising curves that give single coordinates their skew and their tails."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special, stats

from ..effort import MAX_MARGINS
from ..gaussian.coordinates import Image
from ..montecarlo import effective_size
from .centring import solve_each
from .hinges import hinges, namespace, places_of, with_columns

_KNOTS, _WIDTH = np.array([-3.2, -2.3, -1.4, -0.5, 0.5, 1.4, 2.3, 3.2]), 0.3  # in sds
_LEVELS = 41  # quantiles that are matched
_TAIL_DRAWS = 4.0  # effective ones, beyond the last of them
_LEAST_KL, _LEAST_EVIDENCE = (
    0.002,
    12.0,
)  # of a margin that is worth a curve; and that times the ESS
_GRID, _NEWTON_STEPS = np.linspace(-4, 4, 17), 3  # for the inverse


def _pieces(white: Any) -> tuple[Any, Any, Any]:
    """Functions that each rise between two knots, with their first and second derivatives."""
    xp, (values, slopes) = namespace(white), hinges(white, _KNOTS, _WIDTH)
    line, zero = white[..., None], xp.zeros_like(white[..., None])

    def between(first: Any, rest: Any) -> Any:
        return xp.concat([first, rest], axis=-1) - xp.concat([rest, zero], axis=-1)

    bends = slopes * (1 - slopes) / _WIDTH
    return between(line, values), between(zero + 1, slopes), between(zero, bends)


class Margins(NamedTuple):
    columns: Any
    places: Any
    offsets: Any
    slopes: Any  # (column, piece), all positive

    def _curves(self, white: Any) -> list:
        xp = namespace(white)
        value, *derivatives = (xp.sum(each * self.slopes, axis=-1) for each in _pieces(white))
        return [self.offsets + value, *derivatives]

    def image(self, white: Any) -> Image:
        xp, (value, slope, bend) = namespace(white), self._curves(white[..., self.columns])

        def pull_back(gradient: Any) -> Any:
            return with_columns(
                gradient, self.places, gradient[..., self.columns] * slope + bend / slope
            )

        return Image(
            with_columns(white, self.places, value), xp.sum(xp.log(slope), axis=-1), pull_back
        )

    def whiten(self, z: Any) -> Any:
        xp, goal = namespace(z), z[..., self.columns]
        nodes = self._curves(xp.asarray(_GRID)[:, None] + 0 * self.offsets)[0].T
        shares = (goal[..., None] - nodes[:, :-1]) / (nodes[:, 1:] - nodes[:, :-1])
        white = _GRID[0] + (_GRID[1] - _GRID[0]) * xp.sum(xp.clip(shares, 0, 1), axis=-1)
        for _ in range(_NEWTON_STEPS):
            value, slope, _ = self._curves(white)
            white = white + (goal - value) / slope
        return with_columns(z, self.places, white)

    def as_argument(self) -> Self:
        return self

    @classmethod
    def fitted(cls, z: np.ndarray, among: np.ndarray, *, standard: bool = False) -> Self | None:
        """For the columns `among` that are clearly not normal, or not `standard` normal."""
        if not len(among):
            return None
        ess = effective_size(z[:, among].T)
        reach = -special.ndtri(np.clip(_TAIL_DRAWS / np.median(ess), 2e-4, 0.03))
        white = np.linspace(-reach, reach, _LEVELS)
        levels, bell = special.ndtr(white), stats.norm.pdf(white)
        quantiles, mass = np.quantile(z[:, among], levels, axis=0).T, bell / bell.sum()
        centred = quantiles - (quantiles @ mass)[:, None]
        unit = (centred @ (mass * white) / (mass @ white**2)).clip(1e-300)[:, None]
        gaps = ((quantiles if standard else centred / unit) - white) ** 2 @ mass / 2
        gaps *= gaps > np.maximum(_LEAST_KL, _LEAST_EVIDENCE / ess)
        chosen = np.sort(np.argsort(-gaps)[: min(np.count_nonzero(gaps), MAX_MARGINS)])
        if not len(chosen):
            return None
        columns, quantiles, ess, (values, shares, _) = (
            among[chosen],
            quantiles[chosen],
            ess[chosen],
            _pieces(white),
        )
        rough = (
            np.maximum(np.gradient(quantiles, white, axis=1), 1e-6 * unit[chosen])
            @ shares
            / shares.sum(axis=0)
        )
        # Past the draws a long tail may end in a cliff, so it is not drawn out in full.
        rough[:, [0, -1]] = np.sqrt(rough * np.minimum(rough, np.median(rough, axis=1)[:, None]))[
            :, [0, -1]
        ]
        weights = bell**2 / (levels * (1 - levels)) / (rough @ shares.T) ** 2
        design = np.column_stack([np.ones(_LEVELS), values])
        # The rough slopes steady the outermost pieces, which few quantiles reach.
        prior = np.column_stack([np.zeros(len(rough)), 2 / ess[:, None] * _LEVELS / rough**2])
        grams = np.einsum("cl,li,lj->cij", weights, design, design)
        grams += prior[:, :, None] * np.eye(design.shape[1])
        moments = weights * quantiles @ design + prior * np.pad(rough, ((0, 0), (1, 0)))
        slopes = np.maximum(solve_each(grams, moments[..., None])[:, 1:, 0], rough / 5)
        offsets = np.sum(weights * (quantiles - slopes @ values.T), axis=1) / weights.sum(axis=1)
        return cls(*places_of(columns, z.shape[1]), offsets, slopes)
