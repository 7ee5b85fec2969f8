"""From a guide, class or factory to a `Fit`."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpyro.infer.autoguide import AutoGuide

from .. import effort
from ..compat.autoguides import use_forward_mode
from ..gaussian.moments import moments_of
from ..guides.fitted import FittedGuide, mark_divergence
from ..guides.flat import FlatGuide
from ..guides.sampler import set_up
from ..model.density import Density
from ..model.flat import FlatModel
from ..model.inputs import in_user_precision
from ..model.job import Job
from ..model.walls import breaks_down
from ..reference.problems import CUT_OFF
from ..results.fit import Fit
from ..results.labels import Labels
from .fitter import Fitter, Solution
from .forward import fit_forward
from .propagation import fit_by_propagation
from .reverse import fit_by_svi


def _built(guide: Any, density: Density) -> FlatGuide:
    """The guide, made from the model if it is a class or a factory."""
    model = density.model
    made = _is_factory(guide, model)
    instance = guide(model.continuous) if made else guide
    if made and isinstance(instance, AutoGuide) and model.forward_mode:
        use_forward_mode(instance)
    return set_up(instance, density)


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
    job: Job,
    guide: Any,
    init: Mapping | None = None,
    num_starts: int | None = None,
    divergence: Any = "reverse",
) -> tuple[Fit, FittedGuide]:
    fitter = Fitter(job, _built(guide, job.density))
    name = divergence if isinstance(divergence, str) else type(divergence).__name__
    if name == "forward":
        solutions = [fit_forward(fitter)]
    elif name == "ep":
        solutions = [fit_by_propagation(fitter, init)]
    else:
        solutions = fit_by_svi(fitter, init, num_starts, None if name == "reverse" else divergence)
    if _is_at_a_breakdown(fitter, solutions[0]):
        warnings.warn(f"The fit is not converged, because {CUT_OFF}.", stacklevel=4)
        solutions = [replace(solution, converged=False) for solution in solutions]
    fit = as_fit(fitter.flat, solutions, name)
    return fit, FittedGuide(fitter.sampler, fit.params, name)


def _is_at_a_breakdown(fitter: Fitter, solution: Solution) -> bool:
    density, rng = fitter.job.density, np.random.default_rng(0)
    z = fitter.sampler.draw(rng, solution.params, effort.PROBES(density)).z
    z = z[np.isfinite(density.log_density(z))]
    return len(z) > 1 and breaks_down(density, z, moments_of(z, correlated=False))


def as_fit(flat: FlatGuide, solutions: list[Solution], divergence: str) -> Fit:
    labels = Labels()
    for name, shape in flat.model.shapes.items():
        labels.add(name, shape)
    means = {n: np.array([s.means[n] for s in solutions]) for n in flat.model.latents}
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
            in_user_precision(solution.params),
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
