"""I fitted my NumPyro model with SVI; can I trust it?"""

import importlib
from types import ModuleType

from . import models
from .api import audit, compare, fit, nuts_reference, repair
from .guides.hierarchical import AutoHierarchical
from .guides.mixture import AutoGaussianMixture
from .results.comparison import Comparison
from .results.fit import Fit
from .results.reference import Reference, Searched
from .results.report import KL, Report
from .results.verdicts import Finding, Tolerances, Verdict
from .tables import mode_table, variance_table

__version__ = "0.6.0"
__all__ = [
    "KL",
    "AutoGaussianMixture",
    "AutoHierarchical",
    "Comparison",
    "Finding",
    "Fit",
    "Reference",
    "Report",
    "Searched",
    "Tolerances",
    "Verdict",
    "audit",
    "compare",
    "fit",
    "mode_table",
    "models",
    "nuts_reference",
    "repair",
    "variance_table",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("plots", "theory"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
