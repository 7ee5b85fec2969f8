"""A posterior cut into modes: the one rule that assigns a point to one, and their masses."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.special import gammaln

from ..gaussian import Gaussian
from ..model.symmetry import Pivot, Symmetry

NO_MODE = -1  # the label of a point outside the support
_GAUSSIAN_DOF = 1000.0  # as good as infinite
NOTABLE_SHARE = 0.01  # of a mode whose problems are the reference's
NEGLIGIBLE_SHARE = 1e-4  # of one that may be left out
MUCH_WIDER = np.log(5)  # one mode than another, so that no step size suits both
_MAX_USEFUL_ERROR = 0.5  # nats; beyond it the error is itself unknown


@dataclass(frozen=True, eq=False)
class Shape:
    """A mode as a weighted Student-t, since a heavy-tailed mode owns more than its Gaussian."""

    gaussian: Gaussian
    log_mass: float
    pivot: Pivot | None = None
    dof: float = _GAUSSIAN_DOF

    def score(self, z: np.ndarray) -> np.ndarray:
        dof, dim = self.dof, self.gaussian.dim
        constant = gammaln((dof + dim) / 2) - gammaln(dof / 2) - dim / 2 * np.log(dof - 2)
        falloff = (dof + dim) / 2 * np.log1p(self.gaussian.distance2(z) / (dof - 2))
        return self.log_mass - self.gaussian.log_det + constant - falloff


def degrees_of_freedom(gaussian: Gaussian, z: np.ndarray) -> float:
    """The Student-t whose kurtosis is that of the draws, less two standard errors."""
    radius2 = gaussian.distance2(z)
    kurtosis = np.mean(radius2**2) / np.mean(radius2) ** 2 / (1 + 2 / gaussian.dim)
    excess = kurtosis - 1 - 2 * np.sqrt(8 / gaussian.dim / (gaussian.dim + 2) / (len(z) / 3))
    return min(4 + 2 / excess, _GAUSSIAN_DOF) if excess > 0 else _GAUSSIAN_DOF


class Assignment(NamedTuple):
    labels: np.ndarray
    z: np.ndarray  # in the labelling of each point's mode
    orders: np.ndarray  # the relabelling that took; no columns without a symmetry

    @property
    def relabelled(self) -> np.ndarray:
        return (self.orders != np.arange(self.orders.shape[1])).any(axis=1)

    @property
    def switches(self) -> int:
        """The points outside the labelling that most have."""
        return min(self.relabelled.sum(), (~self.relabelled).sum())

    def is_in(self, mode: int) -> np.ndarray:
        """And in the mode's own labelling."""
        return (self.labels == mode) & ~self.relabelled


@dataclass(frozen=True)
class Partition:
    shapes: tuple[Shape, ...]
    symmetry: Symmetry | None

    def assign(self, z: np.ndarray) -> Assignment:
        symmetry = self.symmetry
        orders = np.tile(symmetry.identity if symmetry else np.arange(0), (len(z), 1))
        if len(self.shapes) == 1 and symmetry is None:
            return Assignment(np.where(np.isfinite(z).all(axis=1), 0, NO_MODE), z, orders)
        result = Assignment(np.full(len(z), NO_MODE), z.copy(), orders)
        best = np.full(len(z), -np.inf)
        for index, shape in enumerate(self.shapes):
            aligned = z
            if symmetry and shape.pivot:
                orders = symmetry.orders(z, shape.pivot)
                aligned = symmetry.apply(z, orders)
            with np.errstate(all="ignore"):
                score = shape.score(aligned)
            wins = score > best
            best[wins], result.labels[wins] = score[wins], index
            if symmetry:
                result.z[wins], result.orders[wins] = aligned[wins], orders[wins]
        return result


@dataclass(frozen=True)
class Masses:
    log_z: np.ndarray  # of one labelling of each mode
    log_z_se: np.ndarray
    is_absolute: bool = True  # or else only their shares are known

    def of(self, modes: np.ndarray) -> Masses:
        return Masses(self.log_z[modes], self.log_z_se[modes], self.is_absolute)

    @property
    def shares(self) -> np.ndarray:
        return special.softmax(self.log_z)

    @property
    def share_se(self) -> np.ndarray:
        shares = self.shares
        jacobian = np.diag(shares) - np.outer(shares, shares)
        return np.linalg.norm(jacobian * np.minimum(self.log_z_se, 10), axis=1)

    def total(self) -> tuple[float, float]:
        """Log of the summed mass and its error; NaN if that error is too large to trust."""
        error = float(np.linalg.norm(self.shares * np.minimum(self.log_z_se, 1e3)))
        if not self.is_absolute or not error < _MAX_USEFUL_ERROR:
            return np.nan, np.nan
        return float(special.logsumexp(self.log_z)), error
