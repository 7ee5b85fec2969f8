"""Where to look for a guide's faults, when there are too many directions for draws to search.

For two Gaussians the gradients of log p and log q are linear maps with no noise in them, so their
difference points at a fault in any number of dimensions. Whatever is found here is then measured
on draws, so a poor suggestion costs only power.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy.sparse.linalg import lobpcg

from .. import effort
from ..gaussian import Gaussian
from ..gaussian.contrasts import principal_axes
from ..gaussian.curvature import Product, in_any_length, whitened_product
from ..gaussian.moments import tame_outliers
from ..guides.sampler import Score
from ..model.density import Density

MAX_AXES = 4  # for a shape; in more, neighbours are too far apart to see anything
_BLOCK = 2  # directions refined together


class Mismatch:
    """The gradient of log p − log q at the guide's draws `z`, all in the mode of `frame`."""

    def __init__(
        self, density: Density, frame: Gaussian, z: np.ndarray, score: Score | None
    ) -> None:
        self._density, self._frame, self._z = density, frame, z
        self._own_frame = frame.at(z.mean(axis=0))
        self._has_score, self._score = score is not None, score or np.zeros_like

    @cached_property
    def _residuals(self) -> np.ndarray:
        """Whitened, from the first half of the draws."""
        z = self._z[: min(effort.SLOPE_DRAWS(self._density), len(self._z) // 2)]
        with np.errstate(all="ignore"):
            white = self._frame.pull(self._density.with_gradients(z)[1] - self._score(z))
        return tame_outliers(np.nan_to_num(white, posinf=0, neginf=0).clip(-1e50, 1e50))

    def pulls(self) -> np.ndarray:
        """Two independent estimates of the direction in which the guide's mean is most off."""
        halves = np.array_split(self._residuals, 2)
        return -self._frame.weights(np.array([half.mean(axis=0) for half in halves]))

    @cached_property
    def _principal(self) -> np.ndarray:
        return principal_axes(self._residuals - self._residuals.mean(axis=0), MAX_AXES)

    def bends(self) -> np.ndarray:
        """Rows of weights along which the two densities differ most, in any way; worst first."""
        return self._frame.weights(self._principal)

    def extremes(self, rng: np.random.Generator) -> np.ndarray:
        """Rows of weights along which the guide is narrowest and widest, by the two curvatures."""
        frame, found = self._own_frame, [self.bends()]
        if not self._has_score:
            return found[0]

        def whitened(gradient: Callable) -> Product:
            product = in_any_length(whitened_product(lambda z: (z, gradient(z)), frame, rng))
            return lambda columns: product(columns.T).T

        theirs = whitened(lambda z: self._density.with_gradients(z)[1])
        ours, steps = whitened(self._score), effort.CURVATURE_STEPS(self._density)
        jitter = rng.normal(0, 0.1 / frame.dim**0.5, (frame.dim, _BLOCK))
        start = self._principal[:_BLOCK].T + jitter
        for largest in (True, False):
            # It need not converge, and a guide that is not log-concave may stop it.
            with warnings.catch_warnings(action="ignore"), suppress(ValueError):
                options = {"largest": largest, "maxiter": steps, "tol": 0.01}
                columns = lobpcg(theirs, start.copy(), ours, self._preconditioner, **options)[1]
                found.append(self._frame.weights(theirs(columns).T))
        return np.concatenate(found)

    @cached_property
    def _preconditioner(self) -> Product | None:
        """The guide's whitened covariance, where it has enough draws to give one."""
        count, dim = self._z.shape
        if count < 1.5 * dim:
            return None
        white = self._own_frame.whiten(self._z[: 3 * dim]) / np.sqrt(min(count, 3 * dim))
        return lambda columns: white.T @ (white @ columns)
