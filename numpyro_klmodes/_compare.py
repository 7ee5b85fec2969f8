"""Several guides against one reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

from .adapters.inputs import generator_from
from .adapters.model import FlatModel
from .numerics.threads import exclusive
from .results.comparison import Comparison
from .results.verdicts import Tolerances
from .stages.auditor import Auditor, Options
from .stages.entries import as_comparison, fitted, named_entries, shared_model_params
from .stages.reference import target_for


@exclusive
def compare(
    rng_key: Any,
    model: Callable,
    guides: Sequence | Mapping[str, Any] = (AutoNormal, AutoDiagonalNormal),
    *,
    model_args: tuple = (),
    model_kwargs: Mapping | None = None,
    reference: Any = "nuts",
    var_names: str | Sequence[str] | None = None,
    derived: Callable[[dict], Mapping] | None = None,
    tolerances: Tolerances | Mapping | None = None,
    coords: Mapping | None = None,
    dims: Mapping | None = None,
    fold_relabellings: bool = True,
    progress_bar: bool = True,
) -> Comparison:
    """Fit the guides that need it, and audit them all against one reference.

    Parameters
    ----------
    guides
        A sequence, or a mapping from names, of guides to fit, `Fit`s or `(guide, params)` pairs.
        If the model has `numpyro.param` sites, all guides share the values fitted with the first.

    The other parameters are those of `audit`.
    """
    rng = generator_from(rng_key)
    entries = named_entries(guides)
    target = target_for(FlatModel(model, model_args, model_kwargs), reference)
    options = Options(var_names, derived, tolerances, coords, dims, fold_relabellings, progress_bar)
    shared: dict[str, Any] = {}
    if target.model.own_params:
        entries, target, shared = shared_model_params(entries, target, rng, options)
    auditor = Auditor(target, rng, reference, options)
    subjects, fits = zip(
        *(fitted(e, target, rng, options, shared) for e in entries.values()), strict=True
    )
    auditor.find_posterior(subjects)
    return as_comparison(entries, subjects, fits, auditor.reports(subjects))
