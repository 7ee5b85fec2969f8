"""What a symmetry means for the report: copies that were folded, or sites with no meaning."""

from collections.abc import Iterator

import numpy as np

from ..checks.pairing import Pairing
from ..checks.parts import listed
from ..model.symmetry import Units
from ..results.verdicts import Finding

_MAX_NAMED = 6
_ASK = "quantities that do not depend on that, with derived= and var_names="


def symmetry_notes(pair: Pairing) -> Iterator[Finding]:
    posterior, quantities = pair.posterior, pair.quantities
    if (symmetry := pair.blurring) is None:
        if posterior.copies > 1 and (folded := posterior.symmetry):
            yield Finding(
                "label_switching",
                f"The {folded.copies:,} relabellings of {_named(folded.sites)} are folded into "
                "one, and draws are compared in the guide's labelling. Covering only one does "
                "no harm.",
            )
        return
    if not (quantities.unidentified or np.any(pair.excused)):
        return
    why = "; ".join(map(_freedoms, symmetry.groups))
    judged = _named(quantities.names)
    outcomes = {
        f"They are left out, and {judged} judged instead": quantities.unidentified,
        "Rows that depend on them are inconclusive": np.any(pair.excused),
    }
    what = ". ".join(outcome for outcome, holds in outcomes.items() if holds)
    told = f"The data do not identify {_named(symmetry.sites)}: {why}. {what}."
    if symmetry.is_mixture:
        yield Finding("label_switching", f"{told} Use fewer components, or ask for {_ASK}.")
    else:
        advice = f"Ask for predictions, with predict_args=, or for {_ASK}"
        yield Finding("not_identified", f"{told} {advice}.")


def _named(names: list[str]) -> str:
    return listed(names[:_MAX_NAMED], len(names), ", ")


def _freedoms(units: Units) -> str:
    if units.is_mixture:
        return f"{units.count} components overlap, stand empty or switch labels"
    ways = {
        "swap places": units.count > 1,
        "change sign": units.signed,
        "rotate": units.turns,
        "trade scale": units.traded,
    }
    *first, last = (way for way, holds in ways.items() if holds)
    subject = f"{units.count} units" if units.count > 1 else " and ".join(units.sites)
    return f"{subject} can {', '.join(first)}{' and ' * bool(first)}{last}"
