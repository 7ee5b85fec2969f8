"""Test posteriors that know their exact answers.

Each factory returns an ordinary NumPyro model that takes no arguments. It also carries the
posterior's moments, mode masses and evidence, computed in closed form or by quadrature on first
use. The rest of the library never reads those answers.

Examples
--------
>>> model = two_component_mixture(weight=0.6, separation=3.2)
>>> model.mode_masses
array([0.6, 0.4])
"""

from ._base import ExactModel
from ._gaussian import (
    correlated_gaussian,
    gaussian_mixture,
    random_gaussian_mixture,
    two_component_mixture,
)
from ._standard import double_well, eggbox, eight_schools, funnel, gaussian_shells

__all__ = [
    "ExactModel",
    "correlated_gaussian",
    "double_well",
    "eggbox",
    "eight_schools",
    "funnel",
    "gaussian_mixture",
    "gaussian_shells",
    "random_gaussian_mixture",
    "two_component_mixture",
]
