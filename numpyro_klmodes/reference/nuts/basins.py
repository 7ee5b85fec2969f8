"""A reference with no list of modes: chains from many basins, judged on the rows that are asked.

Networks and factor models have more basins than can be listed. If chains from different ones agree
on those rows, their weights do not matter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ...effort import BASIN_CHAINS, NUM_CHAINS, RELIABLE_ESS, Budget
from ...gaussian import Gaussian
from ...gaussian.moments import moments_of, spread
from ...model.identified import focus
from ...model.job import Job
from ...model.symmetry import Symmetry
from ..agreement import classes_of, gaps
from ..ambiguous import NO_UNITS, Ambiguous
from ..partition import Masses, Shape
from ..posterior import Mode, Posterior, ReferenceMethod, Unlisted, pool
from ..problems import DIVERGENCES, LOW_ESS, MAX_DIVERGENCE_RATE, Problem
from ..search import Modes
from .answers import Answers, is_negligible, weighed
from .chains import TARGET_ACCEPTS
from .walks import Walk, extended, started

DEPENDS_ON_WEIGHTS = Problem(
    "unknown_weights",
    "chains in {count} basins disagree on {row}, so the answer depends on those basins' weights, "
    "which could not be settled",
)
FIRST_LOOK = 64  # draws of each chain, the fewest that give an ESS
_SETTLED = 512  # and after which a chain that disagrees is not merely late
_GROWTH = 3  # of the sample, at most, between two looks at it
_FAR_APART = 1.0  # sds between basins, from which a row says nothing without their weights
_ONE = Masses(np.zeros(1), np.zeros(1), is_absolute=False)


@dataclass(frozen=True)
class BasinState:
    """All that it takes to sample on."""

    found: Modes
    frame: Gaussian  # for new chains
    points: np.ndarray  # in many basins
    rows_there: np.ndarray | float = np.nan  # of the question that the chains were chosen for
    untried: tuple[int, ...] = ()  # of the points
    walks: tuple[Walk, ...] = ()
    answers: Answers | None = None  # if basins differ and have been weighed
    masses: Masses = _ONE
    tempered: np.ndarray | None = None  # draws, if they are too many to list
    open_rows: np.ndarray | bool = False  # which depend on weights that are unknown
    is_spent: bool = False

    @property
    def symmetry(self) -> Symmetry | None:
        return self.found.partition.symmetry

    @property
    def is_listed(self) -> bool:
        """Whether the points are all that the search could find."""
        return self.found.unlisted is None

    @property
    def is_open(self) -> bool:
        """Whether longer chains cannot help."""
        return self.tempered is not None or self.open_rows is not False

    @property
    def without_draws(self) -> Self:
        walks = tuple(replace(walk.last(0), gradients=0) for walk in self.walks)
        return replace(self, walks=walks, tempered=None, open_rows=False)


def _farthest_first(rows: np.ndarray) -> tuple[int, ...]:
    """So that the points that differ most in the asked rows get the first chains."""
    rows, order, distance = rows / spread(rows), [0], np.full(len(rows), np.inf)
    for _ in rows[1:]:
        distance = np.fmin(distance, np.abs(rows - rows[order[-1]]).max(axis=1))
        distance[order] = -1
        order.append(int(distance.argmax()))
    return tuple(order)


class Basins:
    """A `BasinState` at work. It lives for one call."""

    def __init__(self, job: Job, method: ReferenceMethod, state: BasinState) -> None:
        self.job, self._method, self.state, self.walks = job, method, state, list(state.walks)
        self._dropped_gradients, self._disagreement = 0, list[Problem]()
        some = state.frame.sample(np.random.default_rng(0), 8)
        self._asked, excused = focus(job.asked, state.symmetry, some)
        self._is_judged = ~np.broadcast_to(excused, self._asked.at(some).shape[1])
        self._among = np.flatnonzero(self._is_judged)
        rows = np.nan_to_num(self.rows(state.points, noisy=False))
        self.is_new_question = not np.array_equal(rows, state.rows_there)
        if self.is_new_question:
            self.state = replace(state, rows_there=rows, untried=_farthest_first(rows))

    @classmethod
    def start(cls, job: Job, method: ReferenceMethod, found: Modes) -> Self:
        """With no chains yet."""
        shapes = found.partition.shapes
        frame = max(shapes, key=lambda shape: shape.log_mass).gaussian
        centres = np.array([shape.gaussian.loc for shape in shapes])
        points = centres if found.unlisted is None else found.unlisted
        return cls(job, method, BasinState(found, frame, points))

    def rows(self, z: np.ndarray, *, noisy: bool = True) -> np.ndarray:
        """The asked rows that have a meaning, or else the log density."""
        if not len(self._among):
            return self.job.density.log_density(z)[:, None]
        return self._asked.at(z, self.job.rng if noisy else None)[:, self._among]

    @cached_property
    def row_names(self) -> np.ndarray:
        names = np.array(self._asked.row_names())[self._among]
        return names if len(names) else np.array(["the log density"])

    def new_walks(self, count: int, spare: Sequence[np.ndarray] = ()) -> list[Walk]:
        """In untried basins, and at the `spare` points when those run out."""
        untried = self.state.points[list(self.state.untried)]
        self.state = replace(self.state, untried=self.state.untried[count:])
        points = np.resize(np.vstack([untried, *spare]), (count, self.job.density.dim))
        return started(self.job, points, self.state.frame, self.state.symmetry, self._jumps)

    @property
    def _jumps(self) -> Ambiguous:
        return NO_UNITS if self.state.is_listed else self.state.found.ambiguous

    def sample(self, budget: Budget, wanted: float) -> Posterior:
        """From `wanted` draws on, until the chains agree and mix, or the budget is spent."""
        self.walks = self.walks or self.new_walks(BASIN_CHAINS)
        with self.job.progress("Running NUTS", "draws") as bar:
            # Chains in poor basins are found before much is spent on them.
            size = min(wanted, max(2 * FIRST_LOOK * len(self.walks), self._count()))
            while True:
                self.walks = extended(
                    self.job, self.walks, self._lengths(size), on_draws=bar.update
                )
                gradients = self._dropped_gradients + sum(walk.gradients for walk in self.walks)
                room = min(budget.draws / self._count(), budget.gradients / max(gradients, 1))
                if room > 2 and self._slow_down():
                    continue
                if self.state.answers is None and self._act_on_disagreement(room):
                    size = max(size, self._count())
                    continue
                posterior = self._pool(budget)
                shortfall = max(budget.ess / posterior.ess, wanted / len(posterior.z) / 1.05)
                is_hopeless = 2 * room * posterior.ess < min(RELIABLE_ESS, budget.ess)
                is_spent = room < 1.05 or (
                    is_hopeless and self._count() >= _SETTLED * len(self.walks)
                )
                is_spent |= self.state.is_open
                if shortfall <= 1 or is_spent:
                    break
                size = max(size, len(posterior.z)) * min(1.1 * shortfall, _GROWTH, room)
        state = replace(self.state, walks=tuple(self.walks), is_spent=is_spent)
        return replace(posterior, state=state).with_problems(self._problems(posterior))

    def _count(self) -> int:
        return sum(len(walk.z) for walk in self.walks)

    def _labels(self) -> np.ndarray:
        """Each chain's answer."""
        if (answers := self.state.answers) is None:
            return np.zeros(len(self.walks), int)
        return answers(np.array([walk.position for walk in self.walks]))

    def _lengths(self, size: float) -> list[int]:
        labels = self._labels()
        shares = self.state.masses.shares[labels] / np.bincount(labels)[labels]
        return [int(np.ceil(max(share * size, FIRST_LOOK * bool(size)))) for share in shares]

    def _divergence_rate(self) -> float:
        return sum(walk.divergences for walk in self.walks) / self._count()

    def _slow_down(self) -> bool:
        """Whether the chains that diverge start again, with smaller steps."""
        guilty = [
            index
            for index, walk in enumerate(self.walks)
            if walk.divergences > max(MAX_DIVERGENCE_RATE * len(walk.z), 1)
            and walk.slowdowns + 1 < len(TARGET_ACCEPTS)
        ]
        if self._divergence_rate() <= MAX_DIVERGENCE_RATE or not guilty:
            return False
        for index in guilty:
            walk = self.walks[index].rescaled(self.job, self.walks[index].z, self.state.symmetry)
            self.walks[index] = replace(walk.last(0), slowdowns=walk.slowdowns + 1)
        return True

    def _act_on_disagreement(self, room: float) -> bool:
        """Whether chains were replaced, or their basins weighed."""
        rows = [self.rows(walk.z) for walk in self.walks]
        labels, self._disagreement = classes_of(rows), []
        if not labels.any():
            return False
        members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        sets = [np.vstack([self.walks[i].z for i in each]) for each in members]
        if (poor := is_negligible(self.job, sets)[labels]).any() and room > 1:
            self._replace(poor)
            return True
        first, *others = (np.vstack([rows[i] for i in each]) for each in members)
        apart = np.max([gaps(first, other) for other in others], axis=0)
        self._disagreement = [
            DEPENDS_ON_WEIGHTS(count=len(sets), row=self.row_names[apart.argmax()])
        ]
        if min(len(walk.z) for walk in self.walks) < _SETTLED and room > _GROWTH:
            return False
        answers = Answers.of(self._asked, self._among, sets) if len(self._among) else None
        found = answers and weighed(self.job, answers, sets, self.state.symmetry)
        if isinstance(found, np.ndarray):
            self.state = replace(self.state, tempered=found)
        elif answers and (masses := found):
            order = np.argsort(-masses.log_z, kind="stable")
            self.state = replace(
                self.state, answers=answers.reordered(order), masses=masses.of(order)
            )
            self._disagreement = []
            return True
        elif answers or room < _GROWTH:
            is_open = self._is_judged.copy()
            is_open[self._among] = apart > _FAR_APART
            self.state = replace(self.state, open_rows=is_open)
        return False

    def _replace(self, poor: np.ndarray) -> None:
        self._dropped_gradients += sum(self.walks[i].gradients for i in np.flatnonzero(poor))
        kept = [self.walks[i] for i in np.flatnonzero(~poor)]
        self.walks = kept + self.new_walks(
            int(poor.sum()), [walk.position for walk in kept] * BASIN_CHAINS
        )

    def _pool(self, budget: Budget) -> Posterior:
        z, answers = np.vstack([walk.z for walk in self.walks]), self.state.answers
        z = z if self.state.tempered is None else self.state.tempered
        z = z[: len(z) // NUM_CHAINS * NUM_CHAINS]
        labels = answers(z) if answers else np.zeros(len(z), int)
        modes = []
        for label, log_mass in enumerate(self.state.masses.log_z):
            frame = moments_of(own := z[labels == label], correlated=False).correlated()
            modes.append(Mode(Shape(frame, log_mass), frame, own))
        return pool(
            self.job,
            self._method,
            modes,
            self.state.masses,
            independent=False,
            judged=self.rows,
            budget=budget,
            searched=self.state.found.searched,
            ambiguous=self._jumps,
            unlisted=Unlisted(self.state.symmetry, answers, len(self.walks)),
            sound_for=tuple(self._asked.names),
        )

    def _problems(self, posterior: Posterior) -> Iterator[Problem]:
        yield from (*self.state.found.problems, *self._disagreement)
        if not self._disagreement and posterior.ess < (
            needed := min(RELIABLE_ESS, posterior.budget.ess)
        ):
            yield LOW_ESS(ess=posterior.ess, needed=needed)
        if (rate := self._divergence_rate()) > MAX_DIVERGENCE_RATE:
            yield DIVERGENCES(period=1 / rate)
