"""A guide's draws beside the posterior's, with all that several checks need worked out once."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from ..gaussian.contrasts import mean_field_theory
from ..guides.sampler import GuideDraws
from ..model.identified import focus
from ..model.quantities import Quantities
from ..model.symmetry import Symmetry, inverse
from ..montecarlo import Design
from ..reference.agreement import disagree
from ..reference.ambiguous import Unit
from ..reference.posterior import Posterior
from ..results.verdicts import Tolerances
from .marginals import compare_sites, guide_columns_only
from .parts import Part, Side, by_mode

_MIN_USABLE_DRAWS = 200  # for the joint checks, which split them up


class Pairing:
    """What a check is given. A mixture's components are in the guide's order on both sides.

    Attributes
    ----------
    guide, reference
        Unconstrained draws; of the guide, only those that lie in some mode.
    rows, modes
        As in `Report.variance` and `Report.modes`, with no verdicts yet.
    chosen
        The coordinates that are judged; none if the guide has too few usable draws.
    doubted, excused
        Whether the reference may be wrong, and the rows that have no meaning.
    """

    def __init__(
        self,
        draws: GuideDraws,
        posterior: Posterior,
        quantities: Quantities,
        tolerances: Tolerances,
        rng: np.random.Generator,
        progress: Callable[..., tqdm] = lambda *about: tqdm(disable=True),
    ) -> None:
        self.progress = progress
        self.blurring = posterior.blurring(quantities)
        quantities, self.excused = focus(quantities, self.blurring, posterior.z)
        self.posterior, self.quantities, self.tolerances = posterior, quantities, tolerances
        self.rng, self.log_weights = rng, draws.log_weights(posterior.density)
        self._done: dict[Callable, Any] = {}
        # SVI leaves placeholders at any value, which must not decide a draw's mode.
        inert = posterior.density.model.inert
        self.draws = draws = replace(draws, z=draws.z * ~inert) if inert.any() else draws
        labels, (z, values), (reference_z, reference_values) = _in_guide_labelling(draws, posterior)
        guide, self.usable = Side(z, Design(True, labels)), labels >= 0
        self.guide = guide if self.usable.all() else guide.subset(self.usable)
        self.reference = Side(reference_z, posterior.design)
        self.latents, self.guide_design = (values, reference_values), guide.design
        self.values = {
            "guide": quantities(values, rng),
            "reference": quantities(reference_values, rng),
        }
        ours, theirs = self.values.values()
        outcomes = quantities.predictions.discrete if quantities.predictions else ()
        designs = guide.design, posterior.design
        with progress("Comparing", "rows", sum(value[0].size for value in ours.values())) as bar:
            rows = compare_sites(ours, theirs, *designs, quantities.labels, outcomes, bar.update)
        unknown = posterior.method.unknown_rows(posterior, quantities)
        if quantities.predictions:  # elsewhere, NaN on both sides is a constant like any other
            unknown = unknown | rows["posterior_mean"].isna().to_numpy()
        self.estimates = rows[["posterior_mean", "posterior_sd"]]  # confirmed or not
        self.rows = guide_columns_only(rows, unknown)
        strays = posterior.strays(draws.z[self.usable])
        self.stray_share = float(strays.sum() / max(len(strays), 1))
        self.modes = with_guide_mass(posterior.mode_table(), labels[self.usable], strays)
        self.doubted = bool(posterior.problems)
        is_enough = len(self.guide.z) >= _MIN_USABLE_DRAWS
        self.chosen = quantities.coordinates() if is_enough else np.zeros(0, int)
        if self.blurring and np.any(self.excused):
            self.chosen = np.setdiff1d(self.chosen, _coordinates_of(self.blurring))
        if posterior.solved is not None:
            self.chosen = np.intersect1d(self.chosen, posterior.solved)
        if len(self.chosen) and not posterior.unlisted:
            self.rows = self.rows.join(self._mean_field_columns())

    def once[Result](self, work: Callable[[Pairing], Result]) -> Result:
        """For what two checks, or two looks of one check, have in common."""
        if work not in self._done:
            self._done[work] = work(self)
        return self._done[work]

    @cached_property
    def answers(self) -> np.ndarray:
        return self.posterior.answers(self.quantities, self.rng)

    @property
    def modes_matter(self) -> bool:
        return not self.quantities.restricted or bool(self.answers.any() or self.telling_units)

    @cached_property
    def units(self) -> pd.DataFrame:
        return self.posterior.unit_table(self.quantities, self.guide.z)

    @cached_property
    def telling_units(self) -> list[Unit]:
        """Those of a product whose modes differ in the asked rows."""
        units, z = self.posterior.ambiguous.units * self.posterior.is_product, self.posterior.z
        if not (units and self.quantities.restricted):
            return units
        rows = self.quantities.at(z := z[:: max(len(z) // 4000, 1)], self.rng)
        sides = (unit.labels(z[:, unit.coordinates]) == 0 for unit in units)
        return [
            unit
            for unit, is_first in zip(units, sides, strict=True)
            if min(is_first.sum(), (~is_first).sum()) > 1
            and disagree(rows[is_first], rows[~is_first])
        ]

    @property
    def is_whole(self) -> bool:
        """Whether the question is about every coordinate, and they can be compared."""
        has_inert = self.posterior.density.model.inert.any()
        return bool(len(self.chosen)) and not (self.quantities.restricted or has_inert)

    @cached_property
    def names(self) -> np.ndarray:
        return self.quantities.coordinate_labels()

    @cached_property
    def parts(self) -> list[Part]:
        """The two sides on the chosen coordinates: whole, and then within each heavy mode."""
        if not len(self.chosen):
            return []
        shared = self.chosen, self.names[self.chosen], cache(self.draws.make_score)
        found = by_mode(self.posterior, self.guide, self.reference, self.telling_units)
        return [Part(self.posterior, *part, *shared) for part in found]

    def _mean_field_columns(self) -> pd.DataFrame:
        """What a factorised Gaussian would lose in the mode where the guide is, and to whom."""
        theory = mean_field_theory(self.reference.in_mode(int(self.modes["guide_mass"].argmax())).z)
        if theory is None or len(self.names) < 2:
            return pd.DataFrame()
        ratio, partner, correlation = theory
        columns = {"mean_field_sd_ratio": ratio, "correlated_with": self.names[partner]}
        table = pd.DataFrame({**columns, "correlation": correlation}, index=self.names)
        elementwise = self.posterior.density.model.by_coordinate("is_elementwise")
        return table[elementwise & ~table.index.duplicated(keep=False)]


def with_guide_mass(
    modes: pd.DataFrame, guide_labels: np.ndarray, strays: np.ndarray | bool = False
) -> pd.DataFrame:
    """Among the draws within the support, as leaving that is a fault of its own."""
    is_inside = guide_labels >= 0
    size = max(int(is_inside.sum()), 1)
    guide_mass = (
        np.bincount(guide_labels[is_inside & ~np.asarray(strays)], minlength=len(modes)) / size
    )
    return modes.assign(
        guide_mass=guide_mass,
        guide_mass_se=np.sqrt(guide_mass * (1 - guide_mass) / size),
        captured=guide_mass >= modes["posterior_mass"] / 2,
    )


def _in_guide_labelling(draws: GuideDraws, posterior: Posterior) -> tuple[np.ndarray, tuple, tuple]:
    """The guide's modes; then (z, values) of both sides, with components in the guide's order."""
    labels, aligned, orders = posterior.assign(draws.z)
    if (symmetry := posterior.symmetry) is None:
        return labels, (draws.z, draws.values), (posterior.z, posterior.values)
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    back = inverse(distinct[counts.argmax()])

    def restored(z: np.ndarray, values: dict) -> tuple[np.ndarray, dict]:
        backs = np.tile(back, (len(z), 1))
        return symmetry.apply(z, backs), symmetry.relabel(values, backs)

    guide = restored(aligned, symmetry.relabel(draws.values, orders))
    labels = np.where(np.isfinite(guide[0]).all(axis=1), labels, -1)
    return labels, guide, restored(posterior.z, posterior.values)


def _coordinates_of(symmetry: Symmetry) -> np.ndarray:
    latents, every = symmetry.density.model.latents, np.arange(symmetry.density.dim)
    return np.concatenate([every[latents[name].span] for name in symmetry.sites])
