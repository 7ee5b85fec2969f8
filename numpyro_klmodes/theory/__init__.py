"""The exact mathematics of Gaussian fits to two teaching targets, in NumPy and SciPy.

The reverse divergence KL(q‖p) is the one SVI minimises: log Z = ELBO + KL(q‖p). The forward
divergence is KL(p‖q). The Rényi divergence D_α(q‖p) = log ∫ q^α p^(1−α) / (α − 1) is the reverse
KL at α = 1, and D_α/α tends to the forward KL as α → 0. Divergences are in nats.

The first target is the mixture p = w·N(a, 1) + (1 − w)·N(−a, 1), fitted by q = N(m, s²). Its
functions call w `weight`, in (0, 1), and a `separation`, at least 0. They call m `loc` and s
`scale`: these may be arrays, which broadcast together to the shape of the result.

The second is a correlated Gaussian, fitted by a product of independent Gaussians. Its covariance
`cov` is ``(dim, dim)``, or a variance in one dimension, and a fit is its variances, ``(dim,)``.

Examples
--------
>>> [round(optimum.kl, 3) for optimum in mixture_optima(0.6, 3.2)]
[0.509, 0.914, 1.019]
>>> reverse_mean_field([[1.0, 0.9], [0.9, 1.0]])
array([0.19, 0.19])
"""

from ._bounds import (
    FitBounds,
    component_forward_kl_bound,
    component_overlap,
    component_overlap_bound,
    moment_matched_kl_rate,
    reverse_fit_bounds,
)
from ._divergences import forward_kl, mixture_log_density, renyi_divergence, reverse_kl
from ._gaussian import (
    ellipse,
    forward_mean_field,
    gaussian_kl,
    gaussian_renyi,
    mean_field_kl,
    renyi_mean_field,
    reverse_mean_field,
)
from ._optima import (
    Optimum,
    critical_separation,
    forward_optimum,
    mixture_optima,
    onset_separation,
)
from ._profiles import Profile, forward_profile, reverse_profile

__all__ = [
    "FitBounds",
    "Optimum",
    "Profile",
    "component_forward_kl_bound",
    "component_overlap",
    "component_overlap_bound",
    "critical_separation",
    "ellipse",
    "forward_kl",
    "forward_mean_field",
    "forward_optimum",
    "forward_profile",
    "gaussian_kl",
    "gaussian_renyi",
    "mean_field_kl",
    "mixture_log_density",
    "mixture_optima",
    "moment_matched_kl_rate",
    "onset_separation",
    "renyi_divergence",
    "renyi_mean_field",
    "reverse_fit_bounds",
    "reverse_kl",
    "reverse_mean_field",
    "reverse_profile",
]
