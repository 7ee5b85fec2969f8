"""SVI from many starts, run to convergence."""

from collections.abc import Callable, Mapping
from typing import Any

from numpyro.infer.autoguide import AutoNormal

from .adapters.inputs import generator_from
from .adapters.model import FlatModel
from .numerics.threads import exclusive
from .posterior.periodic import target_of
from .results.fit import Fit
from .stages.fits import check_fit_options, fit_guide


@exclusive
def fit(
    rng_key: Any,
    model: Callable,
    guide: Any = AutoNormal,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping | None = None,
    init: Mapping | None = None,
    num_starts: int | None = None,
    divergence: Any = "reverse",
    fold_relabellings: bool = True,
    progress_bar: bool = True,
) -> Fit:
    """Fit a guide from many starts, and return the best optimum with a table of all of them.

    Parameters
    ----------
    rng_key, model, model_args, model_kwargs, fold_relabellings, progress_bar
        As for `audit`.
    guide
        An autoguide class, a function from the model to a guide, or a guide, which is left
        unchanged.
    init
        One start, as constrained values by site.
    num_starts
        By default 32 for a Gaussian autoguide and 8 for any other guide.
    divergence
        "reverse" maximises the ELBO. "forward" maximises log q over a NUTS reference. "ep" is
        expectation propagation, for Gaussian autoguides. A NumPyro loss is used as it is.
    """
    rng = generator_from(rng_key)
    check_fit_options(init, num_starts, divergence)
    target = target_of(FlatModel(model, model_args, model_kwargs))
    return fit_guide(
        guide,
        target,
        rng,
        init=init,
        num_starts=num_starts,
        divergence=divergence,
        fold=fold_relabellings,
        progress_bar=progress_bar,
    )[0]
