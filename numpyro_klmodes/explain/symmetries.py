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
    if (symmetry := posterior.blurring) is None:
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
    if quantities.unidentified:
        what = f"They are left out, and {_named(quantities.names)} judged instead"
    else:
        what = "Rows that depend on them are inconclusive"
    advice = (
        f"Use fewer components, or ask for {_ASK}"
        if symmetry.is_mixture
        else f"Ask for predictions, with predict_args=, or for {_ASK}"
    )
    yield Finding(
        "label_switching" if symmetry.is_mixture else "not_identified",
        f"The data do not identify {_named(symmetry.sites)}: {why}. {what}. {advice}.",
    )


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
