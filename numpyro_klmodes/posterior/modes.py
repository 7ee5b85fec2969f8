"""From candidates to modes: those between which NUTS moves freely are one."""

from dataclasses import dataclass

import numpy as np

from ..numerics.gaussian import Gaussian, refit
from ..numerics.progress import progress
from .nuts import Stride
from .partition import Partition, Shape
from .search import Candidate, Search
from .symmetry import Symmetry
from .target import Target

MAX_CANDIDATES = 400
_MAX_ROUNDS = 40
_FREE_FLOW = 0.1  # exits per draw; NUTS crosses a valley of about 1.5 nats this often
_LAPS, _LAP_DRAWS = 8, 20


@dataclass(frozen=True)
class Modes:
    partition: Partition
    starts: tuple[np.ndarray | None, ...]  # draws that span each merged mode
    num_starts: int
    stopped_early: bool
    runaway_sites: tuple[str, ...]


def feasible_draw(target: Target, rng: np.random.Generator, frame: Gaussian) -> np.ndarray:
    for shrink in 0.5 ** np.arange(12):
        z = frame.colour(shrink * rng.standard_normal(frame.dim))
        log_p, gradient = target.at(z)
        if np.isfinite(log_p) and np.isfinite(gradient).all():
            return z
    return frame.loc


def initial_stride(dim: int) -> Stride:
    return Stride.of(dim**-0.25)


def find_modes(
    target: Target,
    rng: np.random.Generator,
    hints: np.ndarray | None,
    *,
    fold: bool,
    progress_bar: bool,
    use_nuts: bool = True,
) -> Modes:
    """Search until rounds stop bringing new modes."""
    with progress(progress_bar, "Searching for modes", "rounds") as bar:
        search = Search(target, rng, fold)
        flows = Flows(target, rng, search.symmetry)
        groups: list[list[Candidate]] = []
        last_news, finished = 0, False
        for round_ in range(1, _MAX_ROUNDS + 1):
            search.next_round(hints if round_ == 1 else None)
            seen = {id(candidate) for group in groups for candidate in group}
            candidates = [c for c in search.candidates if search.matters(c)]
            groups = flows.groups(candidates) if use_nuts else [[c] for c in candidates]
            if len(groups) > 1 and any(seen.isdisjoint(map(id, group)) for group in groups):
                last_news = round_
            patience = 2 if len(groups) == 1 else max(4, last_news // 2)
            finished = round_ - last_news >= patience or bool(search.runaway_sites)
            bar.set_postfix(modes=len(groups), refresh=False)
            bar.update()
            if finished or len(search.candidates) > MAX_CANDIDATES:
                break
    shapes, starts = zip(*map(flows.merged, groups), strict=True)
    return Modes(
        Partition(shapes, search.symmetry),
        starts,
        search.num_starts,
        not finished,
        tuple(search.runaway_sites),
    )


class Flows:
    """Short NUTS runs from each candidate, and the traffic they show between candidates."""

    def __init__(self, target: Target, rng: np.random.Generator, symmetry: Symmetry | None) -> None:
        self._target, self._rng, self._symmetry = target, rng, symmetry
        self._pilots: dict[int, np.ndarray] = {}  # by candidate: (lap, draw, coordinate)
        self._visits: dict[int, np.ndarray] = {}  # by candidate: the draws assigned to it

    def _pilot(self, candidate: Candidate, rng: np.random.Generator) -> np.ndarray:
        # Every lap starts afresh in the candidate, so a chain that leaves cannot stay away.
        nuts, frame = self._target.nuts, candidate.gaussian
        stride = initial_stride(frame.dim)
        for _ in range(_LAPS):
            z = feasible_draw(self._target, rng, frame)
            stride = nuts.run(rng, frame, z, stride, 6, target_accept=0.8).stride
        stride = Stride.of(min(np.exp(stride.log_average), 1.0))
        starts = [feasible_draw(self._target, rng, frame) for _ in range(_LAPS)]
        return np.array([nuts.run(rng, frame, z, stride, _LAP_DRAWS).z for z in starts])

    def groups(self, candidates: list[Candidate]) -> list[list[Candidate]]:
        if len(candidates) == 1:
            return [candidates]
        new = [candidate for candidate in candidates if id(candidate) not in self._pilots]
        pilots = self._target.nuts.side_by_side(self._pilot, new, self._rng.spawn(len(new)))
        self._pilots.update(zip(map(id, new), pilots, strict=True))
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
        partition = Partition(tuple(c.shape for c in candidates), self._symmetry)
        z = np.array([self._pilots[id(candidate)] for candidate in candidates])
        labels, aligned, _ = partition.assign(z.reshape(-1, z.shape[-1]))
        self._visits = {id(c): aligned[labels == i] for i, c in enumerate(candidates)}
        after = labels.reshape(count, _LAPS, _LAP_DRAWS)
        before = np.roll(after, 1, axis=2)
        before[:, :, 0] = np.arange(count)[:, None]
        flow = np.zeros((count, count))
        np.add.at(flow, (before, after), 1)
        return flow

    def merged(self, group: list[Candidate]) -> tuple[Shape, np.ndarray | None]:
        best = max(group, key=lambda candidate: candidate.elbo)
        if len(group) == 1:
            return best.shape, None
        z = np.concatenate([self._visits[id(candidate)] for candidate in group])
        if self._symmetry and best.pivot:
            z = self._symmetry.apply(z, self._symmetry.orders(z, best.pivot))
        pivot = self._symmetry.pivot(z) if self._symmetry else None
        return Shape(refit(best.gaussian, z, len(z) / 5), best.elbo, pivot), z
