"""NumPyro's SVI from many starts at once, each with its own falling step size."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import optim
from numpyro.infer import ELBO, SVI, Trace_ELBO, TraceEnum_ELBO

from .. import effort
from ..compat.keys import EXAMPLE_KEY, as_key, random_keys
from ..guides.fitted import FittedGuide
from ..guides.flat import FlatGuide
from ..guides.set_up import without_minibatches
from ..model.density import Density
from ..model.job import Job
from ..model.sites import all_rows
from ..montecarlo import Estimate, mean_of
from .settle import Objective, settle

WINDOW = 200  # steps in one compiled call; Adam restarts with each, forgetting early gradients
_STEP_SIZES = (0.05, 0.02, 0.007, 0.002)  # each until the start stands still


@dataclass(frozen=True)
class Runs:
    params: dict[str, Any]  # each leaf has a leading axis over starts
    losses: list[np.ndarray]
    converged: np.ndarray

    def params_of(self, start: int) -> dict[str, Any]:
        return jax.tree.map(lambda leaf: leaf[start], self.params)

    def final_losses(self) -> np.ndarray:
        recent = np.array([np.median(losses[-WINDOW // 2 :]) for losses in self.losses])
        return np.nan_to_num(recent, nan=np.inf, posinf=np.inf)


class CustomLoss(ELBO):
    """A function of (key, params) in the form that `SVI` calls."""

    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def loss_with_mutable_state(self, key: Any, params: Any, *_: Any, **__: Any) -> dict:
        return {"loss": self.function(key, params), "mutable_state": None}


def elbo_loss(flat: FlatGuide, density: Density, most_particles: int) -> Any:
    # NumPyro updates mutable state only with one particle.
    most = 1 if flat.has_state or density.model.resists_batching else most_particles
    kind = TraceEnum_ELBO if flat.draws_summed_sites else Trace_ELBO
    return kind(num_particles=min(effort.PARTICLES(density, 1 / most_particles), most))


def _model_for(flat: FlatGuide, trained: Collection[str]) -> Callable:
    model = flat.model.holding_still(flat.model.fixed.keys() - trained)
    if summation := flat.model.summation:
        return summation.enumerable(model) if flat.draws_summed_sites else summation.marginal(model)
    return model


def stacked(params: Mapping, count: int) -> dict[str, Any]:
    return jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], count, axis=0), dict(params))


class ManyStarts:
    """`make_loss` maps a point, which differs from start to start, to a NumPyro loss.

    The model's own params are trained if `example_params` names them, and held still otherwise.
    """

    def __init__(
        self, job: Job, flat: FlatGuide, make_loss: Callable, example_params: Mapping, count: int
    ) -> None:
        self._job, self._flat, self._make_loss, density = job, flat, make_loss, job.density
        self._example = jax.tree.map(np.asarray, dict(example_params))
        args, kwargs = density.model.args, density.model.kwargs

        def window(row: tuple) -> tuple:
            params, step_size, key, point = row
            svi, first = self._start(params, step_size, key, point)
            origin, unravel = ravel_pytree(svi.optim.get_params(first.optim_state))

            def step(carry: tuple, _: None) -> tuple:
                state, position, total = carry
                forward = density.model.forward_mode
                new, loss = svi.update(state, *args, forward_mode_differentiation=forward, **kwargs)
                moved = ravel_pytree(svi.optim.get_params(new.optim_state))[0]
                # One overflow must not end a start, so such a step is skipped.
                kept, position = jax.tree.map(
                    lambda a, b: jnp.where(jnp.isfinite(moved).all(), a, b),
                    (new._replace(rng_key=None), moved),
                    (state._replace(rng_key=None), position),
                )
                return (kept._replace(rng_key=new.rng_key), position, total + position), loss

            losses: jax.Array
            (state, last, total), losses = jax.lax.scan(
                step, (first, origin, 0 * origin), length=WINDOW
            )
            drift = jnp.max(jnp.abs(last - origin)) / (step_size * np.sqrt(WINDOW))
            mutable = {n: v for n, v in (state.mutable_state or {}).items() if n in params}
            ends = ({**mutable, **svi.constrain_fn(unravel(x))} for x in (last, total / WINDOW))
            return *ends, losses, drift

        row = self._example, np.float64(0), EXAMPLE_KEY, density.model.example
        # In at least two batches, which run side by side.
        self._window = density.rows(window, row, max_batch=-(-count // 2), steps=WINDOW)

    def _start(
        self, params: Mapping, step_size: Any, key: jax.Array, point: Any
    ) -> tuple[SVI, Any]:
        flat, loss = self._flat, self._make_loss(point)
        svi = SVI(_model_for(flat, params), flat.guide, optim.Adam(step_size), loss)
        key = as_key(key, for_any_sampler=flat.may_use_any_sampler)
        return svi, svi.init(key, *flat.model.args, init_params=params, **flat.model.kwargs)

    @cached_property
    def objective(self) -> Objective:
        """The loss on fixed keys, around any params, with the step in SVI's own coordinates."""
        model = self._job.density.model

        def start(key: jax.Array, params: Mapping) -> tuple:
            svi, state = self._start(params, 0.0, key, model.example)
            return svi, state, *ravel_pytree(svi.optim.get_params(state.optim_state))

        def evaluate(key: jax.Array, params: Mapping, step: jax.Array) -> tuple:
            svi, state, origin, unravel = start(key, params)
            pair = svi.model, svi.guide
            if model.cost.work < effort.COSTLY:  # to end free of a minibatch's noise
                pair = all_rows(svi.model), without_minibatches(svi.guide, trains=True)

            def loss(step: jax.Array) -> tuple:
                moved = {**params, **svi.constrain_fn(unravel(origin + step))}
                arguments = state.rng_key, moved, *pair, *model.args
                value = svi.loss.loss(*arguments, **model.kwargs)
                return value, (value, moved)

            derivative = jax.jacfwd if model.forward_mode else jax.grad
            gradient, (value, moved) = derivative(loss, has_aux=True)(step)
            return value, gradient, moved

        size = jax.eval_shape(lambda *given: start(*given)[2], EXAMPLE_KEY, self._example).size
        program = self._job.density.rows(
            evaluate, EXAMPLE_KEY, self._example, np.zeros(size), max_batch=16
        )
        return Objective(program, size, self._job.density)

    def advance(
        self, params: dict, step_sizes: np.ndarray, points: np.ndarray
    ) -> tuple[dict, dict, np.ndarray, np.ndarray]:
        """One window: last params, averaged params, losses, and drift in random-walk units."""
        return self._window(
            (params, step_sizes, random_keys(self._job.rng, len(step_sizes)), points)
        )

    def minus_losses(self, params: dict) -> list[Estimate]:
        """Minus the loss of each start, over the draws at which it is finite."""
        count = len(jax.tree.leaves(params)[0])
        frozen = params, np.zeros(count), np.zeros((count, self._job.density.dim))
        losses = np.hstack([self.advance(*frozen)[2] for _ in range(3)])
        finite = [row[np.isfinite(row)] for row in losses]
        return [mean_of(-row if len(row) > 1 else np.array([np.nan])) for row in finite]

    def run(
        self,
        params: dict,
        max_steps: int = effort.MAX_SVI_STEPS,
        step_sizes: tuple[float, ...] = _STEP_SIZES,
        patience: int | None = None,
    ) -> Runs:
        """Lower a start's step size once it has stood still for `patience` windows."""
        patience = patience or effort.PATIENCE(self._job.density)
        params = jax.tree.map(np.array, params)
        count = len(jax.tree.leaves(params)[0])
        averages = jax.tree.map(np.array, params)
        size = sum(leaf[0].size for leaf in jax.tree.leaves(params))
        stages, quiet = np.zeros(count, int), np.zeros(count, int)
        history: list[list[np.ndarray]] = [[] for _ in range(count)]
        with self._job.progress("Running SVI", "steps") as bar:
            for _ in range(max(max_steps // WINDOW, 1)):
                active = np.flatnonzero(stages < len(step_sizes))
                if not len(active):
                    break
                last, mean, losses, drift = self.advance(
                    jax.tree.map(lambda leaf, rows=active: leaf[rows], params),
                    np.array(step_sizes)[stages[active]],
                    np.zeros((len(active), self._job.density.dim)),
                )
                for start, window, moved in zip(active, losses, drift, strict=True):
                    history[start].append(window)
                    still = moved < 1 + np.sqrt(2 * np.log(size)) and not _falling(history[start])
                    quiet[start] = quiet[start] + 1 if still else 0
                _blend(params, last, active, np.ones(len(active)))
                _blend(averages, mean, active, 1 / np.maximum(quiet[active], 1))
                settled = quiet >= patience
                stages[settled], quiet[settled] = stages[settled] + 1, 0
                bar.update(WINDOW)
        return Runs(averages, [np.concatenate(h) for h in history], stages == len(step_sizes))


def _blend(old: dict, new: dict, rows: np.ndarray, weights: np.ndarray) -> None:
    for kept, fresh in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
        weight = weights.reshape(-1, *[1] * (kept.ndim - 1))
        kept[rows] = (1 - weight) * kept[rows] + weight * fresh


def _falling(windows: list[np.ndarray]) -> bool:
    """Whether the last window's loss is clearly under that of a few windows ago."""
    if len(windows) < 2:
        return True
    before, after = (w[np.isfinite(w)] for w in (windows[-min(len(windows), 4)], windows[-1]))
    if min(len(before), len(after)) < 2:
        return not len(after)
    error = np.sqrt(2 / len(after)) * np.subtract(*np.quantile(after, [0.84, 0.16])) / 2
    return bool(np.median(before) - np.median(after) > 4 * error + 1e-3)


def _run_from(job: Job, guide: FittedGuide) -> tuple[ManyStarts, Callable[[], dict]]:
    flat, density = guide.sampler.flat, job.density
    start, loss = flat.trainable(guide.params), elbo_loss(flat, density, 8)
    runner, steps = (
        ManyStarts(job, flat, lambda _: loss, start, 1),
        effort.RETRAINING_STEPS(density),
    )
    return runner, lambda: runner.run(stacked(start, 1), steps, (0.01, 0.002)).params_of(0)


def trained(job: Job, guide: FittedGuide) -> dict:
    """The guide's params after more SVI, with the model's held still."""
    return {**guide.params, **_run_from(job, guide)[1](), **job.density.model.own_params}


def retrained(job: Job, guide: FittedGuide) -> dict:
    """The same, and then settled at the nearest optimum."""
    runner, run = _run_from(job, guide)
    objective = runner.objective  # compiles while SVI runs
    found = settle(objective, job.rng, run(), stood_still=True)[0]
    return {**guide.params, **found, **job.density.model.own_params}
