"""SVI from many starts, run to convergence."""

from collections.abc import Callable, Mapping
from typing import Any

from numpyro.infer.autoguide import AutoNormal

from ..arguments import check_count
from ..effort import MAX_STARTS
from ..fitting.fits import fit_guide
from ..model.flat import FlatModel
from ..model.job import Job, exclusive, generator_from
from ..model.periodic import density_of
from ..results.fit import Fit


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
    _check_options(init, num_starts, divergence)
    density = density_of(FlatModel(model, model_args, model_kwargs))
    job = Job(density, rng, fold_relabellings, progress_bar)
    return fit_guide(job, guide, init, num_starts, divergence)[0]


def _check_options(init: Mapping | None, num_starts: int | None, divergence: Any) -> None:
    if num_starts is not None:
        check_count("num_starts", num_starts)
        if num_starts > MAX_STARTS:
            raise ValueError(f"num_starts is {num_starts:,}; the limit is {MAX_STARTS:,}.")
        if init is not None and num_starts > 1:
            raise ValueError("init gives one start, so leave num_starts out.")
    known = divergence in ("reverse", "forward", "ep") if isinstance(divergence, str) else False
    if not known and (isinstance(divergence, type) or not hasattr(divergence, "loss")):
        raise ValueError(
            "divergence must be 'reverse', 'forward', 'ep' or a NumPyro loss such as "
            f"RenyiELBO(0.5, 128), not {divergence!r}."
        )
    if known and divergence != "reverse" and num_starts is not None:
        raise ValueError(f"divergence={divergence!r} has no use for num_starts; leave it out.")
    if known and divergence == "forward" and init is not None:
        raise ValueError("divergence='forward' has no use for init; leave it out.")
