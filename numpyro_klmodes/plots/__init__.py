"""Figures of reports, comparisons, fits and references, drawn with matplotlib.

`overview` is what every result's ``plot()`` draws. The other functions are its panels: each draws
on `ax`, or on a new figure, and returns its axes. Those that take a `Report` take a `Comparison`
too, and then draw every guide. `var_names` holds sites, or row labels such as ``"beta[0]"``, and
is all rows by default. `legend` is whether to name the guides and the posterior.
"""

try:
    import matplotlib.pyplot  # noqa: F401
except ImportError as error:
    raise ImportError(
        "Plots need matplotlib. Install it with: pip install 'numpyro-klmodes[plots]'",
        name="matplotlib",
    ) from error

from ._bars import kl_causes, mode_masses
from ._draws import marginals, pair
from ._fits import losses, optima
from ._overview import overview
from ._predictions import predictions
from ._rows import mean_shifts, sd_ratios

__all__ = [
    "kl_causes",
    "losses",
    "marginals",
    "mean_shifts",
    "mode_masses",
    "optima",
    "overview",
    "pair",
    "predictions",
    "sd_ratios",
]
