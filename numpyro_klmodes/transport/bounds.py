"""Bounded entries on their own scale, except right next to a bound.

A logit or a logarithm bends whatever is linear in them, as a random walk over entries between two
bounds is, or an ordered vector in its gaps.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from ..gaussian import Gaussian
from ..gaussian.coordinates import Image
from .hinges import namespace, places_of, with_columns

_WIDTHS = 1e-4, 0.25  # of an edge, as a share of the interval


class SoftEdges(NamedTuple):
    """Gives the logit of a share that is its input, rounded off over `widths` at 0 and at 1."""

    columns: Any
    places: Any
    widths: Any

    @classmethod
    def around(cls, frame: Gaussian, columns: np.ndarray) -> Self:
        share = special.expit(frame.loc[columns])
        widths = np.clip(share * (1 - share) * frame.conditional_sd[columns], *_WIDTHS)
        return cls(*places_of(columns, frame.dim), widths)

    def image(self, white: Any) -> Image:
        xp, own = namespace(white), white[..., self.columns]
        low, high = own / self.widths, (1 - own) / self.widths
        (log_share, rise), (log_rest, fall) = _log_ramp(low, high), _log_ramp(high, low)
        log_slope = (
            -xp.logaddexp(-low, 0.0)
            - xp.logaddexp(-high, 0.0)
            + xp.log(-xp.expm1(-1 / self.widths))
        )
        log_slope = log_slope - log_share - log_rest - 2 * xp.log(self.widths)
        bend = (xp.tanh(high / 2) - xp.tanh(low / 2)) / 2 - rise + fall

        def pull_back(gradient: Any) -> Any:
            pulled = gradient[..., self.columns] * xp.exp(log_slope) + bend / self.widths
            return with_columns(gradient, self.places, pulled)

        return Image(
            with_columns(white, self.places, log_share - log_rest),
            xp.sum(log_slope, axis=-1),
            pull_back,
        )

    def whiten(self, z: Any) -> Any:
        xp, own = namespace(z), z[..., self.columns]
        share, rest = (xp.exp(-xp.logaddexp(sign * own, 0.0)) for sign in (-1, 1))
        gaps = [xp.log(-xp.expm1(-each / self.widths)) for each in (share, rest)]
        return with_columns(z, self.places, share + self.widths * (gaps[0] - gaps[1]))

    def as_argument(self) -> Self:
        return self


class SoftFloors(NamedTuple):
    """Gives the logarithm of its input, rounded off over `widths` at 0."""

    columns: Any
    places: Any
    widths: Any

    @classmethod
    def around(cls, frame: Gaussian, columns: np.ndarray) -> Self:
        widths = np.exp(frame.loc[columns]) * frame.conditional_sd[columns].clip(*_WIDTHS)
        return cls(*places_of(columns, frame.dim), widths)

    def image(self, white: Any) -> Image:
        xp, above = namespace(white), white[..., self.columns] / self.widths
        log_value = _log_softplus(above) + xp.log(self.widths)
        log_slope = -xp.logaddexp(-above, 0.0) - log_value

        def pull_back(gradient: Any) -> Any:
            pulled = (gradient[..., self.columns] - 1) * xp.exp(log_slope)
            return with_columns(
                gradient, self.places, pulled + (1 - xp.tanh(above / 2)) / 2 / self.widths
            )

        return Image(
            with_columns(white, self.places, log_value), xp.sum(log_slope, axis=-1), pull_back
        )

    def whiten(self, z: Any) -> Any:
        xp = namespace(z)
        value = xp.exp(z[..., self.columns])
        return with_columns(
            z, self.places, value + self.widths * xp.log(-xp.expm1(-value / self.widths))
        )

    def as_argument(self) -> Self:
        return self


def _log_softplus(x: Any) -> Any:
    xp = namespace(x)
    return xp.where(x < -15, x, xp.log(xp.logaddexp(xp.maximum(x, -15), 0.0)))


def _log_ramp(near: Any, far: Any) -> tuple[Any, Any]:
    """log(softplus(near) − softplus(−far)), and its slope as `near` grows and `far` shrinks."""
    xp = namespace(near)
    # The difference is a softplus too, and in this form nothing cancels.
    inner = near + xp.log(-xp.expm1(-near - far)) - xp.logaddexp(-far, 0.0)
    log_ramp = _log_softplus(inner)
    return log_ramp, xp.exp(-xp.logaddexp(-inner, 0.0) - xp.logaddexp(-far, 0.0) - log_ramp)
