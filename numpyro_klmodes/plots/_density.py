"""Smoothed histograms for display. No verdict depends on them."""

import numpy as np
from scipy.ndimage import gaussian_filter

_FEW_VALUES = 20  # up to this many distinct values read better as bars than as a curve
_BINS, _GRID = 1024, 160  # for a curve, and for each side of a surface
_FAINTEST = 100  # times lower than the median density, a curve is lost in the axis
_RIDGE = 0.5  # the squared correlation above which smoothing along the axes fattens a cloud
_COLLINEAR = 1e-9  # a shear that leaves this share of the range has left only rounding


def is_discrete(draws: np.ndarray) -> bool:
    return len(np.unique(draws)) <= _FEW_VALUES


def visible_range(draws: np.ndarray) -> tuple[float, float]:
    """Where the density is high enough to see, which keeps a light mode and drops a long tail."""
    edges = np.quantile(draws, np.linspace(0.001, 0.999, 500))
    gaps = np.diff(edges)
    if not gaps.any():
        return edges[0], edges[-1]
    dense = np.flatnonzero(gaps <= _FAINTEST * np.median(gaps[gaps > 0]))
    low, high = np.quantile(draws, [0.05, 0.95])
    return min(edges[dense[0]], low), max(edges[dense[-1] + 1], high)


def _bandwidth(draws: np.ndarray, dim: int) -> float:
    """From the typical gap between quantiles. An sd would span the modes and blur them."""
    gap = np.median(np.diff(np.quantile(draws, np.linspace(0, 1, 41))))
    return 13 * gap * len(draws) ** (-1 / (4 + dim))


def _grid(draws: np.ndarray, bins: int, margin: float = 0.0) -> np.ndarray:
    low, high = visible_range(draws)
    low, high = (low, high) if high > low else (draws.min(), draws.max())
    return np.linspace(low - margin * (high - low), high + margin * (high - low), bins + 1)


def _centres(edges: np.ndarray) -> np.ndarray:
    return (edges[:-1] + edges[1:]) / 2


def curve(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points and densities. Smoothing reflects at the ends, so a bound stays a sharp edge."""
    edges = _grid(draws, _BINS)
    step = (edges[-1] - edges[0]) / _BINS
    density = np.histogram(draws, edges)[0] / (len(draws) * step)
    return _centres(edges), gaussian_filter(density, max(_bandwidth(draws, 1) / step, 1))


def surface(points: np.ndarray, masses: list[float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For (2, draw) points: an (x, y) mesh, heights, and the levels that enclose `masses`."""
    # Smoothing along the axes would fatten a thin ridge, so shear the ridge flat first.
    low, high = np.quantile(points, [0.01, 0.99], axis=1, keepdims=True)
    cov = np.cov(points[:, ((points >= low) & (points <= high)).all(axis=0)])
    ridge = cov[0, 1] ** 2 > _RIDGE * cov[0, 0] * cov[1, 1]
    slope = cov[0, 1] / cov[0, 0] if ridge else 0.0
    x, y = points[0], points[1] - slope * points[0]
    if np.ptp(y) <= _COLLINEAR * np.ptp(points[1]):
        slope, y = 0.0, points[1]
    edges = [_grid(axis, _GRID, margin=0.1) for axis in (x, y)]
    counts = np.histogram2d(x, y, edges)[0]
    widths = [_bandwidth(a, 2) * _GRID / np.ptp(e) for a, e in zip((x, y), edges, strict=True)]
    heights = gaussian_filter(counts, np.maximum(widths, 0.7), mode="constant")
    downhill = np.argsort(-heights, axis=None)
    enclosed = np.cumsum(counts.ravel()[downhill]) / len(x)
    cells = enclosed.searchsorted(np.minimum(masses, enclosed[-1]))
    across, up = np.meshgrid(*map(_centres, edges), indexing="ij")
    levels = np.unique(heights.flat[downhill[cells]])
    return np.array([across, up + slope * across]), heights, levels
