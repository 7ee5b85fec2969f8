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

from ..diagnostics.directions import Side
from ..diagnostics.shape import MAX_AXES
from ..fitting.draws import Score
from ..numerics.curvature import Product, hessian_product, unexplained_axes
from ..numerics.gaussian import Gaussian, tame_outliers
from ..numerics.mixture import moments_of
from ..posterior.pooled import Posterior
from ..posterior.target import Target

_MODES, _AXES, _DRAWS = 4, 96, 384
_RESIDUALS = 1024
_BLOCK = 2  # directions refined together


def suspect_directions(posterior: Posterior, reference: Side) -> np.ndarray:
    """Rows of weights: each mode's low-rank axes, and those along which its density is steepest.

    Only the first half of the draws is used, as the rest measure what is found.
    """
    target, half, found = posterior.target, reference.halves()[0], []
    modes = range(min(len(posterior.order), _MODES))
    for mode in modes:
        root = posterior.frame(mode).root
        found.append(root.axes / root.left)
        z = half.in_mode(mode).z
        if len(z) > _AXES:
            some = z[:: -(-len(z) // target.affordable(3e8, _AXES, _DRAWS))]
            frame = moments_of(z, dense=False)
            found.append(unexplained_axes(target.with_gradients, frame, some, _AXES // len(modes)))
    return np.concatenate(found)


class Mismatch:
    """The gradient of log p − log q at the guide's draws `z`, all in the mode of `frame`."""

    def __init__(self, target: Target, frame: Gaussian, z: np.ndarray, score: Score | None) -> None:
        self._target, self._frame, self._z = target, frame, z
        self._own_frame = Gaussian(z.mean(axis=0), frame.root)
        self._has_score, self._score = score is not None, score or np.zeros_like

    @cached_property
    def _residuals(self) -> np.ndarray:
        """Whitened, from the first half of the draws."""
        most = min(_RESIDUALS, 2**23 // self._target.dim, len(self._z) // 2)
        z = self._z[: self._target.affordable(5e8, min(64, most), most)]
        with np.errstate(all="ignore"):
            white = self._frame.pull(self._target.with_gradients(z)[1] - self._score(z))
        return tame_outliers(np.nan_to_num(white, posinf=0, neginf=0).clip(-1e50, 1e50))

    def _as_weights(self, white: np.ndarray) -> np.ndarray:
        return Gaussian(self._frame.loc, self._frame.inverse_root).pull(white)

    def pulls(self) -> np.ndarray:
        """Two independent estimates of the direction in which the guide's mean is most off."""
        halves = np.array_split(self._residuals, 2)
        return -self._as_weights(np.array([half.mean(axis=0) for half in halves]))

    @cached_property
    def _principal(self) -> np.ndarray:
        centred = self._residuals - self._residuals.mean(axis=0)
        if centred.shape[1] <= len(centred):
            return np.linalg.eigh(centred.T @ centred)[1].T[::-1][:MAX_AXES]
        axes = np.linalg.eigh(centred @ centred.T)[1].T[::-1][:MAX_AXES] @ centred
        return axes / np.linalg.norm(axes, axis=1, keepdims=True).clip(1e-300)

    def bends(self) -> np.ndarray:
        """Rows of weights along which the two densities differ most, in any way; worst first."""
        return self._as_weights(self._principal)

    def extremes(self, rng: np.random.Generator) -> np.ndarray:
        """Rows of weights along which the guide is narrowest and widest, by the two curvatures."""
        frame, found = self._own_frame, [self.bends()]
        if not self._has_score:
            return found[0]

        def whitened(gradient: Callable) -> Product:
            product = hessian_product(lambda z: (z, gradient(z)), frame, rng)
            return lambda columns: _in_units(product, frame, columns.T).T

        theirs = whitened(lambda z: self._target.with_gradients(z)[1])
        ours, steps = whitened(self._score), self._target.affordable(2e7, 10, 100)
        start = self._principal[:_BLOCK].T + rng.normal(
            0, 0.1 / frame.dim**0.5, (frame.dim, _BLOCK)
        )
        for largest in (True, False):
            # It need not converge, and a guide that is not log-concave may stop it.
            with warnings.catch_warnings(action="ignore"), suppress(ValueError):
                options = {"largest": largest, "maxiter": steps, "tol": 0.01}
                columns = lobpcg(theirs, start.copy(), ours, self._preconditioner, **options)[1]
                found.append(self._as_weights(theirs(columns).T))
        return np.concatenate(found)

    @cached_property
    def _preconditioner(self) -> Product | None:
        """The guide's whitened covariance, where it has enough draws to give one."""
        count, dim = self._z.shape
        if count < 1.5 * dim:
            return None
        white = self._own_frame.whiten(self._z[: 3 * dim]) / np.sqrt(min(count, 3 * dim))
        return lambda columns: white.T @ (white @ columns)


def _in_units(product: Product, frame: Gaussian, white: np.ndarray) -> np.ndarray:
    """A product in whitened coordinates, for rows of any length."""
    lengths = np.linalg.norm(white, axis=1, keepdims=True).clip(1e-300)
    return frame.pull(product(frame.stretch(white / lengths))) * lengths
