"""The five verbs. Each checks its arguments, and hands the work to the layers below."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpyro.infer.autoguide import AutoDiagonalNormal, AutoNormal

from .arguments import check_count
from .checks.base import REMEDIES, REMEDIES_AFTER_REPAIR
from .effort import MAX_DRAWS, MAX_STARTS, TARGET_ESS, Budget
from .explain.report import as_reference
from .fitting.entries import as_comparison, fitted, named_entries, with_shared_params
from .fitting.fits import fit_guide
from .guides.fitted import FittedGuide, as_stein_mixture, checked_params, without_shared_scale
from .model.flat import FlatModel
from .model.job import Job, generator_from, one_at_a_time
from .model.periodic import density_of
from .model.quantities import Quantities
from .pipeline import Audit, Question
from .reference import method_for
from .reference.posterior import Request
from .reference.stored import density_for
from .repairs.search import find_repair
from .results.comparison import Comparison
from .results.fit import Fit
from .results.reference import Reference
from .results.report import Report
from .results.verdicts import Tolerances


@one_at_a_time
def audit(
    rng_key: Any,
    model: Callable,
    guide: Callable,
    params: Any,
    *,
    model_args: tuple = (),
    model_kwargs: Mapping | None = None,
    predict_args: tuple | None = None,
    predict_kwargs: Mapping | None = None,
    reference: Any = "auto",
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
    predict_args, predict_kwargs
        New inputs, as `Predictive` takes them. The rows are then the model's deterministic and
        sampled outputs there, and the verdict covers only those and any `var_names`.
    reference
        "auto", which picks among "nuts", "hmc" for large models, and "local", which uses no MCMC;
        one of those; the `Reference` of an earlier call; or your own run
        as an `MCMC`, `DataTree`, `InferenceData` or dict of draws, which is checked first.
    var_names
        The sites and derived quantities to report on. The verdict covers only these. By default,
        all that the data identify.
    derived
        Maps one draw, a dict by site, to a dict of further quantities to check.
    tolerances
        `Tolerances`, or a dict of the limits to change.
    coords, dims
        Labels, as in ArviZ. Dims default to the names of plates.
    fold_relabellings
        Whether copies that only rename components, factors or hidden units count as one mode.
    progress_bar
        Whether stages that take over a second show a bar.
    """
    rng = generator_from(rng_key)
    divergence, result = params.divergence if isinstance(params, Fit) else None, params
    params = checked_params(result)
    flat = FlatModel(model, model_args, model_kwargs, fixed=params)
    guide = as_stein_mixture(guide, flat, result)  # only if the result is SteinVI's
    flat, guide = without_shared_scale(flat, guide, params)  # such as 1/N on both
    density = density_for(flat, reference)  # compiled anew, unless the reference has done it
    job = Job(density, rng, fold_relabellings, progress_bar)
    question = Question(var_names, derived, tolerances, coords, dims, predict_args, predict_kwargs)
    steps = Audit(job, reference, question)
    return steps.run([FittedGuide.of(guide, params, job.density, divergence)])[0]


@one_at_a_time
def compare(
    rng_key: Any,
    model: Callable,
    guides: Sequence | Mapping[str, Any] = (AutoNormal, AutoDiagonalNormal),
    *,
    model_args: tuple = (),
    model_kwargs: Mapping | None = None,
    predict_args: tuple | None = None,
    predict_kwargs: Mapping | None = None,
    reference: Any = "auto",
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
    question = Question(var_names, derived, tolerances, coords, dims, predict_args, predict_kwargs)
    steps = Audit(job, reference, question)
    fits, ready = zip(*(fitted(job, entry, shared) for entry in entries.values()), strict=True)
    return as_comparison(entries, ready, fits, steps.run(ready))


@one_at_a_time
def repair(
    rng_key: Any, report: Report, *, keep_family: bool = False, progress_bar: bool = True
) -> Fit:
    """Find the simplest guide that passes the audit, reusing the report's reference.

    It tries the same family converged, a low-rank and a full Gaussian, `AutoHierarchical`, and then
    maps and mixtures fitted to the reference's draws. It goes on while the verdict is not
    "trustworthy", or while KL is over 0.05 and still falling. If the audit was about predictions or
    other chosen rows, only those count, and the last resort is an ensemble of the draws. An
    amortised guide is first trained further as it is; a finding says so if its encoder is given up.

    Parameters
    ----------
    keep_family
        Whether only to train your own guide further, on the ELBO.

    Returns
    -------
    Fit
        Its `.report` is the audit of the new guide against fresh reference draws, under the
        options of the first. If nothing passes, it is the closest guide, and says how close.
    """
    rng = generator_from(rng_key)
    if not isinstance(report, Report):
        raise TypeError(
            f"report must be a Report from audit, or one item of a Comparison, not a "
            f"{type(report).__name__}."
        )
    posterior, origin = report.reference._posterior, report._origin
    if posterior.fatal:
        raise ValueError(f"No guide can be shown right, because {posterior.fatal}.")
    if posterior.density.model.traced_again().density_id != posterior.density_id:
        raise ValueError(
            "report is stale: the model, or data that it closes over, changed after the audit. "
            "Audit the guide again."
        )
    job = Job(posterior.density, rng, progress_bar=progress_bar)
    steps = Audit(
        job, report.reference, origin.question, REMEDIES if keep_family else REMEDIES_AFTER_REPAIR
    )
    return find_repair(steps, posterior, origin, keep_family)


@one_at_a_time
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


@one_at_a_time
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
    job = Job(density, rng, fold_relabellings, progress_bar, quantities)
    posterior = method.estimate(job, request)
    return as_reference(posterior, quantities, quantities(posterior.values))
