"""Which of the candidates that were tried get a full audit."""

from types import SimpleNamespace

import pytest

from numpyro_klmodes import Verdict
from numpyro_klmodes.montecarlo import Estimate
from numpyro_klmodes.repairs.search import _promising, _Trial

POSTERIOR = SimpleNamespace(log_evidence=Estimate(0.0, 0.001))


def trial(name, kl, severity=0.5, size=1, divergence="reverse"):
    candidate = SimpleNamespace(name=name, size=size, divergence=divergence)
    verdict = Verdict.TRUSTWORTHY if severity < 1 else Verdict.UNRELIABLE
    return _Trial(candidate, verdict, severity, Estimate(-kl, 0.001))


CASES = {
    "the first good one": [trial("a", 1, 3), trial("best", 0.01), trial("c", 0.0)],
    "a clearly better one": [trial("a", 0.5), trial("best", 0.01, size=2)],
    "not one that is no better": [trial("best", 0.5), trial("b", 0.5, size=2)],
    "past a refit": [trial("a", 0.5), trial("b", 0.6, divergence="forward"), trial("best", 0.0)],
    "the only pass, however far": [trial("a", 1, 3), trial("best", 0.5)],
    "the least bad, by KL among equals": [
        trial("a", 0.1, 5),
        trial("b", 2, 2),
        trial("best", 1, 2.1),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_the_first_choice(case):
    assert next(_promising(iter(CASES[case]), POSTERIOR)).name == "best"
