"""Fit a guide by SVI from many starts, and sort the results into distinct optima."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.initialization import init_to_uniform

from ..adapters.guide import FlatGuide
from ..adapters.guide_setup import parts_of
from ..adapters.inputs import same_values
from ..adapters.layouts import location_params
from ..numerics.gaussian import Gaussian
from ..posterior.starts import Starts
from ..posterior.symmetry import Symmetry, find_symmetry
from ..posterior.target import Target
from .draws import (
    Estimate,
    GuideDraws,
    GuideSampler,
    gaussian_elbos,
    log_weights,
    mean_of,
    noise_batches,
    read_gaussian,
    write_gaussian,
)
from .polish import distinct_optima
from .settle import settle
from .svi import WINDOW, CustomLoss, ManyStarts, stacked

_SUMMARY_DRAWS = 2000


@dataclass(frozen=True)
class Solution:
    params: dict[str, Any]
    elbo: Estimate
    means: dict[str, np.ndarray]
    losses: np.ndarray = field(default_factory=lambda: np.empty(0))
    converged: bool = True
    starts: int = 1


class Fitter:
    def __init__(
        self, flat: FlatGuide, target: Target, rng: np.random.Generator, progress_bar: bool
    ) -> None:
        self.flat, self.target, self.rng, self.progress_bar = flat, target, rng, progress_bar
        self.initial = {**target.model.own_params, **flat.trainable(flat.initial_params)}
        self.sampler = GuideSampler(flat, target, self.initial)
        self._keeps_own_start = False

    def runner(self, loss: Any, count: int) -> ManyStarts:
        return ManyStarts(self.flat, self.target, lambda _: loss, self.initial, count)

    def starts(
        self, count: int, init: Mapping | None, fold: bool
    ) -> tuple[np.ndarray, Symmetry | None]:
        """Start points, the densest first, and the relabellings to fold."""
        starts = Starts(self.target, self.rng)
        z, log_p = starts.usable(self.target.affordable(3e7, 2 * count, 32 * count))
        symmetry = find_symmetry(self.target, z[np.argsort(-log_p)[:16:4]]) if fold else None
        # One start is the guide's own, and if the user chose that one, it comes first.
        parts = parts_of(self.flat.guide)
        chosen = any(getattr(p, "init_loc_fn", None) is not init_to_uniform for p in parts)
        self._keeps_own_start = init is None and (count > 1 or chosen)
        if init is not None:
            return start_at(self.target, z[log_p.argmax()], init)[None], symmetry
        # The lowest are so far out that they would spend all their steps coming back.
        near = z[log_p >= np.quantile(log_p, 0.25 if self.target.dim <= 10 else 0.6)]
        return np.concatenate(
            [z[log_p.argmax()][None], np.resize(near, (count - 1, len(z.T)))]
        ), symmetry

    def params_at(self, z: np.ndarray) -> dict[str, Any]:
        params = stacked(self.initial, len(z))
        located = location_params(self.flat, z, self.target.constrain(z))
        moved = self._drag(params, z) if located is None else {**params, **located}
        moved = jax.tree.map(np.array, moved)
        if self._keeps_own_start:
            for new, own in zip(jax.tree.leaves(moved), jax.tree.leaves(params), strict=True):
                new[-1] = own[-1]
        return moved

    def _drag(self, params: dict, z: np.ndarray) -> dict:
        """Start a guide that has no location parameter by fitting it to a small ball."""

        def make_loss(point: jax.Array) -> CustomLoss:
            def loss(key: jax.Array, params: Mapping) -> jax.Array:
                draw = self.flat.draw(key, params)
                return draw.log_q + jnp.sum((draw.z - point) ** 2) / (2 * 0.2**2)

            return CustomLoss(loss)

        dragger = ManyStarts(self.flat, self.target, make_loss, self.initial, len(z))
        reach = np.maximum(np.abs(z).max(axis=1) / WINDOW, 0.02)
        for step_size in (reach, reach, np.full(len(z), 0.02)):
            params = dragger.advance(self.rng, params, step_size, z)[1]
        return params

    def _some_wide(self, params: dict, z: np.ndarray) -> dict:
        """A narrow start slides off to one side, and never finds an optimum that spans modes."""
        assert self.sampler.layout is not None
        low, middle, high = np.quantile(z, [0.25, 0.5, 0.75], axis=0)
        spread = np.where(self.target.model.is_real, (high - low).clip(1, 30), 1)
        for start, share in zip(range(7, len(z) - 1, 8), itertools.cycle([0.5, 0.25, 1])):
            wide = write_gaussian(self.sampler.layout, Gaussian(middle, share * spread))
            for name, value in wide.items():
                params[name][start] = value
        return params

    def gaussian_solutions(
        self, runner: ManyStarts, z: np.ndarray, symmetry: Symmetry | None
    ) -> list[Solution]:
        """SVI picks each start's basin; the Gaussian optimiser then finds its optimum."""
        target, layout = self.target, self.sampler.layout
        assert layout is not None
        runs = runner.run(
            self.rng,
            self._some_wide(self.params_at(z), z),
            max_steps=target.affordable(1e9 / len(z), WINDOW, 5 * WINDOW),
            progress_bar=self.progress_bar,
            step_sizes=(0.05,),
            patience=1,
        )
        ends = {
            i: read_gaussian(layout, runs.params_of(i)) for i in np.argsort(runs.final_losses())
        }
        basins = distinct_optima(target, self.rng, ends, layout.rank, symmetry, self.progress_bar)
        batches = noise_batches(target, self.rng)
        solutions = [
            replace(
                self.from_gaussian(basin.fit.gaussian, batches),
                losses=runs.losses[basin.starts[0]],
                converged=basin.fit.converged,
                starts=len(basin.starts),
            )
            for basin in basins
        ]
        return sorted(solutions, key=lambda solution: -solution.elbo.value)

    def from_gaussian(self, gaussian: Gaussian, batches: list[np.ndarray]) -> Solution:
        assert self.sampler.layout is not None
        values = self.target.constrain(gaussian.colour(batches[0]))
        return Solution(
            write_gaussian(self.sampler.layout, gaussian),
            mean_of(gaussian_elbos(self.target, gaussian, batches)),
            {name: value.mean(axis=0) for name, value in values.items()},
        )

    def svi_solutions(
        self, runner: ManyStarts, params: dict, symmetry: Symmetry | None, loss_is_elbo: bool
    ) -> list[Solution]:
        """Run SVI to the end, group the starts whose draws agree, and settle each group."""
        objective = runner.objective  # compiles while SVI runs
        runs = runner.run(self.rng, params, progress_bar=self.progress_bar)
        order = np.argsort([-e.value for e in self._minus_losses(runner, runs.params)]).tolist()
        # Where params are identified, the starts that share an optimum average out their noise.
        layout = self.sampler.layout
        identified = layout is not None and layout.rank is None and symmetry is None
        ends = []
        for best, *others in self._grouped({i: runs.params_of(i) for i in order}, symmetry):
            pooled = [best, *(start for start in others if identified and runs.converged[start])]
            params = jax.tree.map(lambda leaf, rows=pooled: leaf[rows].mean(axis=0), runs.params)
            params, converged = settle(objective, self.rng, params, bool(runs.converged[best]))
            ends.append((params, converged, runs.losses[best], 1 + len(others)))
        solutions = []
        for group in self._grouped({i: end[0] for i, end in enumerate(ends)}, symmetry):
            solution = self.solution_at(*ends[group[0]][:3])
            if loss_is_elbo and np.isnan(solution.elbo.value):
                one = stacked(ends[group[0]][0], 1)
                solution = replace(solution, elbo=self._minus_losses(runner, one)[0])
            solutions.append(replace(solution, starts=sum(ends[i][3] for i in group)))
        return sorted(solutions, key=lambda s: -s.elbo.value) if loss_is_elbo else solutions

    def _grouped(self, params: dict[int, dict], symmetry: Symmetry | None) -> list[list[int]]:
        if len(params) == 1:
            return [list(params)]
        groups: list[tuple[GuideDraws, list[int]]] = []
        for index, each in params.items():
            draws = self.sampler.draw(self.rng, each, _SUMMARY_DRAWS)
            members = next((group for seen, group in groups if _alike(draws, seen, symmetry)), None)
            if members is None:
                groups.append((draws, members := []))
            members.append(index)
        return [members for _, members in groups]

    def solution_at(
        self, params: Mapping, converged: bool, losses: np.ndarray | None = None
    ) -> Solution:
        target, elbo = self.target, Estimate(np.nan, np.nan)
        draws = self.sampler.draw(self.rng, params, min(20_000, 2**24 // target.dim))
        own = target.model.own_params
        moved = not all(same_values(params.get(name, value), value) for name, value in own.items())
        if not (self.flat.no_density or moved):
            elbo = mean_of(log_weights(target, draws))
        means = {name: value.mean(axis=0) for name, value in draws.values.items()}
        params = {**target.model.own_params, **params}
        return Solution(params, elbo, means, np.empty(0) if losses is None else losses, converged)

    def _minus_losses(self, runner: ManyStarts, params: dict) -> list[Estimate]:
        """Minus the loss of each start, over the draws at which it is finite."""
        count = len(jax.tree.leaves(params)[0])
        frozen = params, np.zeros(count), np.zeros((count, self.target.dim))
        losses = np.hstack([runner.advance(self.rng, *frozen)[2] for _ in range(3)])
        finite = [row[np.isfinite(row)] for row in losses]
        return [mean_of(-row if len(row) > 1 else np.array([np.nan])) for row in finite]


def _alike(a: GuideDraws, b: GuideDraws, symmetry: Symmetry | None) -> bool:
    ours, theirs = (draws.z[np.isfinite(draws.z).all(axis=1)] for draws in (a, b))
    if not len(ours) or not len(theirs):
        return len(ours) == len(theirs)
    if symmetry:
        ours = symmetry.apply(ours, symmetry.orders(ours, symmetry.pivot(theirs)))
    first, second = (np.quantile(z, [0.16, 0.5, 0.84], axis=0) for z in (ours, theirs))
    unit = np.maximum(first[2] - first[0], second[2] - second[0]) / 2
    unit = np.where(unit > 0, unit, 0.05 * (1 + np.abs(second[1])))  # a point mass
    return bool(np.all(np.abs(first - second) < 0.6 * unit))


def start_at(target: Target, default: np.ndarray, init: Mapping) -> np.ndarray:
    """The point with the constrained values `init`, and `default` at the other sites."""
    latents = target.model.latents
    if not isinstance(init, Mapping):
        raise TypeError(f"init must be a dict of values by site, not a {type(init).__name__}.")
    values = target.constrain(default[None])
    for name, value in init.items():
        if name not in latents:
            raise ValueError(f"init names {name!r}, but the latent sites are {list(latents)}.")
        try:
            values[name] = np.broadcast_to(np.asarray(value, float), latents[name].shape)[None]
        except ValueError:
            raise ValueError(
                f"init[{name!r}] has shape {np.shape(value)}; the site's is {latents[name].shape}."
            ) from None
    z, _, inside = target.unconstrain_program({n: np.asarray(v, float) for n, v in values.items()})
    start = default.copy()
    for (name, site), is_inside in zip(latents.items(), inside[0], strict=True):
        if name in init and not (is_inside and np.isfinite(z[0, site.span]).all()):
            raise ValueError(f"init[{name!r}] is outside the site's support, or on its edge.")
        start[site.span] = z[0, site.span] if name in init else default[site.span]
    return start
