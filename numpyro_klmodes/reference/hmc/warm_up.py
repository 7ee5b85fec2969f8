"""A step size, a path length and scales for many chains, learned from all of them together."""

from dataclasses import dataclass, replace

import numpy as np
from tqdm.auto import tqdm

from ... import effort
from ...effort import HMC_CHAINS
from ...model.job import Job
from ...transport.stages import PulledBack, Transport
from .paths import Move, Points, moved, points_at

_ACCEPTANCE = 0.85
_QUARTER_TURN = np.pi / 2  # after which a standard normal has forgotten where it was
_SETTLING, _WINDOW = 8, 10  # moves
_NOISE = 0.3  # of a log ratio of sds
_SLACK = 10.0  # nats
_ENOUGH = 0.45  # progress, under which longer paths are tried
_WORTH_LONGER = 1.5  # times the progress, for paths twice as long


@dataclass(frozen=True)
class Tuned:
    transport: Transport
    points: Points
    size: float
    length: float = _QUARTER_TURN
    gradients: int = 0

    @property
    def steps(self) -> int:
        return int(np.clip(round(self.length / self.size), 1, effort.MAX_HMC_STEPS))

    def after_move(self, job: Job, slack: float = 0.0) -> tuple[Tuned, Move]:
        # Longer paths vary, or they would bring most coordinates back to where they were.
        steps = self.steps
        if self.length > _QUARTER_TURN:
            steps = max(round(steps * job.rng.uniform(0.3, 1.7)), 1)
        stages, spent = self.transport.stages, 2 * steps * HMC_CHAINS
        move = moved(job.density, job.rng, stages, self.points, self.size, steps, slack)
        return replace(self, points=move.points, gradients=self.gradients + spent), move


def warmed_up(job: Job, transport: Transport, rivals: np.ndarray) -> Tuned:
    """From the transport. Up to half start at `rivals`, and stay apart if those are modes."""
    density, white = job.density, job.rng.standard_normal((HMC_CHAINS, job.density.dim))
    rivals = rivals[: HMC_CHAINS // 2]
    white[HMC_CHAINS - len(rivals) :] = transport.stages.whiten(rivals) if len(rivals) else 0
    for _ in range(12):
        points = points_at(density, transport.stages, white)
        if (is_inside := np.isfinite(points.log_p)).all():
            break
        white = np.where(is_inside[:, None], white, white / 2)
    tuned, progress = Tuned(transport, points, min(2.5 * density.dim**-0.25, 1.0)), 0.0
    with job.progress("Tuning HMC", "moves") as bar:
        tuned = _adapted(job, tuned, _SETTLING, bar)[0]
        for window in range(effort.HMC_WINDOWS):
            before, (tuned, z) = progress, _adapted(job, tuned, _WINDOW, bar)
            progress = _progress(job, z[:, : HMC_CHAINS // 2])
            if progress > _ENOUGH or window + 1 == effort.HMC_WINDOWS:
                break
            tuned = _rescaled(job, tuned, z)
            if progress > _WORTH_LONGER * before and tuned.steps < effort.MAX_HMC_STEPS:
                tuned = replace(tuned, length=2 * tuned.length)
        return tuned


def _adapted(job: Job, tuned: Tuned, count: int, bar: tqdm) -> tuple[Tuned, np.ndarray]:
    """With its draws, as (move, chain, coordinate)."""
    z = []
    for index in range(count):
        tuned, move = tuned.after_move(job, _SLACK * (index < count / 2))
        # The first half, as a chain that is stuck in another mode would stop the rest.
        gap = (
            move.acceptance[: HMC_CHAINS // 2].mean() - _ACCEPTANCE - move.divergences / HMC_CHAINS
        )
        growth = np.exp(max(gap, -0.9) * (1.5 if count == _SETTLING else 0.6))
        tuned = replace(tuned, size=min(tuned.size * growth, _QUARTER_TURN))
        z.append(move.points.z)
        bar.update()
    return tuned, np.array(z)


def _rescaled(job: Job, tuned: Tuned, z: np.ndarray) -> Tuned:
    """With scales between those of the draws and of their gradients, where both plainly differ."""
    frame, outer, _ = transport = tuned.transport
    white = transport.stages.whiten(z.reshape(-1, z.shape[2]))
    slopes = PulledBack(job.density, transport.stages).with_gradients(white)[1]
    with np.errstate(all="ignore"):
        change = np.nan_to_num(np.log(white.std(axis=0) / slopes.std(axis=0)), posinf=0, neginf=0)
    scales = np.exp((change - change.clip(-_NOISE, _NOISE)).clip(-4, 4) / 2)
    points = points_at(
        job.density,
        (transport := Transport(frame.scaled(scales), outer)).stages,
        tuned.points.white / scales,
    )
    return replace(tuned, transport=transport, points=points)


def _progress(job: Job, z: np.ndarray) -> float:
    """One less the correlation of consecutive draws, in the slower entries of the slowest site."""
    jumps = np.mean(np.diff(z, axis=0) ** 2, axis=(0, 1)) / 2
    shares = job.density.model.split(jumps / z.var(axis=(0, 1)).clip(1e-300)).values()
    return min(float(np.quantile(own, 0.1)) for own in shares if own.size)
