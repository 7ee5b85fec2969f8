"""Verdicts, findings and the limits behind them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any


class Verdict(StrEnum):
    """A string that is true only for "trustworthy"."""

    TRUSTWORTHY = "trustworthy"
    UNRELIABLE = "unreliable"
    INCONCLUSIVE = "inconclusive"

    def __bool__(self) -> bool:
        return self is Verdict.TRUSTWORTHY


@dataclass(frozen=True)
class Finding:
    """One thing wrong or worth knowing: what, where, and what to do."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def with_error(value: float, error: float) -> str:
    """To two or three decimals, with the error rounded up so that it never reads as none."""
    digits = 3 if error < 0.01 else 2
    shown = max(error, 10.0**-digits)
    return f"{round(value, digits) + 0.0:,.{digits}f} ± {shown:.{digits}f}"


@dataclass(frozen=True)
class Tolerances:
    """The limits within which a guide is trustworthy.

    Attributes
    ----------
    sd_ratio
        Guide sd over posterior sd, for every scalar.
    mean_shift
        Distance between the means, in posterior sds, for every scalar.
    missed_mass
        Posterior mass in modes that the guide lacks or underweights.
    joint_sd_ratio
        The sd ratio in the worst unconstrained direction.
    kolmogorov
        Largest gap between the distribution functions, for every scalar and between modes.
        It also limits the share of the guide that lies in empty space.
    outside_support
        Share of the guide's draws at which the model has no density, and that at which it
        overflows.
    joint_shift
        Distance between the means in the worst unconstrained direction, in posterior sds there.
    joint_shape
        Total variation distance in a few directions at once, with mean and covariance taken out.
    share_of_rows
        Of the rows, that may fail or stay open. The joint checks still cover them.
    """

    sd_ratio: tuple[float, float] = (0.85, 1.25)
    mean_shift: float = 0.2
    missed_mass: float = 0.05
    joint_sd_ratio: tuple[float, float] = (0.67, 1.5)
    kolmogorov: float = 0.15
    outside_support: float = 0.001
    joint_shift: float = 1.0
    joint_shape: float = 0.3
    share_of_rows: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name.endswith("ratio"):
                wanted = "a pair with 0 < low < 1 < high"
            else:
                wanted = (
                    "from 0 to under 1" if field.name == "share_of_rows" else "a positive number"
                )
            if not _is_valid(field.name, value):
                raise ValueError(f"tolerances.{field.name} must be {wanted}, not {value!r}.")

    @classmethod
    def of(cls, given: Any) -> Tolerances:
        if isinstance(given, cls):
            return given
        names = [field.name for field in fields(cls)]
        if given is None or (isinstance(given, Mapping) and set(given) <= set(names)):
            return cls(**(given or {}))
        raise ValueError(f"tolerances must be Tolerances or a dict over {names}, not {given!r}.")


def _is_valid(name: str, value: Any) -> bool:
    try:
        if name.endswith("ratio"):
            return len(value) == 2 and 0 < value[0] < 1 < value[1]
        return 0 <= value < 1 if name == "share_of_rows" else value > 0
    except TypeError:
        return False
