"""Guide against posterior, one scalar at a time, with Monte Carlo errors."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

from ..effort import BLOCK_ROWS
from ..montecarlo import Design
from ..results.labels import Labels

_HEAVY_KHAT, _BORDERLINE_KHAT = 0.25, 0.15  # from 0.25 on, a variance has no finite error
_WIDTH_IN_SDS = 3.92  # of a Gaussian's central 95% interval
_TRIMMED = 0.1  # from each end
PRIVATE_COLUMNS = ["log_sd_ratio_se", "log_width_ratio_se"]
_GRID = 400  # quantiles of each set at which the distribution functions are compared
_HEAVY_KURTOSIS = 5  # under which a tail is not worth fitting
_RARE_OUTCOME_SD = np.sqrt(0.025 * 0.975)  # of an event that a 95% interval leaves out
_FEW_EVENTS = 10  # of which another sample of this size may well have none


class _Summary:
    """Moments and quantiles of (row, draw) values."""

    def __init__(self, values: np.ndarray, design: Design) -> None:
        epsilon = np.finfo(values.dtype if values.dtype.kind == "f" else float).eps
        rows = np.array(values, float, order="C")
        self.design, self.count = design, rows.shape[1]
        self.sorted = np.sort(rows, axis=1)
        self.finite = np.isfinite(self.sorted[:, [0, -1]]).all(axis=1)
        self.ends = self.sorted[:, [0, -1]].copy()
        rows[~self.finite] = self.sorted[~self.finite] = 0
        self.mean = rows.mean(axis=1)
        self.rows = rows - self.mean[:, None]
        self.sd = self.rows.std(axis=1, ddof=1)
        distinct = 1 + np.count_nonzero(np.diff(self.sorted, axis=1), axis=1)
        self.discrete = distinct < max(self.count / 20, 3)
        # Rounding noise, as in the sum of a simplex, takes few values.
        near_zero = min(1000 * epsilon, 1e-6) * (self.discrete & (distinct != 2))
        self.slack = np.maximum(8 * epsilon * np.abs(self.mean), near_zero)
        self.constant = self.sd <= self.slack
        self.sd[self.constant] = 0
        unit = np.where(self.constant, 1, self.sd)
        self.mean_se, self.ess = design.error_of_mean(self.rows)
        self.log_sd_se = design.error_of_mean((self.rows / unit[:, None]) ** 2)[0] / 2
        self.low, self.median, self.high = (self.quantile(p) for p in (0.025, 0.5, 0.975))

    def sd_with_floor(self, floor: float) -> tuple[np.ndarray, np.ndarray]:
        """With the error of its logarithm."""
        sd = np.maximum(self.sd, floor)
        return sd, self.log_sd_se * np.where(self.sd < floor, (self.sd / sd) ** 2, 1)

    def quantile(self, level: float | np.ndarray) -> np.ndarray:
        index = np.round(np.clip(level, 0, 1) * (self.count - 1)).astype(int)
        return self.sorted[np.arange(len(self.sorted)), index]

    def quantile_se(self, level: float, wanted: np.ndarray) -> np.ndarray:
        below = self.rows[wanted] + self.mean[wanted, None] <= self.quantile(level)[wanted, None]
        error = np.zeros(len(wanted))
        error[wanted] = self.design.error_of_mean(below.astype(float))[0]
        return (self.quantile(level + 2 * error) - self.quantile(level - 2 * error)) / 4

    def trimmed_mean(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With its error where that is `wanted`. Unlike a median, it cannot jump between modes."""
        cut, error = int(_TRIMMED * self.count), np.zeros(len(wanted))
        low, high = (self.quantile(level) - self.mean for level in (_TRIMMED, 1 - _TRIMMED))
        if wanted.any():
            clipped = self.rows[wanted].clip(low[wanted, None], high[wanted, None])
            error[wanted] = self.design.error_of_mean(clipped)[0] / (1 - 2 * _TRIMMED)
        return self.sorted[:, cut : self.count - cut].mean(axis=1), error

    def is_rare_event(self) -> np.ndarray:
        events = self.ess * np.mean(self.sorted != self.median[:, None], axis=1)
        return self.discrete & ~self.constant & (events < _FEW_EVENTS)

    def tail_index(self) -> np.ndarray:
        """Within modes, since a far, light mode is no tail: the sd must count it."""
        residuals = self.design.by_mode(self.rows)[2]
        squares = residuals**2
        if self.design.labels is not None and self.design.labels.any():
            variances = self.design.by_mode(squares)[1][:, self.design.labels.clip(0)]
            residuals = residuals / np.sqrt(variances.clip(1e-300))
            squares = residuals**2
        suspect = np.mean(squares**2, axis=1) > _HEAVY_KURTOSIS * np.mean(squares, axis=1) ** 2
        khats = np.full(len(suspect), -np.inf)
        for row in np.flatnonzero(suspect & ~self.discrete & ~self.constant & (self.count >= 100)):
            khats[row] = max(_khat(residuals[row]), _khat(-residuals[row]))
        return khats


def _khat(values: np.ndarray) -> float:
    try:
        khat = array_stats.pareto_khat(values[None], 0, 1, r_eff=1, tail="right")
    except ValueError:  # a constant tail
        return -np.inf
    return float(np.nan_to_num(khat, nan=-np.inf))


def compare_rows(
    guide_rows: np.ndarray,
    reference_rows: np.ndarray,
    guide: Design,
    reference: Design,
    least_sd: float = 0.0,
) -> pd.DataFrame:
    """Statistics for (row, draw) arrays. In ratios and shifts, no sd counts as under `least_sd`."""
    with np.errstate(all="ignore"):
        q, p = _Summary(guide_rows, guide), _Summary(reference_rows, reference)
        (q_sd, q_se), (p_sd, p_se) = (side.sd_with_floor(least_sd) for side in (q, p))
        ratio, shift, log_ratio_se = q_sd / p_sd, (q.mean - p.mean) / p_sd, np.hypot(q_se, p_se)
        shift_se = np.hypot(np.hypot(q.mean_se, p.mean_se) / p_sd, shift * p_se)
        distance, coverage = _distribution_gaps(q, p)
        distance_se = 0.5 * np.sqrt(1 / q.ess + 1 / p.ess)

        # A rare event may be absent from one set by chance.
        rare = (q.constant & p.is_rare_event()) | (p.constant & q.is_rare_event())
        rare &= not least_sd
        log_ratio_se[rare] = shift_se[rare] = np.inf
        fixed = p.constant & q.constant
        same = np.abs(q.mean - p.mean) <= np.maximum(
            np.maximum(q.slack, p.slack), 1e-6 * np.abs(p.mean)
        )
        ratio[fixed], log_ratio_se[fixed], distance[fixed] = 1, 0, ~same[fixed]
        shift[fixed], coverage[fixed] = np.where(same, 0, np.inf)[fixed], same[fixed]
        shift_se[(p_sd == 0) & ~rare] = distance_se[fixed] = 0

        width = p.high - p.low
        # A heavy tail in the guide alone is its own fault; it only settles a borderline posterior.
        limit = np.where(q.tail_index() > _HEAVY_KHAT, _BORDERLINE_KHAT, _HEAVY_KHAT)
        heavy = (p.tail_index() > limit) & (width > 0)
        width_ratio = (q.high - q.low) / width
        median_shift = (q.median - p.median) / width * _WIDTH_IN_SDS
        width_se, median_se = _quantile_errors(q, p, heavy) if heavy.any() else (0.0, 0.0)
        (ours, our_se), (theirs, their_se) = q.trimmed_mean(heavy), p.trimmed_mean(heavy)
        trimmed_shift = (ours - theirs) / width * _WIDTH_IN_SDS
        trimmed_se = np.hypot(
            np.hypot(our_se, their_se) / width * _WIDTH_IN_SDS, trimmed_shift * width_se
        )
        table = pd.DataFrame(
            {
                "guide_mean": q.mean,
                "posterior_mean": p.mean,
                "mean_shift": shift,
                "mean_shift_se": shift_se,
                "guide_sd": q.sd,
                "posterior_sd": p.sd,
                "sd_ratio": ratio,
                "sd_ratio_se": ratio * log_ratio_se,
                "variance_ratio": ratio**2,
                **_by_mode(q, p),
                "coverage": coverage,
                "kolmogorov": distance,
                "kolmogorov_se": distance_se,
                "width_ratio": np.where(fixed, 1, width_ratio),
                "width_ratio_se": np.where(heavy, width_ratio * width_se, np.nan),
                "median_shift_se": np.where(heavy, median_se, np.nan),
                "median_shift": np.where(fixed, shift, median_shift),
                "trimmed_shift": np.where(fixed, shift, trimmed_shift),
                "trimmed_shift_se": np.where(heavy, trimmed_se, np.nan),
                "log_sd_ratio_se": log_ratio_se,
                "log_width_ratio_se": width_se,
            }
        )
    # A row that is the same NaN or infinity in every draw is a constant like any other.
    alike = (q.ends == p.ends[:, :1]) | (np.isnan(q.ends) & np.isnan(p.ends[:, :1]))
    alike = alike.all(axis=1) & ((p.ends[:, 0] == p.ends[:, 1]) | np.isnan(p.ends[:, 0]))
    broken = ~(q.finite & p.finite)
    table.loc[broken & ~alike] = np.nan
    table.loc[broken, ["guide_mean", "posterior_mean"]] = np.nan
    return table.assign(heavy_tailed=heavy)


def _quantile_errors(q: _Summary, p: _Summary, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    relative = [
        np.hypot(s.quantile_se(0.025, rows), s.quantile_se(0.975, rows))
        / (s.high - s.low).clip(1e-300)
        for s in (q, p)
    ]
    median_se = np.hypot(q.quantile_se(0.5, rows), p.quantile_se(0.5, rows))
    shift_se = np.hypot(median_se, (q.median - p.median) * relative[1])
    return np.hypot(*relative), shift_se / (p.high - p.low) * _WIDTH_IN_SDS


def _distribution_gaps(q: _Summary, p: _Summary) -> tuple[np.ndarray, np.ndarray]:
    """The Kolmogorov distance, and the posterior mass in the guide's central 95% interval."""
    distance, coverage = np.empty((2, len(q.mean)))
    for row, (ours, theirs) in enumerate(zip(q.sorted, p.sorted, strict=True)):
        grid = np.concatenate([s[:: max(len(s) // _GRID, 1)] for s in (ours, theirs)])
        gaps = (
            ours.searchsorted(grid, "right") / q.count
            - theirs.searchsorted(grid, "right") / p.count
        )
        distance[row] = np.abs(gaps).max()
        inside = theirs.searchsorted(q.high[row], "right") - theirs.searchsorted(q.low[row])
        coverage[row] = inside / p.count
    return distance, coverage


def _by_mode(q: _Summary, p: _Summary) -> dict[str, np.ndarray]:
    """The sd ratio within the guide's modes, and the law of total variance for what was lost."""
    if q.design.labels is None or p.design.labels is None:
        return {"sd_ratio_in_mode": np.full(len(q.mean), np.nan)}
    (q_shares, _, q_residuals), (p_shares, _, p_residuals) = (
        s.design.by_mode(s.rows) for s in (q, p)
    )
    p_variances = p.design.by_mode(p_residuals**2)[1]
    shared = min(len(q_shares), len(p_shares))
    expected = p_variances[:, :shared] @ q_shares[:shared] / q_shares[:shared].sum()
    q_within, p_within = q_residuals.var(axis=1, ddof=1), p_residuals.var(axis=1, ddof=1)
    total = np.where(p.constant, np.inf, p.sd**2)
    return {
        "sd_ratio_in_mode": np.where(p.constant & q.constant, 1, np.sqrt(q_within / expected)),
        "lost_between_modes": (p.sd**2 - p_within - (q.sd**2 - q_within)) / total,
        "lost_within_modes": (p_within - q_within) / total,
    }


def _blocks(value: np.ndarray) -> Iterator[np.ndarray]:
    rows = value.reshape(len(value), -1).T
    return (rows[start : start + BLOCK_ROWS] for start in range(0, len(rows), BLOCK_ROWS))


def compare_blocks(
    ours: np.ndarray,
    theirs: np.ndarray,
    guide: Design,
    reference: Design,
    least_sd: float = 0.0,
    on_rows: Callable[[int], Any] = lambda count: None,
) -> pd.DataFrame:
    """`compare_rows` for two (draw, ...) arrays, a block on each core."""
    compare, tables = partial(compare_rows, guide=guide, reference=reference, least_sd=least_sd), []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for table in pool.map(compare, _blocks(ours), _blocks(theirs), buffersize=8):
            tables.append(table)
            on_rows(len(table))
    return pd.concat(tables)


def compare_sites(
    guide_sites: Mapping[str, np.ndarray],
    reference_sites: Mapping[str, np.ndarray],
    guide: Design,
    reference: Design,
    labels: Labels,
    outcomes: Collection[str] = (),
    on_rows: Callable[[int], Any] = lambda count: None,
) -> pd.DataFrame:
    """`compare_rows` for every scalar of (draw, ...) arrays.

    `outcomes` are discrete predictions. One that is all but certain has no sd that draws can show.
    """
    tables = [
        compare_blocks(
            value,
            reference_sites[name],
            guide,
            reference,
            _RARE_OUTCOME_SD * (name in outcomes),
            on_rows,
        )
        for name, value in guide_sites.items()
    ]
    return pd.concat(tables).set_axis(labels.of_all(guide_sites))


def guide_columns_only(rows: pd.DataFrame, where: np.ndarray | bool = True) -> pd.DataFrame:
    """With NaN for all that rests on the reference."""
    own = ["guide_mean", "guide_sd", "heavy_tailed", "verdict", "confirmed"]
    blank = np.reshape(where, (-1, 1)) & ~rows.columns.isin(own)
    return rows.mask(np.broadcast_to(blank, rows.shape)) if blank.any() else rows
