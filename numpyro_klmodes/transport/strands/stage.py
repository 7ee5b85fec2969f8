"""The map from white noise to globals, and to local units whose Gaussian follows those."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ...gaussian.coordinates import Image
from ...model.density import Density
from ...model.programs import RowProgram
from .layout import Layout

MAX_DRIVERS = 8


class Factor(NamedTuple):
    """Of one strand: a unit is `link` times the one before, plus `root` times its scaled noise.

    Each slope is the change for a unit step in one driver.
    """

    root: Any  # (unit, entry, entry), lower triangular
    inverse_root: Any
    link: Any  # likewise, or None
    log_scale_slopes: Any  # (driver, unit, entry)
    link_slopes: Any


class Arrays(NamedTuple):
    loc: Any
    root: Any  # of the globals' covariance
    inverse_root: Any
    slopes: Any  # (global, coordinate), of the mean; 1 at the global itself
    drivers: Any  # (driver, global), which picks each one
    factors: tuple[Factor, ...]
    log_det: Any  # of all the roots


def _times(matrices: Any, vectors: Any) -> Any:
    """Written out, since XLA's products of tiny matrices are slow."""
    return jnp.sum(matrices * vectors[..., None, :], axis=-1)


def _along(driven: Any, slopes: Any) -> Any:
    return sum((step * slope for step, slope in zip(driven, slopes, strict=True)), 0.0)


def _unrolled(links: Any, noise: Any) -> Any:
    """The recursion within all stretches at once, and then from one stretch to the next.

    One long loop would be slow to run, and `associative_scan` takes seconds to compile.
    """
    (count, size), length = noise.shape, math.isqrt(len(noise))

    def stretches(units: Any) -> Any:
        padded = jnp.pad(units, [(0, -count % length)] + [(0, 0)] * (units.ndim - 1))
        return padded.reshape(-1, length, *units.shape[1:]).swapaxes(0, 1)

    def within(state: tuple, unit: tuple) -> tuple:
        link, own = unit
        product = jnp.sum(link[..., None] * state[0][..., None, :, :], axis=-2)
        return ((product, _times(link, state[1]) + own),) * 2

    def between(last: Any, end: tuple) -> tuple:
        return _times(end[0], last) + end[1], last

    links, noise = stretches(links), stretches(noise)
    start = jnp.broadcast_to(jnp.eye(size), links.shape[1:]), jnp.zeros_like(noise[0])
    scanned: tuple = jax.lax.scan(within, start, (links, noise))
    ends, (products, sums) = scanned
    carried: Any = jax.lax.scan(between, jnp.zeros(size), ends)[1]
    return (sums + _times(products, carried)).swapaxes(0, 1).reshape(-1, size)[:count]


def _colour(layout: Layout, arrays: Arrays, white: Any) -> tuple[Any, Any]:
    change = arrays.root @ layout.globals_of(white)
    driven, units, log_jacobian = arrays.drivers @ change, [], arrays.log_det
    for strand, factor in zip(layout.strands, arrays.factors, strict=True):
        log_scale = _along(driven, factor.log_scale_slopes)
        own = _times(factor.root, jnp.exp(log_scale) * strand.units(white))
        if strand.reach:
            own = _unrolled(factor.link + _along(driven, factor.link_slopes), own)
        units.append(own)
        log_jacobian += jnp.sum(log_scale)
    return arrays.loc + change @ arrays.slopes + layout.joined(0 * change, units), log_jacobian


def _whiten(layout: Layout, z: Any, arrays: Arrays) -> Any:
    change = layout.globals_of(z - arrays.loc)
    driven, rest, units = arrays.drivers @ change, z - arrays.loc - change @ arrays.slopes, []
    for strand, factor in zip(layout.strands, arrays.factors, strict=True):
        own = strand.units(rest)
        if strand.reach:
            link = factor.link + _along(driven, factor.link_slopes)
            own -= _times(link, jnp.pad(own[:-1], ((1, 0), (0, 0))))
        log_scale = _along(driven, factor.log_scale_slopes)
        units.append(_times(factor.inverse_root, own) * jnp.exp(-log_scale))
    return layout.joined(arrays.inverse_root @ change, units)


@partial(
    jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["density", "layout"]
)
@dataclass(frozen=True, eq=False)
class Strands:
    density: Density
    layout: Layout
    arrays: Arrays

    def _program(self, name: str, function: Any, row: Any) -> RowProgram:
        density = self.density
        build = partial(density.rows, function, row, self.arrays, max_batch=8, width=density.dim)
        return density.kept(("strands", name), self.layout, build)

    def _images(self, white: np.ndarray, gradient: np.ndarray) -> tuple:
        def image(row: tuple, arrays: Arrays) -> tuple:
            z, log_jacobian, pull_back = Strands(self.density, self.layout, arrays).image(row[0])
            return z, log_jacobian, pull_back(row[1])

        program = self._program("image", image, (self.density.model.example,) * 2)
        return program((white, gradient), self.arrays)

    def image(self, white: Any) -> Image:
        """Of one row in JAX, or of several in NumPy."""
        if not isinstance(white, jax.Array):
            z, log_jacobian, _ = self._images(white, white)
            return Image(z, log_jacobian, lambda gradient: self._images(white, gradient)[2])
        (z, log_jacobian), pull = jax.vjp(partial(_colour, self.layout, self.arrays), white)
        return Image(z, log_jacobian, lambda slope: pull((slope, jnp.ones_like(log_jacobian)))[0])

    def whiten(self, z: Any) -> Any:
        whiten = partial(_whiten, self.layout)
        if isinstance(z, jax.Array):
            return whiten(z, self.arrays)
        return self._program("whiten", whiten, self.density.model.example)(z, self.arrays)

    def as_argument(self) -> Self:
        return self
