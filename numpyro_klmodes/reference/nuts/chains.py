"""Tuned NUTS chains in every mode, and the draws they have made so far."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from ... import effort
from ...compat.step_size import StepSize
from ...effort import NUM_CHAINS
from ...gaussian import Gaussian
from ...gaussian.moments import refit
from ...model.job import Job
from ...transport.choose import first_transport
from ...transport.profiles import Profile
from ...transport.scouting import Scouted
from ...transport.stages import Transport
from ..kernel import (
    MAX_DEPTH,
    Segment,
    feasible_draw,
    first_step_size,
    kernel_for,
    quarter_turn_depth,
)
from ..partition import MUCH_WIDER, Partition, Shape, degrees_of_freedom
from ..posterior import Mode
from ..search import Modes

TARGET_ACCEPTS = (0.8, 0.9, 0.96, 0.99)  # at first, and after each bout of doubt
_EACH = range(NUM_CHAINS)
_WARMUP_DRAWS = 100  # as only the step size adapts
PILOT_DRAWS = (100, 200, 400, 400)  # per chain, for each attempt at a frame
_LAP_DRAWS = 200  # with several modes, a chain that has left its own is put back this often


@dataclass(frozen=True)
class Tuning:
    frame: Gaussian  # in the model's coordinates
    transport: Transport  # in which the chains run
    positions: np.ndarray  # of each chain
    step_size: StepSize | None = None  # None before warm-up
    slowdowns: int = 0  # the times that doubt has raised the target acceptance
    short: bool = False  # paths, which suits a mode that is close to its transport
    profiles: tuple[Profile, ...] | None = None  # of its drivers; None before a survey
    drivers: tuple[int, ...] = ()
    rebuilt_from: tuple[int, ...] = ()  # the number of draws behind each rebuild of the transport


@dataclass(frozen=True)
class Record:
    """A segment of a chain, with each draw assigned to a mode."""

    source: int  # the mode that the chain was tuned to
    chain: int
    z: np.ndarray
    log_p: np.ndarray
    labels: np.ndarray
    switches: int
    divergences: int
    gradients: int


@dataclass(frozen=True)
class ChainState:
    """All that it takes to sample on."""

    found: Modes
    partition: Partition
    tunings: tuple[Tuning, ...]
    records: tuple[Record, ...] = ()
    gradients: int = 0
    is_spent: bool = False  # the budget

    @property
    def without_draws(self) -> Self:
        return replace(self, records=(), gradients=0)


class Chains:
    """A `ChainState` at work. It lives for one call."""

    def __init__(self, job: Job, state: ChainState) -> None:
        self.job, self.found, self.partition = job, state.found, state.partition
        self.tunings, self.records = list(state.tunings), list(state.records)
        self.gradients = state.gradients
        self.on_draws: Any = lambda count: None

    @classmethod
    def start(cls, job: Job, found: Modes) -> Self:
        def tuning(frame: Gaussian, starts: np.ndarray | None, scouted: Scouted | None) -> Tuning:
            if starts is None:
                starts = np.array([feasible_draw(job.density, job.rng, frame) for _ in _EACH])
            spaced = starts[np.linspace(0, len(starts) - 1, NUM_CHAINS).astype(int)]
            if scouted:
                return Tuning(
                    frame,
                    scouted.transport,
                    spaced,
                    slowdowns=1,
                    rebuilt_from=(effort.SCOUTING_DRAWS * frame.dim,),
                    profiles=scouted.profiles,
                    drivers=tuple(scouted.drivers),
                )
            return Tuning(frame, first_transport(job.density, job.rng, frame), spaced)

        tunings = map(
            tuning,
            (shape.gaussian for shape in found.partition.shapes),
            found.starts,
            found.scouted,
            strict=True,
        )
        return cls(job, ChainState(found, found.partition, tuple(tunings)))

    def state(self, *, is_spent: bool) -> ChainState:
        made = tuple(self.tunings), tuple(self.records), self.gradients
        return ChainState(self.found, self.partition, *made, is_spent)

    def mode(self, mode: int) -> Mode:
        shape, frame = self.partition.shapes[mode], self.tunings[mode].frame
        return Mode(shape, frame, self.draws_in(mode)[0], self.rate(mode, "switches"))

    def rate(self, mode: int, events: str) -> float:
        own = [record for record in self.records if record.source == mode]
        return sum(getattr(r, events) for r in own) / max(sum(len(r.z) for r in own), 1)

    def draws_in(self, mode: int) -> tuple[np.ndarray, np.ndarray]:
        """The draws assigned to a mode and their log densities, chain after chain."""
        widths = [tuning.frame.log_det / tuning.frame.dim for tuning in self.tunings]
        # A chain tuned to a much wider mode sticks when it lands in this one.
        usable = [r for r in self.records if widths[r.source] < widths[mode] + MUCH_WIDER]
        usable.sort(key=lambda record: record.chain)
        z = [record.z[record.labels == mode] for record in usable]
        log_p = np.concatenate([[], *(record.log_p[record.labels == mode] for record in usable)])
        return np.concatenate([np.empty((0, self.job.density.dim)), *z]), log_p

    def record(
        self, source: int, chain: int, z: np.ndarray, log_p: np.ndarray, *counts: int
    ) -> None:
        """`counts` are those of the divergences and the gradients."""
        labels, z, _ = assignment = self.partition.assign(z)
        self.records.append(Record(source, chain, z, log_p, labels, assignment.switches, *counts))

    def _run(self, mode: int, steps: list[StepSize], count: int, **options: Any) -> list[Segment]:
        tuning = self.tunings[mode]
        nuts = kernel_for(self.job.density, stages := tuning.transport.stages)
        segments = nuts.side_by_side(
            lambda chain, rng, z, step: nuts.run(
                rng, stages, z, step, count, chain=chain, on_draws=self.on_draws, **options
            ),
            _EACH,
            self.job.rng.spawn(NUM_CHAINS),
            tuning.positions,
            steps,
        )
        self.gradients += sum(segment.gradients for segment in segments)
        positions = np.array([segment.z[-1] for segment in segments])
        if len(self.tunings) > 1:
            labels, positions, _ = self.partition.assign(positions)
            for chain in np.flatnonzero(labels != mode):
                visited = self.partition.assign(segments[chain].z)
                own = visited.z[visited.labels == mode]
                positions[chain] = self.job.rng.choice(own) if len(own) else tuning.positions[chain]
        self.adjust(mode, positions=positions)
        return segments

    def _warm_up(self, mode: int) -> None:
        laps = 1 if len(self.tunings) == 1 else 5
        steps = [first_step_size(self.job.density.dim)] * NUM_CHAINS
        target_accept = TARGET_ACCEPTS[self.tunings[mode].slowdowns]
        for _ in range(laps):
            segments = self._run(mode, steps, _WARMUP_DRAWS // laps, target_accept=target_accept)
            steps = [segment.step_size for segment in segments]
        size = np.exp(np.median([step.log_average for step in steps]))
        self.adjust(mode, step_size=StepSize.of(min(size, 1.5)))

    def sample(self, mode: int, count: int) -> None:
        """`count` more draws in each chain of a mode."""
        if self.tunings[mode].step_size is None:
            self._warm_up(mode)
        lap = count if len(self.tunings) == 1 else _LAP_DRAWS
        for done in range(0, count, lap):
            tuning = self.tunings[mode]
            steps: list = [tuning.step_size] * NUM_CHAINS
            depth = quarter_turn_depth(tuning.frame.dim) if tuning.short else MAX_DEPTH
            segments = self._run(mode, steps, min(lap, count - done), depth=depth)
            for chain, segment in enumerate(segments):
                self.record(mode, chain, *segment[:4])

    def adjust(self, mode: int, **changes: Any) -> None:
        self.tunings[mode] = replace(self.tunings[mode], **changes)

    def restart(self, mode: int, **changes: Any) -> None:
        """Discard the draws of the mode's chains, which warm up again with these settings."""
        self.adjust(mode, step_size=None, short=False, **changes)
        self.records = [record for record in self.records if record.source != mode]

    def divergence_rate(self, mode: int) -> float:
        """Of the divergences that point to a region no chain explores."""
        rate = self.rate(mode, "divergences")
        return rate if rate and not self._has_obstacle(mode) else 0.0

    def _has_obstacle(self, mode: int) -> bool:
        """Whether paths can hit a bound, which NaN is not, or a narrower mode that has chains."""
        frame = self.tunings[mode].frame
        reach = special.chdtri(frame.dim, 1e-7)
        for other in (tuning.frame for tuning in self.tunings):
            narrower = (frame.log_det - other.log_det) / frame.dim > MUCH_WIDER / 2
            if narrower and frame.distance2(other.loc) < reach:
                return True
        z = self.draws_in(mode)[0]
        some = np.vstack([z[np.argsort(-frame.distance2(z))[:64]], z[:: max(len(z) // 192, 1)]])
        noise = np.asarray(np.random.default_rng(0).standard_normal(some.shape))
        nearby = some + frame.stretch(noise)
        return bool(np.mean(self.job.density.raw_log_density(nearby) == -np.inf) > 0.01)

    def reshape_partition(self, log_masses: np.ndarray) -> None:
        """Fit each mode's shape to its draws, and assign all draws again."""
        shapes, symmetry = [], self.partition.symmetry
        for mode, shape in enumerate(self.partition.shapes):
            z = self.draws_in(mode)[0]
            if len(z) >= PILOT_DRAWS[0] and np.isfinite(log_masses[mode]):
                gaussian = refit(self.tunings[mode].frame, z)
                pivot = symmetry.pivot(z) if symmetry else None
                shape = Shape(gaussian, log_masses[mode], pivot, degrees_of_freedom(gaussian, z))
            shapes.append(shape)
        self.partition = Partition(tuple(shapes), symmetry)
        records, self.records = self.records, []
        for old in records:
            self.record(old.source, old.chain, old.z, old.log_p, old.divergences, old.gradients)
