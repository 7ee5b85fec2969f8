"""Gaussians of any size: their algebra, and their fit to a density or to draws.

How a covariance is stored is known only inside this package.
"""

from .storage import Gaussian, from_factors, from_root, independent

__all__ = ["Gaussian", "from_factors", "from_root", "independent"]
