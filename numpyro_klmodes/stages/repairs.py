"""Which rungs of the ladder deserve a full audit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ..fitting.draws import Estimate, log_weights, mean_of
from ..fitting.ladder import Rung
from ..results.verdicts import Verdict
from .auditor import Auditor

GOOD_KL = 0.05
RANKS = {Verdict.TRUSTWORTHY: 0, Verdict.INCONCLUSIVE: 1, Verdict.UNRELIABLE: 2}


@dataclass(frozen=True)
class _Trial:
    rung: Rung
    verdict: Verdict
    severity: float
    elbo: Estimate


def promising(rungs: Iterable[Rung], auditor: Auditor) -> Iterator[Rung]:
    """Each rung that passes and that no richer one clearly beats; else the least bad.

    Rungs are tried as plain arrays, which needs no guide to be set up and compiled.
    """
    log_evidence, error = auditor.posterior.log_evidence()
    held: _Trial | None = None
    failures = []
    for trial in (_try(rung, auditor) for rung in rungs):
        passes = trial.verdict is Verdict.TRUSTWORTHY
        if held is not None:
            gain = trial.elbo.value - held.elbo.value
            if not (passes and gain > 0.005 + 2 * np.hypot(trial.elbo.se, held.elbo.se)):
                if trial.rung.divergence != held.rung.divergence and len(
                    trial.rung.mixture.weights
                ) == len(held.rung.mixture.weights):
                    continue  # no richer, only fitted otherwise
                yield held.rung
            held = None
        if not passes:
            failures.append(trial)
        elif log_evidence - trial.elbo.value - 2 * np.hypot(error, trial.elbo.se) > GOOD_KL:
            held = trial
        else:
            yield trial.rung
    if held is not None:
        yield held.rung
    if failures:
        # Among those nearly as good on the checks, the one closest in KL.
        least = min(trial.severity for trial in failures)
        close = [trial for trial in failures if trial.severity <= max(1.2 * least, 0.7)]
        yield min(close, key=lambda trial: (RANKS[trial.verdict], -trial.elbo.value)).rung


def _try(rung: Rung, auditor: Auditor) -> _Trial:
    draws = rung.draw(auditor.target, auditor.rng, auditor.guide_draw_count)
    weights = log_weights(auditor.target, draws)
    judgement = auditor.measure(draws, weights).judgement
    severity = max(check.severity.max() for check in judgement.checks.values())
    return _Trial(rung, judgement.verdict, severity, mean_of(weights))
