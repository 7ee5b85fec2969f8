"""The outcome of an audit."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .display import Displayed
from .inputs import NewInputs
from .labels import to_datatree
from .reference import Reference
from .verdicts import Finding, Tolerances, Verdict

CAUSES = ("optimization", "factorization", "modes", "symmetry", "shape")
_BY_QUANTILES = {
    "sd_ratio": "width_ratio",
    "log_sd_ratio_se": "log_width_ratio_se",
    "mean_shift": "trimmed_shift",
    "mean_shift_se": "trimmed_shift_se",
}


def as_judged(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with quantiles in place of moments, where the tails are too heavy for those."""
    if not (heavy := rows["heavy_tailed"]).any():
        return rows
    pairs = ((name, by) for name, by in _BY_QUANTILES.items() if by in rows)
    return rows.assign(**{name: rows[name].mask(heavy, rows[by]) for name, by in pairs})


@dataclass(frozen=True)
class KL:
    """KL(q‖p) in nats, and the causes that sum to it. What is not available is None.

    Attributes
    ----------
    optimization
        Gained by converging within the guide's own family.
    factorization
        Gained by going on to the full-covariance Gaussian there.
    modes
        The KL between the two sets of mode masses.
    symmetry
        Due to covering only some of the relabellings, which is harmless.
    shape
        The rest: skew, tails and curvature.
    errors
        The standard error of each available cause.
    why_shape
        The main part of `shape` in the model's own words, where that is a dependent spread.
    """

    total: float | None = None
    total_se: float | None = None
    optimization: float | None = None
    factorization: float | None = None
    modes: float | None = None
    symmetry: float | None = None
    shape: float | None = None
    errors: Mapping[str, float] | None = None
    why_shape: str | None = None

    @property
    def causes(self) -> dict[str, float]:
        """The available causes by name."""
        return {name: getattr(self, name) for name in CAUSES if getattr(self, name) is not None}


@dataclass(frozen=True, eq=False, repr=False)
class Report(Displayed):
    """Whether a guide can be trusted, and if not, why. It is true only if trustworthy.

    Attributes
    ----------
    verdict
        "trustworthy", "unreliable" or "inconclusive".
    findings
        What is wrong, where, and what to do; worst first.
    checks
        One row per check: its worst `value`, `se`, `where` that is, its limits and `verdict`.
    variance
        One row per scalar on the constrained scale.
    modes
        The reference's table, with `guide_mass` and `captured`.
    units
        One row for each mode of each unit that is ambiguous on its own, with both masses.
    captured_mode
        The mode that holds at least 90% of the guide, if one does.
    missed_mass, missed_mass_se
        Posterior mass that the guide lacks, summed over modes.
    worst_direction
        The unconstrained direction with the worst sd ratio, as weights on standardised
        coordinates, largest first.
    khat, khat_limit
        The Pareto k̂ of the importance weights, and the most that so many draws allow. It cannot
        see a missed mode.
    unavailable
        Why a number is NaN or None, by its name.
    unidentified
        The sites that the data do not identify, such as a network's weights.
    """

    verdict: Verdict
    findings: tuple[Finding, ...]
    checks: pd.DataFrame
    variance: pd.DataFrame
    modes: pd.DataFrame
    units: pd.DataFrame
    captured_mode: int | None
    missed_mass: float
    missed_mass_se: float
    worst_direction: pd.Series
    elbo: float
    elbo_se: float
    khat: float
    khat_limit: float
    kl: KL
    unavailable: dict[str, str]
    reference: Reference
    tolerances: Tolerances
    guide_name: str
    up_to_relabelling: bool
    unidentified: tuple[str, ...]
    _predicted: dict[str, NewInputs | None]  # by output
    _samples: dict[str, dict[str, np.ndarray]]
    _coords: dict[str, Any]
    _dims: dict[str, list[str]]
    _origin: Any = None  # what `repair` needs

    def __bool__(self) -> bool:
        return bool(self.verdict)

    @property
    def method(self) -> str:
        return self.reference.method

    @property
    def log_evidence(self) -> float:
        return self.reference.log_evidence

    @property
    def judged(self) -> pd.DataFrame:
        """Each row's `sd_ratio` and `mean_shift` as judged: by quantiles if it is heavy-tailed."""
        return as_judged(self.variance)[["sd_ratio", "mean_shift"]]

    @property
    def sites(self) -> pd.DataFrame:
        """One row for each site: its `rows`, the shares that fail and stay open, and the worst."""
        sizes = {name: value[0, 0].size for name, value in self._samples["guide"].items()}
        verdicts, order = self.variance["verdict"], self._worst_first()
        rows = self.judged.assign(
            site=np.repeat(list(sizes), list(sizes.values())),
            worst=self.variance.index,
            share_failing=verdicts == Verdict.UNRELIABLE,
            share_open=verdicts == Verdict.INCONCLUSIVE,
        )
        by_site = rows.iloc[order].groupby("site", sort=False)
        worst = by_site.head(1).set_index("site")[["worst", "sd_ratio", "mean_shift"]]
        shares = by_site[["share_failing", "share_open"]].mean()
        return pd.concat([by_site.size().rename("rows"), shares, worst], axis=1)

    def _worst_first(self) -> np.ndarray:
        """The order of the rows, from the one furthest beyond its limits."""
        limits = self.tolerances
        with np.errstate(divide="ignore"):
            spread = np.log(self.judged["sd_ratio"])
        shift = self.judged["mean_shift"].abs() / limits.mean_shift
        severity = np.fmax.reduce([*(spread / np.log(limit) for limit in limits.sd_ratio), shift])
        rank = self.variance["verdict"].map({"unreliable": 0, "inconclusive": 1, "trustworthy": 2})
        return np.lexsort([-severity, rank])

    @cached_property
    def draws(self) -> dict[str, Any]:
        """The "guide" and "reference" draws, each a `DataTree` with a `posterior` group."""
        return {name: to_datatree(s, self._coords, self._dims) for name, s in self._samples.items()}

    def to_dict(self) -> dict[str, Any]:
        """Everything but the draws, in plain JSON types, with None for NaN and infinity."""
        scalars = (
            "verdict method guide_name up_to_relabelling captured_mode missed_mass missed_mass_se "
            "elbo elbo_se log_evidence khat khat_limit unavailable unidentified"
        )
        about_reference = (
            "reliable problems ess log_evidence_se num_starts smallest_basin sound_for"
        )
        return _plain(
            {
                **{name: getattr(self, name) for name in scalars.split()},
                "findings": [asdict(finding) for finding in self.findings],
                "checks": self.checks.to_dict("index"),
                "variance": self.variance.to_dict("index"),
                "modes": self.modes.to_dict("records"),
                "units": self.units.reset_index().to_dict("records"),
                "searched": asdict(self.reference.searched),
                "worst_direction": self.worst_direction.to_dict(),
                "kl": asdict(self.kl),
                "tolerances": asdict(self.tolerances),
                "reference": {n: getattr(self.reference, n) for n in about_reference.split()},
            }
        )


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, str) else value
