"""Entries between two bounds, on their own scale except right next to the bounds.

The logit bends whatever is linear in such entries, as a random walk over them is.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from ..gaussian import Gaussian
from ..gaussian.coordinates import Image
from .hinges import namespace, places_of, with_columns

_SOFTNESS = 3.0  # an edge's width in conditional sds, as many entries may meet it at once
_WIDTHS = 1e-4, 0.25  # of an edge, as a share of the interval


class SoftEdges(NamedTuple):
    """Gives the logit of a share that is its input, rounded off over `widths` at 0 and at 1."""

    columns: Any
    places: Any
    widths: Any

    @classmethod
    def around(cls, frame: Gaussian, columns: np.ndarray) -> Self:
        share = special.expit(frame.loc[columns])
        widths = np.clip(_SOFTNESS * share * (1 - share) * frame.conditional_sd[columns], *_WIDTHS)
        return cls(*places_of(columns, frame.dim), widths)

    def image(self, white: Any) -> Image:
        xp, own = namespace(white), white[..., self.columns]
        low, high = own / self.widths, (1 - own) / self.widths
        (log_share, rise), (log_rest, fall) = _log_ramp(low, high), _log_ramp(high, low)
        log_slope = -xp.logaddexp(-low, 0.0) - xp.logaddexp(-high, 0.0) + xp.log(-xp.expm1(-1 / self.widths))
        log_slope = log_slope - log_share - log_rest - 2 * xp.log(self.widths)
        bend = (xp.tanh(high / 2) - xp.tanh(low / 2)) / 2 - rise + fall

        def pull_back(gradient: Any) -> Any:
            pulled = gradient[..., self.columns] * xp.exp(log_slope) + bend / self.widths
            return with_columns(gradient, self.places, pulled)

        return Image(with_columns(white, self.places, log_share - log_rest), xp.sum(log_slope, axis=-1), pull_back)

    def whiten(self, z: Any) -> Any:
        xp, own = namespace(z), z[..., self.columns]
        share, rest = (xp.exp(-xp.logaddexp(sign * own, 0.0)) for sign in (-1, 1))
        gaps = [xp.log(-xp.expm1(-each / self.widths)) for each in (share, rest)]
        return with_columns(z, self.places, share + self.widths * (gaps[0] - gaps[1]))

    def as_argument(self) -> Self:
        return self


def _log_ramp(near: Any, far: Any) -> tuple[Any, Any]:
    """log(softplus(near) − softplus(−far)), and its derivative as `near` grows and `far` shrinks."""
    xp = namespace(near)
    # The difference is a softplus too, and in this form nothing cancels.
    inner = near + xp.log(-xp.expm1(-near - far)) - xp.logaddexp(-far, 0.0)
    log_ramp = xp.where(inner < -15, inner, xp.log(xp.logaddexp(xp.maximum(inner, -15), 0.0)))
    return log_ramp, xp.exp(-xp.logaddexp(-inner, 0.0) - xp.logaddexp(-far, 0.0) - log_ramp)
