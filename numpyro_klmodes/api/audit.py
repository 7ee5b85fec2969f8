"""Can this fitted guide be trusted?"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..guides.fitted import FittedGuide, checked_params, without_shared_scale
from ..guides.particles import with_particles
from ..model.flat import FlatModel
from ..model.job import Job, exclusive, generator_from
from ..pipeline import Audit, Question
from ..reference.stored import density_for
from ..results.fit import Fit
from ..results.report import Report
from ..results.verdicts import Tolerances


@exclusive
def audit(
    rng_key: Any,
    model: Callable,
    guide: Callable,
    params: Any,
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
) -> Report:
    """Hold a fitted guide against the posterior, and say whether it can be trusted.

    Parameters
    ----------
    rng_key
        A JAX key. The same key gives the same report.
    model, guide
        As passed to `SVI`. Neither is changed.
    params
        The `SVIRunResult`, its `params`, a `Fit`, or the result of a SteinVI run.
    model_args, model_kwargs
        The arguments that `svi.run` passed on to the model.
    reference
        "nuts"; "local", which uses no MCMC; the `Reference` of an earlier call; or your own run
        as an `MCMC`, `DataTree`, `InferenceData` or dict of draws, which is checked first.
    var_names
        The sites and derived quantities to report on. The verdict covers only these.
    derived
        Maps one draw, a dict by site, to a dict of further quantities to check.
    tolerances
        `Tolerances`, or a dict of the limits to change.
    coords, dims
        Labels, as in ArviZ. Dims default to the names of plates.
    fold_relabellings
        Whether relabelled copies of a mixture's components count as one mode.
    progress_bar
        Whether stages that take over a second show a bar.
    """
    rng = generator_from(rng_key)
    divergence, result = params.divergence if isinstance(params, Fit) else None, params
    params = checked_params(result)
    flat = FlatModel(model, model_args, model_kwargs, fixed=params)
    flat, guide = without_shared_scale(flat, with_particles(guide, flat, result), params)
    job = Job(density_for(flat, reference), rng, fold_relabellings, progress_bar)
    steps = Audit(job, reference, Question(var_names, derived, tolerances, coords, dims))
    return steps.run([FittedGuide.of(guide, params, job.density, divergence)])[0]
