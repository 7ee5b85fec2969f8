"""Maps applied one after another, and a density as it looks from their near side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..gaussian import Gaussian, independent
from ..gaussian.coordinates import Image, SmoothCoordinates
from ..model.density import Density


class Stages(NamedTuple):
    """From white to the density's own coordinates."""

    maps: Sequence[Any] = ()

    def image(self, white: Any) -> Image:
        images: list[Image] = []
        for stage in self.maps:
            images.append(stage.image(white))
            white = images[-1].z

        def pull_back(gradient: Any) -> Any:
            for image in reversed(images):
                gradient = image.pull_back(gradient)
            return gradient

        return Image(white, sum(image.log_jacobian for image in images), pull_back)

    def whiten(self, z: Any) -> Any:
        for stage in reversed(self.maps):
            z = stage.whiten(z)
        return z

    def as_argument(self) -> Stages:
        return Stages(tuple(stage.as_argument() for stage in self.maps))

    def then(self, outer: Stages) -> Stages:
        return Stages((*self.maps, *outer.maps))


class Transport(NamedTuple):
    """White noise gets its `margins`, is coloured by `frame`, and then goes through `outer`."""

    frame: Gaussian
    outer: Stages = Stages()
    margins: SmoothCoordinates | None = None

    @property
    def stages(self) -> Stages:
        return Stages((*filter(None, [self.margins]), self.frame, *self.outer.maps))

    def _carried(self, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z, log_jacobian, _ = self.stages.image(white)
        return z, independent(np.zeros(self.frame.dim)).log_density(white) - log_jacobian

    def sample(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draws from the standard normal that it carries, with their log density."""
        return self._carried(rng.standard_normal((count, self.frame.dim)))

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return self._carried(self.stages.whiten(z))[1]


class PulledBack:
    """A `Target` over the near side of `stages`."""

    def __init__(self, density: Density, stages: Stages) -> None:
        self._density, self._stages, self.dim, self.work = (
            density,
            stages,
            density.dim,
            density.work,
        )

    def log_density(self, white: np.ndarray) -> np.ndarray:
        z, log_jacobian, _ = self._stages.image(white)
        return np.nan_to_num(
            self._density.log_density(z) + log_jacobian, nan=-np.inf, neginf=-np.inf
        )

    def with_gradients(self, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z, log_jacobian, pull_back = self._stages.image(white)
        log_p, gradients = self._density.with_gradients(z)
        return log_p + log_jacobian, pull_back(gradients)
