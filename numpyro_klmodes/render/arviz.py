"""Draws in ArviZ's container."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from arviz_base import from_dict

from ..results.labels import stored_name


def to_datatree(samples: Mapping[str, np.ndarray], coords: Mapping, dims: Mapping) -> Any:
    used = {dim for name in samples for dim in dims.get(name, ())}
    return from_dict(
        {"posterior": {stored_name(name): value for name, value in samples.items()}},
        coords={stored_name(dim): values for dim, values in coords.items() if dim in used},
        dims={stored_name(n): [*map(stored_name, dims[n])] for n in samples if n in dims},
        sample_dims=["chain", "draw"],
        check_conventions=False,
    )
