"""Where to look for a guide's worst direction, when there are too many to search them all."""

import numpy as np

from ..diagnostics.directions import Side
from ..numerics.curvature import unexplained_axes
from ..numerics.mixture import moments_of
from ..posterior.pooled import Posterior

_MODES, _AXES, _DRAWS = 4, 96, 384


def suspect_directions(posterior: Posterior, reference: Side) -> np.ndarray:
    """Rows of weights: each mode's low-rank axes, and those along which its density is steepest.

    Only the first half of the draws is used, as the rest measure what is found.
    """
    target, modes = posterior.target, posterior.order[:_MODES]
    half, found = reference.subset(slice(len(reference.z) // 2)), []
    for label, mode in enumerate(modes):
        root = posterior.sampler.tunings[mode].frame.root
        found.append(root.axes / root.left)
        z = half.in_mode(label).z
        if len(z) > _AXES:
            some = z[:: -(-len(z) // target.affordable(3e8, _AXES, _DRAWS))]
            frame = moments_of(z, dense=False)
            found.append(unexplained_axes(target.with_gradients, frame, some, _AXES // len(modes)))
    return np.concatenate(found)
