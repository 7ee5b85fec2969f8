"""Audits guides against one posterior, sampling on while a verdict is undecided."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..adapters.guide import POINT_MASS
from ..diagnostics.findings import Evidence, find
from ..diagnostics.modes import captured_mode, missed_mass
from ..diagnostics.verdict import public_rows
from ..fitting.draws import GuideDraws, log_weights
from ..numerics.chains import NUM_CHAINS
from ..numerics.importance import khat_limit
from ..posterior.estimate import refine
from ..posterior.pooled import Posterior
from ..posterior.target import Target
from ..results.reference import Reference
from ..results.report import Report
from ..results.verdicts import Finding, Tolerances, Verdict
from .caveats import as_cut_off, as_improper, as_local
from .explain import explain
from .measure import Measurement, measure
from .mix_ups import find_mix_up, lost_bounds, order_note, support_remedy
from .quantities import Quantities, by_chain
from .reference import ReferenceSource, as_reference
from .subject import Subject

_GUIDE_DRAWS_PER_ESS = 2.5
_MAX_ROUNDS = 4


@dataclass(frozen=True)
class Options:
    var_names: str | Sequence[str] | None
    derived: Callable | None
    tolerances: Any
    coords: Mapping | None
    dims: Mapping | None
    fold_relabellings: bool
    progress_bar: bool


class Auditor:
    """Checks its arguments when made; `find_posterior` must come before `reports`."""

    posterior: Posterior

    def __init__(
        self, target: Target, rng: np.random.Generator, reference: Any, options: Options
    ) -> None:
        self.target, self.rng, self.options = target, rng, options
        self._tolerances = Tolerances.of(options.tolerances)
        self._given = reference if isinstance(reference, Reference) else None
        self._source = ReferenceSource(
            reference, target, fold=options.fold_relabellings, progress_bar=options.progress_bar
        )
        self._quantities = Quantities(
            target,
            var_names=options.var_names,
            derived=options.derived,
            coords=options.coords or self._source.coords,
            dims=options.dims or self._source.dims,
        )

    def find_posterior(self, subjects: Sequence[Subject]) -> None:
        hints = [subject.sampler.draw(self.rng, subject.params, 64).z for subject in subjects]
        self.posterior = self._source.posterior(self.rng, hints, self._quantities.coordinates())

    def against(self, posterior: Posterior) -> "Auditor":
        other = copy.copy(self)
        other.posterior = posterior
        return other

    @property
    def guide_draw_count(self) -> int:
        budget = self.posterior.budget
        count = max(
            len(self.posterior.z), min(int(_GUIDE_DRAWS_PER_ESS * budget.ess), budget.draws)
        )
        return count // NUM_CHAINS * NUM_CHAINS

    def measure(self, draws: GuideDraws, weights: np.ndarray) -> Measurement:
        return measure(draws, weights, self.posterior, self._quantities, self._tolerances, self.rng)

    def _measure(self, subject: Subject) -> tuple[GuideDraws, np.ndarray, Measurement]:
        for round_ in range(_MAX_ROUNDS):
            posterior = self.posterior
            draws = subject.sampler.draw(self.rng, subject.params, self.guide_draw_count)
            weights = log_weights(self.target, draws)
            measurement = self.measure(draws, weights)
            stuck = posterior.problems or posterior.exhausted or round_ == _MAX_ROUNDS - 1
            if stuck or not measurement.judgement.more_draws_could_decide:
                break
            self.posterior = refine(posterior, self.target, self.rng, self.options.progress_bar)
        return draws, weights, measurement

    def reports(self, subjects: Sequence[Subject]) -> list[Report]:
        """One report for each subject, all sharing the final reference."""
        first = [(self._measure(subject), self.posterior) for subject in subjects]
        measured = [
            result if posterior is self.posterior else self._measure(subject)
            for subject, (result, posterior) in zip(subjects, first, strict=True)
        ]
        reference = self._reference(measured[-1][2])
        return [self._report(s, *m, reference) for s, m in zip(subjects, measured, strict=True)]

    def _reference(self, measurement: Measurement) -> Reference:
        posterior = self.posterior
        if self._given is not None and self._given._posterior is posterior:
            return self._given
        relabelled = posterior.sampler.partition.symmetry is not None
        values = self._quantities(posterior.values) if relabelled else measurement.reference_values
        return as_reference(posterior, self._quantities, values)

    def _report(
        self,
        subject: Subject,
        draws: GuideDraws,
        weights: np.ndarray,
        measurement: Measurement,
        reference: Reference,
    ) -> Report:
        posterior, judgement, labels = (
            self.posterior,
            measurement.judgement,
            self._quantities.labels,
        )
        sampler = subject.sampler
        explanation = explain(
            subject, self.rng, draws, weights, posterior, judgement, self.options.progress_bar
        )
        verdict, lost = judgement.verdict, lost_bounds(sampler)
        mix_up = find_mix_up(sampler, draws, judgement, explanation.kl, lost)
        evidence = Evidence(
            judgement,
            measurement.rows,
            measurement.modes,
            measurement.axes,
            explanation.kl,
            reference.problems,
            self.target.dim,
            subject.divergence,
            explanation.is_mean_field,
            method=posterior.method,
            is_point_mass=sampler.flat.no_density == POINT_MASS,
            support_remedy=support_remedy(sampler, judgement),
            mix_up=mix_up,
        )
        mass, mass_se = missed_mass(measurement.modes)
        report = Report(
            verdict=Verdict.INCONCLUSIVE if verdict and lost else verdict,
            findings=(*find(evidence), *(() if mix_up else order_note(sampler)), *self._notes()),
            checks=judgement.table(),
            variance=public_rows(measurement.rows, judgement),
            modes=measurement.modes,
            captured_mode=captured_mode(measurement.modes),
            missed_mass=mass,
            missed_mass_se=mass_se,
            worst_direction=measurement.worst_direction,
            elbo=explanation.elbo.value,
            elbo_se=explanation.elbo.se,
            khat=explanation.khat,
            khat_limit=khat_limit(len(weights)),
            kl=explanation.kl,
            unavailable=explanation.unavailable,
            reference=reference,
            tolerances=self._tolerances,
            guide_name=subject.name,
            up_to_relabelling=posterior.copies > 1,
            _samples={
                "guide": by_chain(measurement.guide_values, independent=True),
                "reference": by_chain(
                    measurement.reference_values, independent=posterior.method == "local"
                ),
            },
            _coords=labels.coords,
            _dims=labels.dims,
            _subject=(sampler.layout, subject.if_amortised(), self.options),
        )
        if posterior.improper:
            return as_improper(report)
        report = as_local(report) if posterior.method == "local" else report
        return as_cut_off(report) if posterior.is_cut_off else report

    def _notes(self) -> Iterator[Finding]:
        posterior = self.posterior
        if symmetry := posterior.sampler.partition.symmetry:
            sites = ", ".join(symmetry.sites)
            message = (
                f"Components of {sites} overlap, stand empty or switch labels within a chain, so "
                "their rows are inconclusive. Use fewer components, or audit label-free "
                "quantities with derived= and var_names=."
                if posterior.labels_switch
                else f"The {symmetry.copies:,} relabellings of {sites} are folded into one, and "
                "draws are compared in the guide's labelling. Covering only one does no harm."
            )
            yield Finding("label_switching", message)
        angles = [name for name, site in self.target.model.latents.items() if site.is_circular]
        if angles and len(posterior.order) > 1:
            yield Finding(
                "circular_site",
                f"{angles[0]} is an angle, and guides see it cut at ±π, which can split one mode "
                "in two. CircularReparam or a rotation avoids that.",
            )
        if reason := posterior.user_draws_rejected:
            message = f"Your reference was replaced by a new one, because {reason}."
            yield Finding("reference_corrected", message)
        for name, kept in self._quantities.sampled.items():
            message = f"{name} is too large to check whole: {len(kept):,} spaced entries are."
            yield Finding("rows_sampled", message)
