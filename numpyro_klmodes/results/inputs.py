"""Where predictions are made, relative to the data."""

from typing import NamedTuple

import numpy as np

_SHOWN = 4  # numbers in one description


class NewInputs(NamedTuple):
    """The arguments that have one entry for each index along an output's first axis."""

    names: tuple[str, ...]
    values: np.ndarray  # (index, column)
    remoteness: np.ndarray  # over 1 beyond the data; NaN if those are unknown

    def describe(self, index: int) -> str:
        shown = ", ".join(f"{value:.3g}" for value in self.values[index, :_SHOWN])
        more = ", …" * (self.values.shape[1] > _SHOWN)
        values = shown if self.values.shape[1] == 1 else f"({shown}{more})"
        return f"{', '.join(self.names)} = {values}"
