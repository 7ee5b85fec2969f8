"""The mode of a large model, the coordinates in which it is sampled, and signs of other modes."""

from typing import NamedTuple

import numpy as np

from ... import effort
from ...gaussian import Gaussian, independent
from ...gaussian.curvature import low_rank_curvature
from ...gaussian.fit import GaussianFit
from ...model.job import Job
from ...model.starts import Starts
from ...model.symmetry_search import find_symmetry
from ...results.reference import Searched
from ...transport.stages import PulledBack, Stages, Transport
from ...transport.strands.fit import Fitted, fit_strands, plain_strands
from ...transport.strands.layout import Layout, layout_of
from ..posterior import Request
from ..problems import IMPROPER, Problem
from ..search.blocks import Blocks
from ..search.branches import branch_peaks
from ..search.candidates import NEGLIGIBLE
from ..search.improper import runaway_sites
from .paths import paths_for

OTHER_MODES = Problem("other_modes", "{sign}, and HMC does not weigh modes")

_FIRST_SCALE = 0.1  # as for an autoguide
_ELBO_NOISE = 2.0  # nats, for the root of the dimension
_NOTABLE_STRETCH = np.log(1.5)  # of an axis that the strands leave; less is not worth a new kernel
_MAX_PEAKS, _SUSPECTS = 4, 64  # of a mixture or of scans, that are fitted; units that are weighed


class Framed(NamedTuple):
    transport: Transport
    rivals: np.ndarray  # draws of other optima that may hold mass
    searched: Searched
    problems: tuple[Problem, ...]

    @property
    def is_improper(self) -> bool:
        return any(problem.code == IMPROPER.code for problem in self.problems)


def framed(job: Job, request: Request, *, stops_at_a_sign: bool = False) -> Framed | None:
    """None if it is to stop at the first sign of another mode, and meets one."""
    density, starts = job.density, Starts(job.density, job.rng)
    blind, log_p = starts.usable(effort.STARTS(density))
    signs = []
    if symmetry := job.fold_relabellings and find_symmetry(density, blind, log_p):
        signs.append(f"{', '.join(symmetry.sites)} can be relabelled")
    if signs and stops_at_a_sign:
        return None
    blind = blind[np.argsort(-log_p)[: effort.STRAND_STARTS(density)]]
    guides = (z for z in request.guide_draws if np.isfinite(density.log_density(z[:4])).all())
    seeds = [independent(np.median(z, axis=0), _scales(z)) for z in guides]
    seeds = seeds[:2] + [independent(z, _FIRST_SCALE) for z in blind]
    layout = layout_of(density, seeds[0].sample(job.rng, 1)[0], seeds[0].sd)
    plain = Stages((plain_strands(job, layout, seeds[0]),))
    paths_for(density, Transport(_standard(job), plain).stages)  # which compiles meanwhile
    fits = _distinct_fits(job, layout, seeds, [])
    peaks = branch_peaks(density, frame := fits[0].frame)[:_MAX_PEAKS]
    fits = _distinct_fits(job, layout, [frame.at(z) for z in peaks], fits)
    best = fits[0]
    rough = GaussianFit(best.frame, best.elbo, True, best.frame)
    if sites := runaway_sites(density, job.rng, rough):
        if stops_at_a_sign:
            return None
        improper = IMPROPER(sites=", ".join(sites[:3]))
        return Framed(
            Transport(_standard(job), plain), blind[:0], Searched(len(blind)), (improper,)
        )
    blocks = Blocks(job, starts, best.frame.loc, best.frame.sd, (), layout.units(density.dim))
    summits = [summit.loc for summit, _ in blocks.summits(best.frame.loc, best.frame.sd)]
    if summits and blocks.rugged:
        signs.append(f"{density.model.site_at(min(blocks.rugged))} has many peaks")
    if signs and stops_at_a_sign:
        return None
    peaks = [z for z in summits if not best.is_near(z)][:_MAX_PEAKS]
    best, *others = _distinct_fits(job, layout, [best.frame.at(z) for z in peaks], fits)
    floor = best.elbo - NEGLIGIBLE - _ELBO_NOISE * density.dim**0.5
    noise = job.rng.standard_normal((2, density.dim))
    rivals = [fit.stage.image(noise[:1]).z for fit in others if fit.elbo > floor]
    ambiguous = blocks.redrawn(best.frame.loc, best.frame.sd, [], may_scan=False, most=_SUSPECTS)[1]
    if count := len(ambiguous.units):
        labels = np.arange(2).repeat(count).reshape(2, -1)
        rivals.insert(0, ambiguous.carried(best.stage.image(noise).z, labels))  # as only some start
    outer, units = Stages((best.stage,)), sum(map(len, blocks.layers))
    return Framed(
        Transport(_leftovers(job, outer), outer),
        np.vstack([noise[:0], *rivals]),
        Searched(len(blind), np.nan, units, len(blocks.scanned), blocks.scan_points),
        tuple(OTHER_MODES(sign=sign) for sign in signs[:1]),
    )


def _scales(z: np.ndarray) -> np.ndarray:
    """Of a guide, which may be a point."""
    return np.where((sd := np.nanstd(z, axis=0)) > 1e-6 * np.abs(z[0]), sd, _FIRST_SCALE)


def _standard(job: Job) -> Gaussian:
    return independent(np.zeros(job.density.dim))


def _distinct_fits(
    job: Job, layout: Layout, seeds: list[Gaussian], known: list[Fitted]
) -> list[Fitted]:
    """Best first."""
    known = list(known)
    for seed in seeds:
        known += filter(None, [fit_strands(job, layout, seed, known)])
    return sorted(known, key=lambda fit: -np.nan_to_num(fit.elbo, nan=-np.inf))


def _leftovers(job: Job, outer: Stages) -> Gaussian:
    """For the directions that cut across units, such as a constraint on their sum."""
    density, products = job.density, effort.HESSIAN_PRODUCTS(job.density)
    if density.dim <= products:  # then all are global, or few enough for warm-up to scale
        return _standard(job)
    with np.errstate(all="ignore"):
        found = low_rank_curvature(
            PulledBack(density, outer).with_gradients, _standard(job), job.rng, products
        )
    stretches = np.abs(np.log(found.stretches))
    return found if stretches.max(initial=0) > _NOTABLE_STRETCH else _standard(job)
