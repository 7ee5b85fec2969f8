"""One round of measurement: a guide's draws against the reference's, through every check."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..diagnostics import directions
from ..diagnostics.directions import Side
from ..diagnostics.marginals import Design, compare_sites
from ..diagnostics.modes import missed_mass, with_guide_mass
from ..diagnostics.verdict import Check, Judgement, row_checks, share_check
from ..fitting.draws import GuideDraws
from ..posterior.confirmation import AGREEMENT
from ..posterior.pooled import Posterior
from ..results.verdicts import Tolerances, Verdict
from .densities import allowed_kl, bulk_kl, harmless_kl, support_checks
from .joint import JointComparison
from .quantities import Quantities
from .reference import mode_table
from .voids import can_measure_voids, mass_in_voids

_MIN_USABLE_DRAWS = 200
_MODE_CONTRAST = 0.2  # posterior sds by which modes must differ in a row to matter to it


@dataclass(frozen=True)
class Measurement:
    judgement: Judgement
    rows: pd.DataFrame
    modes: pd.DataFrame
    axes: pd.DataFrame
    worst_direction: pd.Series
    guide_values: dict[str, np.ndarray]
    reference_values: dict[str, np.ndarray]


def measure(
    draws: GuideDraws,
    log_weights: np.ndarray,
    posterior: Posterior,
    quantities: Quantities,
    tolerances: Tolerances,
    rng: np.random.Generator,
) -> Measurement:
    doubted, inert = bool(posterior.problems), posterior.target.model.inert
    if inert.any():  # SVI leaves these at any value, which must not decide a draw's mode
        draws = replace(draws, z=draws.z * ~inert)
    guide_labels, (guide_z, guide_latents), (z, latents) = _in_guide_labelling(draws, posterior)
    guide = Side(guide_z, Design(True, guide_labels))
    reference = Side(
        z, Design(posterior.method == "local", posterior.labels, posterior.masses.log_z_se)
    )
    guide_values, reference_values = quantities(guide_latents), quantities(latents)
    rows = compare_sites(guide_values, reference_values, guide.design, reference.design)
    rows.index = pd.Index(quantities.labels.of_all(guide_values))
    chosen = quantities.coordinates()
    if posterior.solved is not None:
        chosen = np.intersect1d(chosen, posterior.solved)
        _blank(rows, _unsolved(posterior, quantities))
    if posterior.reweightings:
        _blank(rows, _unconfirmed(posterior, quantities, reference_values))
    excused = _depends_on_labelling(posterior, quantities) if posterior.labels_switch else False
    checks = row_checks(rows, tolerances, doubted=doubted, excused=excused)
    checks |= support_checks(draws, log_weights, posterior, tolerances)

    modes, axes = with_guide_mass(mode_table(posterior), guide_labels), pd.DataFrame()
    modes_matter = not quantities.restricted or rows["mode_contrast"].max() > _MODE_CONTRAST
    usable = guide_labels >= 0
    if modes_matter and usable.any():
        mass, limit = missed_mass(modes), tolerances.missed_mass
        checks["missed_mass"] = share_check(*mass, limit, "all modes", doubted=doubted)

    worst = pd.Series(dtype=float)
    if len(chosen) and usable.sum() >= _MIN_USABLE_DRAWS:
        names, blurred = quantities.coordinate_labels(), doubted or bool(np.any(excused))
        rows = rows.join(_mean_field_columns(reference, modes, names, posterior))
        guide = guide if usable.all() else guide.subset(usable)
        joint = JointComparison(guide, reference, posterior, chosen, names)
        found, worst = joint.checks(tolerances, doubted=blurred)
        checks |= found
        if modes_matter:
            axes = directions.mode_axes(guide.columns(chosen), reference.columns(chosen))
            checks |= _between_modes(axes, tolerances, blurred)
        # The rest cost model evaluations, and can only turn a pass into a failure.
        whole = not quantities.restricted and can_measure_voids(posterior)
        if whole and _is_open(checks):
            aligned = posterior.assign(draws.z[usable]).z
            share = mass_in_voids(aligned, guide_labels[usable], posterior)
            checks["empty_space"] = share_check(
                *share, tolerances.kolmogorov, "the guide", doubted=blurred
            )
        kl = None if inert.any() else bulk_kl(draws, log_weights, posterior)
        is_close = kl is not None and kl.value + 2 * kl.se < harmless_kl(tolerances)
        if _is_open(checks) and not is_close:
            joint.look_closer(draws, rng)
            found, worst = joint.checks(tolerances, doubted=blurred)
            checks |= found
        if kl and not quantities.restricted and _is_open(checks):
            limit = allowed_kl(tolerances, posterior.target.dim)
            checks["kl"] = share_check(kl.value, kl.se, limit, "the guide", doubted=blurred)
    return Measurement(Judgement(checks), rows, modes, axes, worst, guide_values, reference_values)


def _is_open(checks: dict[str, Check]) -> bool:
    return Judgement(checks).verdict is not Verdict.UNRELIABLE


def _between_modes(axes: pd.DataFrame, tolerances: Tolerances, doubted: bool) -> dict[str, Check]:
    if axes.empty:
        return {}
    where = [f"modes {a} and {b}" for a, b in zip(axes["first"], axes["second"], strict=True)]
    distance = axes["kolmogorov"], axes["kolmogorov_se"], tolerances.kolmogorov
    return {"between_modes": share_check(*distance, where, doubted=doubted)}


def _in_guide_labelling(draws: GuideDraws, posterior: Posterior) -> tuple[np.ndarray, tuple, tuple]:
    """The guide's modes; then (z, values) of both sides, with components in the guide's order."""
    labels, aligned, orders = posterior.assign(draws.z)
    symmetry = posterior.sampler.partition.symmetry
    if symmetry is None:
        return labels, (draws.z, draws.values), (posterior.z, posterior.values)
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    back = np.argsort(distinct[counts.argmax()])

    def restored(z: np.ndarray, values: dict) -> tuple[np.ndarray, dict]:
        backs = np.tile(back, (len(z), 1))
        return symmetry.apply(z, backs), symmetry.relabel(values, backs)

    guide = restored(aligned, symmetry.relabel(draws.values, orders))
    labels = np.where(np.isfinite(guide[0]).all(axis=1), labels, -1)
    return labels, guide, restored(posterior.z, posterior.values)


def _depends_on_labelling(posterior: Posterior, quantities: Quantities) -> np.ndarray:
    symmetry = posterior.sampler.partition.symmetry
    assert symmetry is not None
    latents = {name: value[:8] for name, value in posterior.values.items()}
    cycle = np.tile(np.roll(np.arange(symmetry.num_components), 1), (8, 1))
    return _differ(quantities(latents), quantities(symmetry.relabel(latents, cycle)))


def _blank(rows: pd.DataFrame, unknown: np.ndarray) -> None:
    rows.loc[unknown, rows.columns.difference(["guide_mean", "guide_sd", "heavy_tailed"])] = np.nan


def _unsolved(posterior: Posterior, quantities: Quantities) -> np.ndarray:
    """The rows that move with a coordinate whose spread linear response did not find."""
    z = posterior.z[:4]
    held = posterior.z[4:8].copy()
    held[:, posterior.solved] = z[:, posterior.solved]
    return _differ(*(quantities(posterior.target.constrain(x)) for x in (z, held)))


def _unconfirmed(posterior: Posterior, quantities: Quantities, values: dict) -> np.ndarray:
    """The deterministic and derived rows that reweighting moves, though it moves no latent."""
    moved = {name: np.zeros(value[0].size, bool) for name, value in values.items()}
    for reweighting in posterior.reweightings:
        for name, value in quantities(reweighting.values).items():
            if name not in reweighting.values:
                moved[name] |= reweighting.gaps(value) > AGREEMENT
    return np.concatenate(list(moved.values()))


def _differ(before: dict[str, np.ndarray], after: dict[str, np.ndarray]) -> np.ndarray:
    same = (np.isclose(before[name], after[name], 1e-10, 0, equal_nan=True) for name in before)
    return ~np.concatenate([each.all(axis=0).ravel() for each in same])


def _mean_field_columns(
    reference: Side, modes: pd.DataFrame, names: np.ndarray, posterior: Posterior
) -> pd.DataFrame:
    """What a factorised Gaussian would lose in the mode where the guide is, and to whom."""
    theory = directions.mean_field_theory(reference.in_mode(int(modes["guide_mass"].argmax())).z)
    if theory is None or len(names) < 2:
        return pd.DataFrame()
    ratio, partner, correlation = theory
    columns = {"mean_field_sd_ratio": ratio, "correlated_with": names[partner]}
    table = pd.DataFrame({**columns, "correlation": correlation}, index=names)
    elementwise = posterior.target.model.by_coordinate("is_elementwise")
    return table[elementwise & ~table.index.duplicated(keep=False)]
