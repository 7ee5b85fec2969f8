"""The posterior, with its modes in their true proportions."""

from collections.abc import Callable, Mapping
from typing import Any

from ..arguments import check_count
from ..effort import MAX_DRAWS, TARGET_ESS, Budget
from ..explain.report import as_reference
from ..guides.fitted import checked_params
from ..model.flat import FlatModel
from ..model.job import Job, exclusive, generator_from
from ..model.periodic import density_of
from ..model.quantities import Quantities
from ..reference import method_for
from ..reference.posterior import Request
from ..results.reference import Reference


@exclusive
def nuts_reference(
    rng_key: Any,
    model: Callable,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping | None = None,
    params: Any = None,
    target_ess: int = TARGET_ESS,
    max_draws: int = MAX_DRAWS,
    max_gradients: int | None = None,
    coords: Mapping | None = None,
    dims: Mapping | None = None,
    fold_relabellings: bool = True,
    progress_bar: bool = True,
) -> Reference:
    """Find the modes, run NUTS in each, and weight them by their mass.

    Parameters
    ----------
    rng_key, model, model_args, model_kwargs, coords, dims, fold_relabellings, progress_bar
        As for `audit`.
    params
        Values for the model's own `numpyro.param` sites; by default, their initial values.
    target_ess
        Sampling stops once every latent scalar and its squared deviations reach this ESS.
    max_draws, max_gradients
        The budget. By default 4,000,000 gradients, falling to 600,000 for costly models. If it
        runs out with the draws still poor, `reliable` is false and `problems` says why.
    """
    rng = generator_from(rng_key)
    check_count("target_ess", target_ess, 100)
    check_count("max_draws", max_draws, 400)
    if max_gradients is not None:
        check_count("max_gradients", max_gradients)
    fixed = None if params is None else checked_params(params)
    density = density_of(FlatModel(model, model_args, model_kwargs, fixed))
    method, quantities = method_for("nuts", density), Quantities(density, coords=coords, dims=dims)
    request = Request(Budget(target_ess, max_draws, max_gradients or 0))
    posterior = method.estimate(Job(density, rng, fold_relabellings, progress_bar), request)
    return as_reference(posterior, quantities, quantities(posterior.values))
