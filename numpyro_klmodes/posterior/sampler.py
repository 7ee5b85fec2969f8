"""Tuned NUTS chains in every mode, and the draws they have made so far."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from ..numerics.chains import NUM_CHAINS, spread_effective_size
from ..numerics.gaussian import Gaussian, refit
from .modes import Modes, feasible_draw, initial_stride
from .nuts import Segment, Stride
from .partition import Partition, Shape, degrees_of_freedom
from .target import Target

TARGET_ACCEPTS = (0.8, 0.95, 0.99)
MAX_DIVERGENCE_RATE = 2e-4
_WARMUP_DRAWS = 100
_PILOT_DRAWS = (100, 200, 400, 400)  # per chain, for each attempt at a frame
_LAP_DRAWS = 200  # with several modes, a chain that has left its own is put back this often
_NEARLY_GAUSSIAN = 0.4  # sd of log p − log frame, over the fourth root of the dimension
_MUCH_WIDER, _RESHAPED = np.log(5), np.log(1.6)


@dataclass(frozen=True)
class Tuning:
    frame: Gaussian
    positions: np.ndarray  # of each chain
    stride: Stride | None = None  # None before warm-up
    caution: int = 0  # index into TARGET_ACCEPTS
    short: bool = False  # paths, which suits a mode that is close to its frame


@dataclass(frozen=True)
class Record:
    """A segment of a chain, with each draw assigned to a mode."""

    source: int  # the mode that the chain was tuned to
    chain: int
    z: np.ndarray
    log_p: np.ndarray
    labels: np.ndarray
    relabelled: np.ndarray
    divergences: int


class Sampler:
    def __init__(self, target: Target, rng: np.random.Generator, modes: Modes) -> None:
        self.target, self.rng, self.modes = target, rng, modes
        self.partition = modes.partition
        self.records: list[Record] = []
        self.gradients = 0
        self.on_draws: Any = _ignore
        self.tunings = [
            Tuning(shape.gaussian, self._first_positions(shape.gaussian, starts))
            for shape, starts in zip(self.partition.shapes, modes.starts, strict=True)
        ]

    def fork(self, target: Target, rng: np.random.Generator) -> "Sampler":
        """A copy that can sample on while this one stays as it is."""
        fork = copy.copy(self)
        fork.target, fork.rng, fork.on_draws = target, rng, _ignore
        fork.records, fork.tunings = list(self.records), list(self.tunings)
        return fork

    def _first_positions(self, frame: Gaussian, starts: np.ndarray | None) -> np.ndarray:
        if starts is None:
            return np.array(
                [feasible_draw(self.target, self.rng, frame) for _ in range(NUM_CHAINS)]
            )
        return starts[np.linspace(0, len(starts) - 1, NUM_CHAINS).astype(int)]

    def draws_in(self, mode: int) -> tuple[np.ndarray, np.ndarray]:
        """The draws assigned to a mode and their log densities, chain after chain."""
        widths = [tuning.frame.log_det / tuning.frame.dim for tuning in self.tunings]
        # A chain tuned to a much wider mode sticks when it lands in this one.
        usable = [r for r in self.records if widths[r.source] < widths[mode] + _MUCH_WIDER]
        usable.sort(key=lambda record: record.chain)
        z = [record.z[record.labels == mode] for record in usable]
        log_p = [record.log_p[record.labels == mode] for record in usable]
        return np.concatenate([np.empty((0, self.target.dim)), *z]), np.concatenate([[], *log_p])

    def record(self, source: int, chain: int, z: np.ndarray, log_p: np.ndarray, bad: int) -> None:
        assignment = self.partition.assign(z)
        self.records.append(
            Record(
                source, chain, assignment.z, log_p, assignment.labels, assignment.relabelled, bad
            )
        )

    def _run(self, mode: int, strides: list[Stride], count: int, **options: Any) -> list[Segment]:
        nuts, tuning = self.target.nuts, self.tunings[mode]
        segments = nuts.side_by_side(
            lambda chain, rng, z, stride: nuts.run(
                rng, tuning.frame, z, stride, count, chain=chain, on_draws=self.on_draws, **options
            ),
            range(NUM_CHAINS),
            self.rng.spawn(NUM_CHAINS),
            tuning.positions,
            strides,
        )
        self.gradients += sum(segment.gradients for segment in segments)
        positions = np.array([segment.z[-1] for segment in segments])
        if len(self.tunings) > 1:
            labels, positions, _ = self.partition.assign(positions)
            for chain in np.flatnonzero(labels != mode):
                visited = self.partition.assign(segments[chain].z)
                own = visited.z[visited.labels == mode]
                positions[chain] = self.rng.choice(own) if len(own) else tuning.positions[chain]
        self.tunings[mode] = replace(tuning, positions=positions)
        return segments

    def _warm_up(self, mode: int) -> None:
        laps = 1 if len(self.tunings) == 1 else 5
        strides = [initial_stride(self.target.dim)] * NUM_CHAINS
        target_accept = TARGET_ACCEPTS[self.tunings[mode].caution]
        for _ in range(laps):
            segments = self._run(mode, strides, _WARMUP_DRAWS // laps, target_accept=target_accept)
            strides = [segment.stride for segment in segments]
        size = np.exp(np.median([stride.log_average for stride in strides]))
        self.tunings[mode] = replace(self.tunings[mode], stride=Stride.of(min(size, 1.5)))

    def sample(self, mode: int, count: int) -> None:
        """`count` more draws in each chain of a mode."""
        if self.tunings[mode].stride is None:
            self._warm_up(mode)
        lap = count if len(self.tunings) == 1 else _LAP_DRAWS
        for done in range(0, count, lap):
            tuning = self.tunings[mode]
            strides: list = [tuning.stride] * NUM_CHAINS
            segments = self._run(mode, strides, min(lap, count - done), short=tuning.short)
            for chain, segment in enumerate(segments):
                self.record(mode, chain, segment.z, segment.log_p, segment.divergences)

    def _restart(self, mode: int, **changes: Any) -> None:
        self.tunings[mode] = replace(self.tunings[mode], stride=None, short=False, **changes)
        self.records = [record for record in self.records if record.source != mode]

    def tune(self, mode: int, max_gradients: float) -> None:
        """Sample, and start again in a better frame or with smaller steps, until neither helps."""
        for count in _PILOT_DRAWS:
            self.sample(mode, count)
            (z, log_p), tuning = self.draws_in(mode), self.tunings[mode]
            if len(z) < count or self.gradients > max_gradients:
                return
            ess = float(np.median(spread_effective_size(tuning.frame.whiten(z).T)))
            frame = refit(tuning.frame, z, ess)
            if np.abs(tuning.frame.log_stretches(frame)).max() > _RESHAPED:
                self._restart(mode, frame=frame)
            elif not self.slow_down(mode):
                misfit = np.std(log_p - tuning.frame.log_density(z)) / tuning.frame.dim**0.25
                short = misfit < _NEARLY_GAUSSIAN and not tuning.caution
                self.tunings[mode] = replace(tuning, short=bool(short))
                return
        self.sample(mode, _PILOT_DRAWS[0])

    def slow_down(self, mode: int) -> bool:
        """Discard the mode's draws and take smaller steps, if it diverges and that may help."""
        caution = self.tunings[mode].caution + 1
        if caution == len(TARGET_ACCEPTS) or self.divergence_rate(mode) <= MAX_DIVERGENCE_RATE:
            return False
        self._restart(mode, caution=caution)
        return True

    def divergence_rate(self, mode: int) -> float:
        """Of the divergences that point to a region no chain explores."""
        own = [record for record in self.records if record.source == mode]
        divergences = sum(record.divergences for record in own)
        if not divergences or self._has_obstacle(mode):
            return 0.0
        return divergences / sum(len(record.z) for record in own)

    def _has_obstacle(self, mode: int) -> bool:
        """Whether paths can hit a bound, which NaN is not, or a narrower mode that has chains."""
        frame = self.tunings[mode].frame
        reach = special.chdtri(frame.dim, 1e-7)
        for other in (tuning.frame for tuning in self.tunings):
            narrower = (frame.log_det - other.log_det) / frame.dim > _MUCH_WIDER / 2
            if narrower and frame.distance2(other.loc) < reach:
                return True
        z = self.draws_in(mode)[0]
        some = np.vstack([z[np.argsort(-frame.distance2(z))[:64]], z[:: max(len(z) // 192, 1)]])
        noise = np.asarray(np.random.default_rng(0).standard_normal(some.shape))
        nearby = some + frame.stretch(noise)
        return bool(np.mean(self.target.raw_log_density(nearby) == -np.inf) > 0.01)

    def reshape_partition(self, log_masses: np.ndarray) -> None:
        """Fit each mode's shape to its draws, and assign all draws again."""
        shapes, symmetry = [], self.partition.symmetry
        for mode, shape in enumerate(self.partition.shapes):
            z = self.draws_in(mode)[0]
            if len(z) >= _PILOT_DRAWS[0] and np.isfinite(log_masses[mode]):
                gaussian = refit(self.tunings[mode].frame, z, len(z) / 3)
                pivot = symmetry.pivot(z) if symmetry else None
                shape = Shape(gaussian, log_masses[mode], pivot, degrees_of_freedom(gaussian, z))
            shapes.append(shape)
        self.partition = Partition(tuple(shapes), symmetry)
        records, self.records = self.records, []
        for old in records:
            self.record(old.source, old.chain, old.z, old.log_p, old.divergences)


def _ignore(count: int) -> None:
    pass
