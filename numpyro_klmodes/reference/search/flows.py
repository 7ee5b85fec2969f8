"""Which candidates are one mode, because NUTS moves freely between them."""

from functools import partial

import numpy as np

from ...compat.step_size import StepSize
from ...gaussian import Gaussian
from ...gaussian.moments import refit
from ...model.job import Job
from ...model.symmetry import Symmetry
from ...transport.choose import blank_transport, first_transport
from ...transport.stages import Stages
from ..kernel import Kernel, feasible_draw, first_step_size, kernel_for
from ..partition import Partition, Shape
from .candidates import Candidate

_FREE_FLOW = 0.1  # exits per draw; NUTS crosses a valley of about 1.5 nats this often
_LAPS, _LAP_DRAWS = 8, 20  # of a pilot, enough to see a flow of one in ten


class Flows:
    """Short NUTS runs from each candidate, and the traffic they show between candidates."""

    def __init__(self, job: Job, symmetry: Symmetry | None) -> None:
        self._density, self._rng, self._symmetry = job.density, job.rng, symmetry
        self._pilots: dict[Candidate, np.ndarray] = {}  # (lap, draw, coordinate)
        self._visits: dict[Candidate, np.ndarray] = {}  # the draws assigned to it

    def _pilot(
        self, nuts: Kernel, frame: Gaussian, stages: Stages, rng: np.random.Generator
    ) -> np.ndarray:
        # Every lap starts afresh in the candidate, so a chain that leaves cannot stay away.
        step = first_step_size(self._density.dim)
        for _ in range(_LAPS):
            z = feasible_draw(self._density, rng, frame)
            step = nuts.run(rng, stages, z, step, 6, target_accept=0.8).step_size
        step = StepSize.of(min(np.exp(step.log_average), 1.0))
        starts = [feasible_draw(self._density, rng, frame) for _ in range(_LAPS)]
        return np.array([nuts.run(rng, stages, z, step, _LAP_DRAWS).z for z in starts])

    def pilot_of(self, candidate: Candidate) -> np.ndarray:
        return np.vstack([*self._pilots[candidate]])

    def groups(self, candidates: list[Candidate]) -> list[list[Candidate]]:
        if len(candidates) == 1:
            return [candidates]
        new = [candidate for candidate in candidates if candidate not in self._pilots]
        nuts = kernel_for(self._density, blank_transport(self._density).stages)
        frames = [candidate.gaussian for candidate in new]
        stages = [first_transport(self._density, self._rng, frame).stages for frame in frames]
        rngs = self._rng.spawn(len(new))
        pilots = nuts.side_by_side(partial(self._pilot, nuts), frames, stages, rngs)
        self._pilots.update(zip(new, pilots, strict=True))
        flow = self._count_moves(candidates)
        groups = [[candidate] for candidate in candidates]
        while len(groups) > 1:
            exits = flow - np.diag(np.diag(flow))
            leaving = exits.sum(axis=1)
            rate = (leaving - np.sqrt(leaving)) / flow.sum(axis=1)
            source = int(rate.argmax())
            if rate[source] < _FREE_FLOW:
                break
            sink = int(exits[source].argmax())
            groups[sink] += groups[source]
            flow[sink] += flow[source]
            flow[:, sink] += flow[:, source]
            flow = np.delete(np.delete(flow, source, 0), source, 1)
            del groups[source]
        return groups

    def _count_moves(self, candidates: list[Candidate]) -> np.ndarray:
        count = len(candidates)
        partition = Partition(tuple(candidates), self._symmetry)
        z = np.array([self._pilots[candidate] for candidate in candidates])
        labels, aligned, _ = partition.assign(z.reshape(-1, z.shape[-1]))
        self._visits = {c: aligned[labels == i] for i, c in enumerate(candidates)}
        after = labels.reshape(count, _LAPS, _LAP_DRAWS)
        before = np.roll(after, 1, axis=2)
        before[:, :, 0] = np.arange(count)[:, None]
        flow = np.zeros((count, count))
        np.add.at(flow, (before, after), 1)
        return flow

    def merged(self, group: list[Candidate]) -> tuple[Shape, np.ndarray | None]:
        best = max(group, key=lambda candidate: candidate.log_mass)
        if len(group) == 1:
            return best, None
        z = np.concatenate([self._visits[candidate] for candidate in group])
        if self._symmetry and best.pivot:
            z = self._symmetry.align(z, best.pivot)
        pivot = self._symmetry.pivot(z) if self._symmetry else None
        return Shape(refit(best.gaussian, z, len(z) / 5), best.log_mass, pivot), z
