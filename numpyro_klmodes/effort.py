"""How much work each step may do, and how large things may get.

No budget reads a clock, so the same key gives the same result under any load. They count work: the
array elements that a gradient of the model touches. 1e9 of it takes about a second.
"""

from dataclasses import dataclass, replace
from typing import Protocol

# Sizes
MAX_LATENTS = 500_000  # so that a few dozen draws still fit into memory
MAX_NUTS_LATENTS = 10_000  # up to which NUTS is worth trying where other methods are in doubt
MANY_LATENTS = 100  # from which sampling, not compiling, is the cost of an audit
LARGE = 1000  # latents, from which a model is sampled by its structure
MANY_ROWS = 5e6  # work per gradient, from which a reference without MCMC is tried first
DENSE_LIMIT = 500  # dimensions, above which nothing builds a square matrix
MAX_RANK = 32  # of the correlations that are kept above that
MAX_COMPUTED_ROWS = 10_000  # of deterministic and derived values together
MAX_STARTS = 1024  # of one fit
BLOCK_ROWS = 128  # rows handled at once, which bounds the temporaries

# Precision
NUM_CHAINS = 4
TARGET_ESS = 4000  # puts an sd within about 1%
RELIABLE_ESS = 1000  # and this within about 2%
OWN_RUN_ESS = 400  # at which the user's run stands as it is; r̂ is then about 1.01
MAX_DRAWS = 100_000  # of a reference
AUDIT_ROUNDS = 4  # each triples the reference's ESS
MAX_SVI_STEPS = 30_000  # of one start

# Work per gradient from which a model counts as costly: it goes to the accelerators, and its fits
# use minibatches and stand-ins.
COSTLY = 10**6

_ANY, _FREE = 10**9, float("inf")  # no bound on a count; items that need no evaluation


class Costed(Protocol):
    """A density, as far as budgets go."""

    dim: int
    work: float  # of one gradient


@dataclass(frozen=True)
class Allowance:
    """A count that falls as the model's cost rises: as many as fit into `work`, within bounds."""

    work: float
    least: int | Allowance  # which may itself give way for the costliest models
    most: int = _ANY
    elements: int | None = None  # bounds the count times the dimension, for memory

    def __call__(self, density: Costed, each: float = 1) -> int:
        """`each` is the number of gradients that one item costs."""
        least = self.least if isinstance(self.least, int) else self.least(density)
        most = min(self.most, self.elements // density.dim if self.elements else _ANY)
        return int(min(max(self.work / each / density.work, least), most))


PLAIN_DRAWS = Allowance(_FREE, 64, 20_000, 2**24)  # of a guide or of an approximation
PROBES = Allowance(3e7, 32, 256)  # for a sign of trouble that would show in most of them

# The mode search
SEARCH_ROUNDS, MAX_CANDIDATES = 40, 400  # past either, it counts as unfinished
PRIOR_DRAWS = Allowance(3e7, 256, 4096, 2**21)  # the pool that starts come from
STARTS = Allowance(3e7, Allowance(1e8, 16, 64), 1024)  # from which the first climb's is chosen
CLIMBS = Allowance(4e6, Allowance(1e8, 2, 6), 20)  # in a round, from each kind of start
BASIN_CLIMBS = Allowance(2e6, 8, 24)  # from whose ends chains start, where modes are not listed
SWARM = Allowance(1e6, 0, 256, 2**13)  # further ones, that climb all at once
SWARM_STEPS, MAX_BRANCHES = 60, 64  # of those; components of a mixture that are climbed alone
COSTLY_CLIMBS = 3  # in a round, where each takes a walk or a redraw of all units
CLIMB_EVALUATIONS = 300  # a climb that needs more is taken to have no peak
SCREENED = Allowance(4e8, Allowance(1e9, 32, 256), 2**17, 2**21)  # points in a round
VALLEY_DRAWS = Allowance(1e6, 1, 4096)  # for the ELBO on the way between two candidates
RECURRENCES = Allowance(3e7, 64, 2048)  # far points, at which a periodic mode may come back
WALL_PROBES = Allowance(3e8, 32, 512, 2**21)  # steps from the draws, in search of NaN
WALL_ORIGINS = Allowance(1e8, 8, 64)  # draws beyond a wall that are traced back to it

# The search by block
BLOCK_SEARCHES = 8  # from one mode after another
MAX_UNIT, MAX_UNIT_LINKS, MAX_LAYERS_OF_UNITS = 8, 64, 8  # a unit's coordinates; those they touch
LINK_PROBES = Allowance(2e9, 0, 2 * MAX_NUTS_LATENTS)  # gradients, to find the units
REDRAWS = Allowance(1e7, 8, 32)  # of every unit
LISTED_COMBINATIONS = Allowance(_FREE, 4, 64, 256)  # of the units' modes; more make a product
SCAN_PILOT, SCAN_REFINEMENTS = 32, 16  # points of a coordinate's first grid; rounds after it
SCANNED_COORDINATES = Allowance(1e9, 0, 256)
SCAN_POINTS = Allowance(1e10, 256, 2**21)  # of one grid
MAX_SUMMITS, OVERRUN_SUMMITS = 200, 24  # of scans, that are followed; and if there are more
SCAN_CLIMBS = Allowance(3e6, 4, 256)  # from its peaks, by each of two rankings
SEARCHING_PARTICLES = Allowance(1e6, 0, 48)  # in each tempered run from the prior
DEEP_STARTS = Allowance(3e6, 2, 8)  # poor ends that are improved block by block

# Gaussian fits
FIT_ROUNDS, MINOR_ROUNDS = 40, 6  # the second for a far worse optimum of a costly model
ROUGH_DRAWS = Allowance(3e5, 8, 256)  # enough to find a basin
FINE_DRAWS = Allowance(2e7, 64, 4096)  # enough to pin its optimum down
ELBO_DRAWS = Allowance(4e6, 64, 1024)  # enough for the ELBO there, which is flat
EVALUATIONS = Allowance(3e8, 5, 25)  # of all the draws, in a round
FIRST_EVALUATIONS = Allowance(3e8, 3, 100)  # on a few draws, from a start that may be far off
BASIN_ROUNDS = Allowance(3e6, 8, 40)  # to follow a start to a known optimum
HESSIAN_PRODUCTS = Allowance(2e7, 24, 128)  # to find low-rank axes
END_DRAWS = Allowance(_FREE, 8, 8000, 2**22)  # for the mode masses of a converged guide
BATCH_DRAWS = Allowance(1e7, 32, 1024, 2**20)  # in each batch behind a reported ELBO
BATCHES = Allowance(2e10, 3, 12)  # whose spread is its error

# Transports
MAX_SHARED = 24  # coordinates on which pseudo-observations depend
MAX_JOINT_BLOCK = 64  # entries of a site, as each gradient then takes a Cholesky factor
MAX_CANDIDATE_DRIVERS, MAX_DRIVERS, MAX_LAYERS, MAX_MARGINS = 64, 6, 3, 256
MAX_SLID = 12  # coordinates whose far tails are probed
FIRST_DRAWS = 200  # from the search's Gaussian, to which the first centring is fitted
TRANSPORT_DRAWS = Allowance(2e9, 400, 8000, 2**21)  # to which a later one is
DRIVER_DRAWS = Allowance(2e8, 400, 2000, 2**20)  # in which a finding looks for them
SCOUTING_DRAWS = 6  # for each dimension
EXPLORATIONS, SCOUTED_STOPS = 3, 32  # sets of walks; and stops around the last
PEAK_STOPS, RETURNING_STOPS = 30, 8  # on the way to their start; and back there from a climb
WALK_STOPS = 10  # in each direction along a driver, which reach 50 sds
CORRECTIONS = 3  # of the other drivers, at one stop
PEAK_EVALUATIONS = 20  # of the gradient, for each of those
REBUILDS = 3  # of a mode's transport

# Large models
GLOBALS = Allowance(_FREE, 8, 96, 2 * 10**7)  # coordinates that every local unit may follow
HMC_CHAINS = 8  # a multiple of NUM_CHAINS
HMC_ESS = 400  # at first, which puts an sd within about 3.5%
HMC_WINDOWS, MAX_HMC_STEPS = 5, 256  # of warm-up; of one path, each of two gradients
STRAND_STARTS = Allowance(5e5, 1, 3)  # blind ones
STRAND_ROUNDS = Allowance(2e9, 12, 30)  # of Newton's method, for each global
RIVAL_ROUNDS = Allowance(5e7, 2, 20)  # from a further start
STRAND_CLIMB = Allowance(1e7, 8, 40)  # evaluations in one of those, to move the mean
TAIL_DRAWS = Allowance(_FREE, 16, 4000, 2**23)  # of the chains, that a far tail is held against
CROSS_DRAWS = Allowance(3e8, 2, 8)  # at which each global's pull on the rest is measured

# NUTS
GRADIENTS = Allowance(1e11, 600_000, 4_000_000)  # of one reference
GRADIENTS_PER_CALL = Allowance(3e8, 8, 100_000)  # short enough for Ctrl-C to get through
LEAPFROG_WORK = 8000  # besides the gradient
FRUGAL_WORK = 6e9  # from which an audit stops short of the target ESS until it needs it
KEPT_DRAWS = 10**8  # times dimensions
BRIDGE_DRAWS = Allowance(1e9, 4000, elements=2**23)  # from the proposal, for a mass

# Basins that are not listed
BASIN_CHAINS = 8  # a multiple of NUM_CHAINS
BASIN_CLIMB_EVALUATIONS = 80  # as warm-up does the rest
MANY_MODES = 12  # from which those that agree on the asked rows are not listed
TEMPERED_RUNS = 8  # independent runs, whose spread is the error
TEMPERED_BATCHES = 4  # of so many runs, at most
TEMPERED_PARTICLES = Allowance(2e6, 32, 256)  # in each

# The local reference
CONFIRMING_DRAWS = Allowance(3e9, 400, 20_000)  # for importance sampling
RESPONSES = Allowance(1e7, 8, 64)  # coordinates solved for above the dense limit
RESPONSE_DRAWS = Allowance(1e9, Allowance(1e8, 4, 8), 256)  # shared by all solves
RESPONSE_ROUNDS = Allowance(2e8, 2, 20)  # to the optimum that is tilted
CONDITIONAL_DRAWS = Allowance(1e7, 8, 256)  # to fit the unsolved coordinates

# Checks
MANY_JUDGED = 10_000  # coordinates, from which a guide that fails on its rows gets no joint checks
WEIGHTED_DRAWS = Allowance(1e9, Allowance(2e10, 200, 1000))  # for the ELBO, k̂ and support
SLOPE_DRAWS = Allowance(5e8, 64, 1024, 2**23)  # at which the two gradients are compared
STEEP_DRAWS = Allowance(3e8, 96, 384)  # at which the posterior's steepest directions are sought
CURVATURE_STEPS = Allowance(2e7, 10, 100)  # of the search for the worst sd ratio
VOID_DRAWS = Allowance(5e8, 200, 2000)  # of each side, whose densities are compared

# SVI and the other divergences
START_POOL = Allowance(3e7, 1)  # screened for a fit's starts
PARTICLES = Allowance(5e3, 1, 8)  # in an SVI step, while they are nearly free
BASIN_STEPS = Allowance(1e9, 200, 1000)  # of SVI, before the Gaussian optimiser takes over
RETRAINING_STEPS = Allowance(2e9, 1000, 6000)  # to see what more SVI would gain
PATIENCE = Allowance(3e4, 4, 12)  # windows of standing still, before the step size falls
SETTLING_KEYS = Allowance(1e9 / 60, 16, 512)  # fixed ones, on which a loss is climbed
SETTLING_EVALUATIONS = Allowance(1e9, 15, 60)  # of all those, in a round
SETTLING_PRODUCTS = Allowance(1e9, 50, 1600)  # for the curvature of the loss
FORWARD_ESS = Allowance(6e8, TARGET_ESS, 60_000)  # a forward fit is as good as its moments
MEMBERS = Allowance(_FREE, 64, 5000, 2**22)  # of an ensemble
PROPAGATION_DRAWS = Allowance(3e8, 4096, 16_384)  # for the tilted moments


DRAWS_PER_ESS = 2.4  # what whitened NUTS needs for squared deviations


def rebuild_work(density: Costed) -> float:
    """That of the sampling which a new transport, with its kernel and its pilot, must save."""
    return 6e9 + 200_000 * density.work


def gradients_per_ess(dim: int) -> float:
    """Of NUTS on a standard normal."""
    return DRAWS_PER_ESS * max(7, 4 * dim**0.25)


@dataclass(frozen=True)
class Budget:
    """What a reference should reach, and may spend on it."""

    ess: float = TARGET_ESS
    draws: int = MAX_DRAWS
    gradients: int = 0  # or, if none are given, as many as the model's cost allows
    is_frugal: bool = False  # so that it settles for a reliable ESS, where the target is costly

    @classmethod
    def for_audit(cls, dim: int) -> Budget:
        """A large or hard model starts with fewer draws; the audit asks for more if undecided."""
        return cls(RELIABLE_ESS if dim > MANY_LATENTS else TARGET_ESS, is_frugal=True)

    def at_a_cost_of(self, work_per_ess: float) -> Budget:
        is_costly = self.is_frugal and work_per_ess * self.ess > FRUGAL_WORK
        return replace(self, ess=min(self.ess, RELIABLE_ESS)) if is_costly else self

    def on(self, density: Costed) -> Budget:
        draws = min(self.draws, KEPT_DRAWS // density.dim)
        return replace(self, draws=draws, gradients=self.gradients or GRADIENTS(density))

    def guide_draws(self, reference_draws: int) -> int:
        """So many that the reference's error is the larger."""
        count = max(reference_draws, min(int(2.5 * self.ess), self.draws))
        return count // NUM_CHAINS * NUM_CHAINS
