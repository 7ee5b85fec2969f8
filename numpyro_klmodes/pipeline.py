"""The order of an audit: reference → guide draws → checks → sample on or stop → report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from . import checks
from .checks.base import REMEDIES, Judgement
from .checks.pairing import Pairing
from .effort import AUDIT_ROUNDS, Budget
from .explain.report import as_reference, as_report
from .guides.fitted import FittedGuide, OwnGuide
from .guides.layouts import GaussianLayout
from .guides.sampler import GuideDraws
from .model.density import Density
from .model.job import Job
from .model.predictions import Predictions
from .model.quantities import Quantities
from .reference import method_for
from .reference.posterior import Posterior, ReferenceMethod, Request
from .results.reference import Reference
from .results.report import Report
from .results.verdicts import Tolerances

_SCOUTING_DRAWS, _HINTS = 64, 8  # of each guide; and those of all that the search starts from


class Question(NamedTuple):
    """What the user wants judged, and how strictly."""

    var_names: str | Sequence[str] | None = None
    derived: Callable | None = None
    tolerances: Tolerances | Mapping | None = None
    coords: Mapping | None = None
    dims: Mapping | None = None
    predict_args: tuple | None = None
    predict_kwargs: Mapping | None = None

    def rows(self, density: Density, method: ReferenceMethod) -> Quantities:
        """The labels that came with a reference are those of the data, and not of new inputs."""
        coords, dims, predictions = method.coords, method.dims, None
        if self.predict_args is not None or self.predict_kwargs is not None:
            predictions = Predictions(density.model, self.predict_args, self.predict_kwargs)
            dims = {name: own for name, own in dims.items() if name in density.model.latents}
            coords = {dim: coords[dim] for own in dims.values() for dim in own if dim in coords}
        labels = self.coords or coords, self.dims or dims
        return Quantities(density, self.var_names, self.derived, *labels, predictions)


class RepairInputs(NamedTuple):
    """What a report keeps, so that `repair` can ask the same question of other guides."""

    question: Question
    layout: GaussianLayout | None  # of a Gaussian autoguide
    own: OwnGuide


class Audit:
    """Checks its arguments and starts compiling when made, before any slow work."""

    def __init__(
        self, job: Job, reference: Any, question: Question, remedies: Mapping[str, str] = REMEDIES
    ) -> None:
        self._remedies = remedies
        self._tolerances = Tolerances.of(question.tolerances)
        self._method = method_for(reference, job.density)
        self._quantities = rows = question.rows(job.density, self._method)
        if rows.predictions:  # with its own copy of the inputs, which the user may overwrite
            args, kwargs = rows.predictions.arguments
            question = question._replace(predict_args=args, predict_kwargs=kwargs)
        self.job, self._question, self._given = replace(job, question=rows), question, reference

    def run(self, guides: Sequence[FittedGuide]) -> list[Report]:
        return self.reports(guides, self._find_posterior(guides))

    def _find_posterior(self, guides: Sequence[FittedGuide]) -> Posterior:
        scouts = tuple(guide.draw(self.job.rng, _SCOUTING_DRAWS).z for guide in guides)
        request = Request(Budget.for_audit(self.job.density.dim), self._quantities.coordinates())
        for z in scouts:
            request = request.with_hints(z, max(_HINTS // len(guides), 2))
        return self._method.estimate(self.job, request._replace(guide_draws=scouts))

    def reports(self, guides: Sequence[FittedGuide], posterior: Posterior) -> list[Report]:
        """One for each guide, all against the most precise posterior that any of them needed."""
        results = []
        for guide in guides:
            results.append(self._decide(guide, posterior))
            posterior = results[-1][0].posterior
        results = [
            result if result[0].posterior is posterior else self.judge(guide.draw, posterior)
            for guide, result in zip(guides, results, strict=True)
        ]
        reference = self._reference(results[-1][0])
        return [
            as_report(self.job, guide, *result, reference, self._origin(guide), self._remedies)
            for guide, result in zip(guides, results, strict=True)
        ]

    def _decide(self, guide: FittedGuide, posterior: Posterior) -> tuple[Pairing, Judgement]:
        """Judge, and sample on while that could settle an open verdict."""
        pair, judgement = self.judge(guide.draw, posterior)
        for _ in range(AUDIT_ROUNDS - 1):
            if pair.posterior.problems or not judgement.more_draws_could_decide:
                break
            if (finer := pair.posterior.method.sample_on(self.job, pair.posterior)) is None:
                break
            pair, judgement = self.judge(guide.draw, finer)
        return pair, judgement

    def judge(
        self, draw: Callable[..., GuideDraws], posterior: Posterior
    ) -> tuple[Pairing, Judgement]:
        """Run the checks once, on `draw(rng, count)`."""
        draws = draw(self.job.rng, posterior.budget.guide_draws(len(posterior.z)))
        pair = Pairing(
            draws, posterior, self._quantities, self._tolerances, self.job.rng, self.job.progress
        )
        return pair, checks.judge(pair)

    def _reference(self, pair: Pairing) -> Reference:
        posterior = pair.posterior
        if isinstance(self._given, Reference) and self._given._posterior is posterior:
            return self._given
        values = pair.values["reference"]
        if posterior.symmetry:  # the pairing has a mixture's components in the guide's order
            values = pair.quantities(posterior.values)
        return as_reference(posterior, pair.quantities, values)

    def _origin(self, guide: FittedGuide) -> RepairInputs:
        return RepairInputs(self._question, guide.sampler.layout, guide.kept())
