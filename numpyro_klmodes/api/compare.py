"""Several guides against one reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

from ..model.flat import FlatModel
from ..model.job import Job, exclusive, generator_from
from ..pipeline import Audit, Question
from ..reference.stored import density_for
from ..results.comparison import Comparison
from ..results.verdicts import Tolerances
from .entries import as_comparison, fitted, named_entries, with_shared_params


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
    rng, entries = generator_from(rng_key), named_entries(guides)
    density = density_for(FlatModel(model, model_args, model_kwargs), reference)
    job, shared = Job(density, rng, fold_relabellings, progress_bar), dict[str, Any]()
    if density.model.own_params:
        job, entries, shared = with_shared_params(job, entries)
    steps = Audit(job, reference, Question(var_names, derived, tolerances, coords, dims))
    fits, ready = zip(*(fitted(job, entry, shared) for entry in entries.values()), strict=True)
    return as_comparison(entries, ready, fits, steps.run(ready))
