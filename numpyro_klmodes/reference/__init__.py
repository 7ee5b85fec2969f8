"""What is true: a posterior's modes, their masses and draws from them, by several methods."""

from typing import Any

from ..model.density import Density
from ..results.reference import Reference
from .auto import Auto
from .hmc import Hmc
from .local import Local
from .nuts import Nuts
from .nuts.own_draws import OwnDraws
from .posterior import ReferenceMethod
from .stored import Stored

METHODS: tuple[ReferenceMethod, ...] = (Auto(), Nuts(), Hmc(), Local())


def method_for(reference: Any, density: Density) -> ReferenceMethod:
    """What the user's `reference` argument stands for, checked against the model."""
    named = {method.name: method for method in METHODS}
    if isinstance(reference, Reference):
        method: ReferenceMethod = Stored(reference, density)
    elif not isinstance(reference, str):
        method = OwnDraws(reference, density)
    elif reference in named:
        method = named[reference]
    else:
        names = ", ".join(map(repr, named))
        raise ValueError(f"reference must be {names}, a Reference or draws, not {reference!r}.")
    method.prepare(density)
    return method
