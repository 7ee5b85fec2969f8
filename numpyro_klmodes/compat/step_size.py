"""NumPyro's adaptation of a step size, with a state that can be made and read outside JAX."""

from typing import Any, NamedTuple

import numpy as np
from numpyro.infer.hmc_util import dual_averaging


class StepSize(NamedTuple):
    """Laid out as `dual_averaging` has it."""

    log_size: Any
    log_average: Any
    mean_error: Any
    count: Any
    anchor: Any

    @classmethod
    def of(cls, size: float) -> StepSize:
        log_size = np.log(size)
        return cls(log_size, log_size, np.float64(0), np.int32(0), log_size)

    def adapted(self, accept_shortfall: Any) -> StepSize:
        return StepSize(*dual_averaging()[1](accept_shortfall, self))
