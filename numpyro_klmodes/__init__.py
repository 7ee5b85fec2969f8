"""I fitted my NumPyro model with SVI; can I trust it?"""

import importlib
from types import ModuleType

from . import models
from ._audit import audit
from ._compare import compare
from ._fit import fit
from ._nuts_reference import nuts_reference
from ._repair import repair
from ._tables import mode_table, variance_table
from .fitting.mixture_guide import AutoGaussianMixture
from .results.comparison import Comparison
from .results.fit import Fit
from .results.reference import Reference
from .results.report import KL, Report
from .results.verdicts import Finding, Tolerances, Verdict

__version__ = "0.3.0"
__all__ = [
    "KL",
    "AutoGaussianMixture",
    "Comparison",
    "Finding",
    "Fit",
    "Reference",
    "Report",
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
