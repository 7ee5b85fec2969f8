"""Chains that each tune themselves to their own basin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...compat.step_size import StepSize
from ...gaussian import Gaussian
from ...model.job import Job
from ...model.symmetry import Symmetry
from ...transport.choose import first_transport, local_transport
from ...transport.stages import Transport
from ..ambiguous import NO_UNITS, Ambiguous
from ..kernel import Segment, first_step_size, kernel_for
from .chains import TARGET_ACCEPTS

DEPTH = 8  # longer paths only travel along directions that the data do not see
_WINDOWS, _WINDOW_DEPTH = (15, 25, 40), 6  # of warm-up, after each of which scales are fitted
_COPIES = 400  # of the draws, to which those are fitted
_LAP = 8  # draws after which a chain goes on from where its units have jumped
_LAST_WINDOW = 30  # for the step size alone


@dataclass(frozen=True)
class Walk:
    """One chain, with the draws that it has made since warm-up."""

    transport: Transport
    position: np.ndarray
    z: np.ndarray
    log_p: np.ndarray
    step_size: StepSize | None = None  # None before it is tuned
    slowdowns: int = 1
    divergences: int = 0
    gradients: int = 0  # spent, on warm-up too
    jumps: Ambiguous = NO_UNITS

    @classmethod
    def at(cls, position: np.ndarray, transport: Transport, jumps: Ambiguous) -> Walk:
        return cls(transport, position, np.empty((0, len(position))), np.empty(0), jumps=jumps)

    def last(self, count: int) -> Walk:
        """With only so many of its draws."""
        kept, share = slice(len(self.z) - count, None), count / max(len(self.z), 1)
        divergences = round(share * self.divergences)
        return replace(self, z=self.z[kept], log_p=self.log_p[kept], divergences=divergences)

    def rescaled(self, job: Job, z: np.ndarray, symmetry: Symmetry | None) -> Walk:
        """With scales that suit these draws in any labelling, since idle units may come to life."""
        z = symmetry.copies_of(z, _COPIES) if symmetry else z
        roaming = {job.density.model.site_at(i) for u in self.jumps.units for i in u.coordinates}
        roaming.update(symmetry.sites if symmetry else ())
        z = (
            self.jumps.shuffled(job.rng, np.resize(z, (_COPIES, z.shape[1])))
            if self.jumps.units
            else z
        )
        transport = local_transport(job.density, z, roaming) or self.transport
        return replace(self, transport=transport, step_size=None)


def _run(
    job: Job, walks: Sequence[Walk], counts: Sequence[int], adapts: bool, **options: Any
) -> list[tuple[Walk, Segment]]:
    if not walks:
        return []
    nuts = kernel_for(job.density, walks[0].transport.stages)

    def run(chain: int, rng: np.random.Generator) -> tuple[Walk, Segment]:
        walk, options_ = walks[chain], {"chain": chain, **options}
        accept = TARGET_ACCEPTS[walk.slowdowns] * adapts
        start = (
            walk.transport.stages,
            walk.position,
            walk.step_size or first_step_size(job.density.dim),
        )
        segment = nuts.run(rng, *start, counts[chain], target_accept=accept, **options_)
        spent = walk.gradients + segment.gradients
        return replace(walk, position=segment.z[-1], gradients=spent), segment

    return nuts.side_by_side(run, range(len(walks)), job.rng.spawn(len(walks)))


def started(
    job: Job, points: np.ndarray, frame: Gaussian, symmetry: Symmetry | None, jumps: Ambiguous
) -> list[Walk]:
    """`frame` gives the first scales. Units begin in any mode, so that a stuck one shows."""
    if jumps.units:  # all combinations are much alike, so the frame serves as it is
        transport = first_transport(job.density, job.rng, jumps.frame(frame))
        return [Walk.at(point, transport, jumps) for point in jumps.shuffled(job.rng, points)]
    frames = (frame.mean_field().at(point) for point in points)
    transports = [first_transport(job.density, job.rng, each) for each in frames]
    walks = [Walk.at(*start, jumps) for start in zip(points, transports, strict=True)]
    for count in _WINDOWS:
        found = _run(job, walks, [count] * len(walks), True, depth=_WINDOW_DEPTH)
        walks = [walk.rescaled(job, made.z[count // 3 :], symmetry) for walk, made in found]
    return walks


def extended(
    job: Job,
    walks: Sequence[Walk],
    lengths: Sequence[int],
    depth: int = DEPTH,
    on_draws: Callable[[int], Any] = lambda count: None,
) -> list[Walk]:
    """Each with at least so many draws."""
    walks = list(walks)
    short = [i for i, walk in enumerate(walks) if len(walk.z) < lengths[i]]
    untuned = [i for i in short if walks[i].step_size is None]
    counts = [_LAST_WINDOW] * len(untuned)
    found = _run(job, [walks[i] for i in untuned], counts, True, depth=_WINDOW_DEPTH)
    for index, (walk, segment) in zip(untuned, found, strict=True):
        walks[index] = replace(walk, step_size=StepSize.of(np.exp(segment.step_size.log_average)))
    while short := [i for i in short if len(walks[i].z) < lengths[i]]:
        jumps = walks[short[0]].jumps
        counts = [
            min(lengths[i] - len(walks[i].z), _LAP if jumps.units else lengths[i]) for i in short
        ]
        found = _run(job, [walks[i] for i in short], counts, False, depth=depth, on_draws=on_draws)
        made = (np.concatenate([segment[part] for _, segment in found]) for part in (0, 1))
        z, log_p = (np.split(each, np.cumsum(counts)[:-1]) for each in jumps.jumped(job, *made))
        for index, (walk, segment), own, heights in zip(short, found, z, log_p, strict=True):
            walks[index] = replace(
                walk,
                position=own[-1],
                z=np.vstack([walk.z, own]),
                log_p=np.append(walk.log_p, heights),
                divergences=walk.divergences + segment.divergences,
            )
    return walks
