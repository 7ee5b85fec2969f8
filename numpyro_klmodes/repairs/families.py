"""The guide families that `repair` tries, simplest first."""

from .base import GuideFamily
from .gaussians import fitted_to_draws, full_rank, low_rank, mean_field, one_per_mode

_CORRELATED = {"optimization", "factorization"}

FAMILIES: tuple[GuideFamily, ...] = (
    GuideFamily("mean field", {"optimization"}, mean_field),
    GuideFamily("low rank", _CORRELATED, low_rank),
    GuideFamily("full rank", _CORRELATED, full_rank),
    GuideFamily("a Gaussian for each mode", _CORRELATED | {"modes"}, one_per_mode),
    GuideFamily("mixture fitted to the draws", _CORRELATED | {"modes", "shape"}, fitted_to_draws),
)
