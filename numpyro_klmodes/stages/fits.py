"""From a guide, class or factory to a `Fit`."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpyro.infer.autoguide import AutoGuide

from ..adapters.guide import FlatGuide
from ..adapters.inputs import check_count
from ..adapters.model import FlatModel
from ..fitting.draws import GuideSampler, set_up
from ..fitting.forward import fit_forward
from ..fitting.propagation import fit_by_propagation
from ..fitting.solutions import Fitter, Solution
from ..fitting.svi import elbo_loss
from ..numerics.mixture import moments_of
from ..posterior.target import Target
from ..posterior.walls import BREAKDOWN, breaks_down
from ..render.arviz import Labels
from ..results.fit import Fit
from .subject import mark_divergence

MAX_STARTS = 1024
_GAUSSIAN_STARTS, _OTHER_STARTS = 32, 8


def check_fit_options(init: Mapping | None, num_starts: int | None, divergence: Any) -> None:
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


def built_guide(guide: Any, target: Target) -> FlatGuide:
    """The guide, made from the model if it is a class or a factory."""
    model = target.model
    made = _is_factory(guide, model)
    instance = guide(model.continuous) if made else guide
    if made and isinstance(instance, AutoGuide):
        instance._forward_mode_differentiation |= model.forward_mode
    return set_up(instance, target)


def _is_factory(guide: Any, model: FlatModel) -> bool:
    if isinstance(getattr(guide, "func", guide), type):
        return True
    if isinstance(guide, AutoGuide) or not callable(guide):
        return False
    # A guide function and a factory can both take one argument: only a factory returns a guide.
    try:
        inspect.signature(guide).bind(model.model)
        return callable(guide(model.continuous))
    except Exception:
        return False


def fit_guide(
    guide: Any,
    target: Target,
    rng: np.random.Generator,
    *,
    init: Mapping | None = None,
    num_starts: int | None = None,
    divergence: Any = "reverse",
    fold: bool,
    progress_bar: bool,
) -> tuple[Fit, GuideSampler]:
    fitter = Fitter(built_guide(guide, target), target, rng, progress_bar)
    name = divergence if isinstance(divergence, str) else type(divergence).__name__
    if name == "forward":
        solutions = [fit_forward(fitter, fold)]
    elif name == "ep":
        solutions = [fit_by_propagation(fitter, init)]
    else:
        solutions = _fit_by_svi(
            fitter, init, num_starts, None if name == "reverse" else divergence, fold
        )
    if _is_at_a_breakdown(fitter, solutions[0]):
        warnings.warn(f"The fit is not converged, because {BREAKDOWN}.", stacklevel=4)
        solutions = [replace(solution, converged=False) for solution in solutions]
    return as_fit(fitter.flat, target, solutions, name), fitter.sampler


def _is_at_a_breakdown(fitter: Fitter, solution: Solution) -> bool:
    target, rng = fitter.target, np.random.default_rng(0)
    z = fitter.sampler.draw(rng, solution.params, target.affordable(3e7, 32, 512)).z
    z = z[np.isfinite(target.log_density(z))]
    return len(z) > 1 and breaks_down(target, z, moments_of(z, dense=False), rng)


def _fit_by_svi(
    fitter: Fitter, init: Mapping | None, num_starts: int | None, loss: Any, fold: bool
) -> list[Solution]:
    """`loss` is None for the ELBO."""
    gaussian = loss is None and fitter.sampler.layout and not fitter.target.model.own_params
    default = _GAUSSIAN_STARTS if gaussian else _OTHER_STARTS
    count = 1 if init is not None else num_starts or default
    runner = fitter.runner(
        loss or elbo_loss(fitter.flat, fitter.target, 4 if gaussian else 8), count
    )
    # After SVI, which takes longest to compile.
    fitter.target.start_compiling(
        "prior_program", "gradient_program", "constrain_program", "density_program"
    )
    # Only then does the Gaussian optimiser solve the same problem as SVI.
    gaussian = gaussian and fitter.sampler.shares_coordinates(fitter.rng)
    z, symmetry = fitter.starts(count, init, fold)
    if gaussian:
        return fitter.gaussian_solutions(runner, z, symmetry)
    return fitter.svi_solutions(runner, fitter.params_at(z), symmetry, loss is None)


def as_fit(flat: FlatGuide, target: Target, solutions: list[Solution], divergence: str) -> Fit:
    labels = Labels(None, None)
    for name, site in target.model.latents.items():
        labels.add(name, site.shape)
    means = {n: np.array([s.means[n] for s in solutions]) for n in target.model.latents}
    scalars = np.hstack([value.reshape(len(solutions), -1) for value in means.values()])
    summary = pd.DataFrame(
        [(s.elbo.value, s.elbo.se, s.starts, s.converged) for s in solutions],
        columns=["elbo", "elbo_se", "starts", "converged"],
    )
    optima = pd.concat([summary, pd.DataFrame(scalars, columns=labels.of_all(means))], axis=1)
    optima = optima.rename_axis("optimum")
    fits = tuple(
        Fit(
            flat.guide,
            flat.in_user_precision(solution.params),
            solution.elbo.value,
            solution.elbo.se,
            solution.losses,
            solution.converged,
            optima.iloc[[index]],
            divergence,
        )
        for index, solution in enumerate(solutions)
    )
    mark_divergence(flat.guide, divergence, [fit.params for fit in fits])
    return replace(fits[0], optima=optima, _solutions=fits)
