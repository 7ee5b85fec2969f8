"""A better guide."""

from typing import Any

from ..model.job import Job, exclusive, generator_from
from ..pipeline import Audit
from ..repairs.search import find_repair
from ..results.fit import Fit
from ..results.report import Report


@exclusive
def repair(rng_key: Any, report: Report, *, progress_bar: bool = True) -> Fit:
    """Find the simplest guide that passes the audit, reusing the report's reference.

    It tries the same family converged, a low-rank and a full Gaussian, and then mixtures. It goes
    on while the verdict is not "trustworthy", or while KL is over 0.05 and still falling. An
    amortised guide is first trained further as it is; a finding says so if its encoder is given up.

    Returns
    -------
    Fit
        Its `.report` is the audit of the new guide against fresh reference draws, under the
        options of the first. If nothing passes, it is the best guide tried, and says so.
    """
    rng = generator_from(rng_key)
    if not isinstance(report, Report):
        raise TypeError(
            f"report must be a Report from audit, or one item of a Comparison, not a "
            f"{type(report).__name__}."
        )
    posterior, origin = report.reference._posterior, report._origin
    if posterior.fatal:
        raise ValueError(f"No guide can be shown right, because {posterior.fatal}.")
    if posterior.density.model.traced_again().density_id != posterior.density_id:
        raise ValueError(
            "report is stale: the model, or data that it closes over, changed after the audit. "
            "Audit the guide again."
        )
    job = Job(posterior.density, rng, progress_bar=progress_bar)
    return find_repair(Audit(job, report.reference, origin.question), posterior, origin)
