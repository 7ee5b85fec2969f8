"""The guide families that `repair` tries, simplest first."""

from .base import GuideFamily
from .ensembles import ensemble
from .gaussians import fitted_to_draws, full_rank, low_rank, mean_field, mixtures, one_per_mode
from .hierarchies import hierarchical
from .products import product
from .strands import following_strands
from .transports import transported, transported_mixtures

_CORRELATED = {"optimization", "factorization"}
_EVERYTHING = _CORRELATED | {"modes", "shape"}

# Over thousands of latents, each of the others would take minutes to fail.
LARGE_FAMILIES = (GuideFamily("strands", _CORRELATED | {"shape"}, following_strands),)

FAMILIES: tuple[GuideFamily, ...] = (
    GuideFamily("mean field", {"optimization"}, mean_field),
    GuideFamily("low rank", _CORRELATED, low_rank),
    GuideFamily("full rank", _CORRELATED, full_rank),
    GuideFamily("a Gaussian for each mode", _CORRELATED | {"modes"}, one_per_mode),
    GuideFamily("product of units", _CORRELATED | {"modes"}, product),
    GuideFamily("hierarchical", _CORRELATED | {"shape"}, hierarchical),
    GuideFamily("Gaussians fitted to the draws", _EVERYTHING, fitted_to_draws),
    GuideFamily("transport", _CORRELATED | {"shape"}, transported),
    GuideFamily("mixture fitted to the draws", _EVERYTHING, mixtures),
    GuideFamily("transport of a mixture", _EVERYTHING, transported_mixtures),
    GuideFamily("ensemble of the draws", _EVERYTHING, ensemble),
)
