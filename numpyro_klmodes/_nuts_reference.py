"""The posterior, with its modes in their true proportions."""

from collections.abc import Callable, Mapping
from typing import Any

from .adapters.guide import checked_params
from .adapters.inputs import check_count, generator_from
from .adapters.model import FlatModel
from .numerics.threads import exclusive
from .posterior.estimate import estimate_posterior, start_compiling
from .posterior.periodic import target_of
from .posterior.pooled import MAX_DRAWS, TARGET_ESS, Budget
from .results.reference import Reference
from .stages.quantities import Quantities
from .stages.reference import as_reference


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
    target = target_of(FlatModel(model, model_args, model_kwargs, fixed))
    start_compiling(target)
    quantities = Quantities(target, coords=coords, dims=dims)
    budget = Budget(target_ess, max_draws, max_gradients)
    posterior = estimate_posterior(
        target, rng, budget, fold=fold_relabellings, progress_bar=progress_bar
    )
    return as_reference(posterior, quantities, quantities(posterior.values))
