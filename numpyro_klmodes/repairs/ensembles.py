"""An ensemble of the reference's own draws, as the last candidate for chosen rows."""

from collections.abc import Iterator

from .. import effort
from ..guides.ensemble import AutoEnsemble
from ..guides.fitted import FittedGuide
from .base import Ready, Task, sampler_of


def ensemble(task: Task) -> Iterator[Ready]:
    """Its KL is large, so it cannot pass a question about the whole posterior."""
    density, posterior = task.job.density, task.judged
    if task.aims_at_rows and not posterior.method.is_approximate:
        locs = posterior.z[:: -(-len(posterior.z) // effort.MEMBERS(density))]
        guide = AutoEnsemble(density.model.continuous, len(locs))
        params = {f"{guide.prefix}_locs": locs, f"{guide.prefix}_scale": task.blur}
        yield Ready(FittedGuide(sampler_of(guide, density), params, "forward"), len(locs))
