"""Does `reliable` mean right? Funnels, hierarchies and skewed posteriors with exact answers.

    python -m tests.benchmarks.reliability [--seed N] [--keys N]

Each run gives six scores: the share of its draws under five exact quantiles, and its evidence.
"""

import argparse

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import stats

import numpyro_klmodes as klm

from .. import funnels


def cases(rng):
    priors = {
        "half-Cauchy": dist.HalfCauchy(2.0),
        "half-normal": dist.HalfNormal(3.0),
        "log-normal": dist.LogNormal(0, 2.0),
    }
    for form in funnels.FORMS:
        yield f"hidden neck, {form}", funnels.hidden_neck(form)
        for name, prior in priors.items():
            for size, tau in ((5, 0.5), (30, rng.uniform(0, 3))):
                y = rng.normal(1, np.hypot(1, tau), size)
                yield f"{size} groups, {name}, {form}", funnels.schools(y, 1.0, prior, form)
    for form in ("centred", "factor"):
        for size, sd in ((3, 3.0), (9, 3.0), (40, 1.5)):
            yield f"funnel of {size}, {form}", funnels.funnel(size, sd, form)
    for form in (*funnels.FORMS, "scan"):
        for tau in (0.02, 0.3):
            y = np.cumsum(rng.normal(0, tau, 40)) + rng.normal(0, 0.5, 40)
            yield f"walk of {tau}, {form}", funnels.walk(y, 0.5, form)
    for size in (8, 40):
        yield (
            f"{size} pooled rates",
            funnels.pooled_rates(rng.binomial(20, rng.beta(9, 21, size)), 20),
        )
    for shape in (0.05, 0.2, 0.5):
        yield (
            f"rates of shape {shape}",
            funnels.small_rates(np.append(0, rng.poisson(0.5, 7)), shape),
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keys", type=int, default=5)
    options, rows = parser.parse_args(), []
    numpyro.enable_x64()
    for name, exact in cases(np.random.default_rng(options.seed)):
        for key in range(options.keys):
            found = klm.nuts_reference(100 * options.seed + key, exact.model, progress_bar=False)
            rows.append((found.reliable, *(scores := funnels.errors(found, exact))))
            print(
                f"{name}, key {key}: ESS {found.ess:,.0f}, scores {scores.round(1)}",
                *found.problems,
                flush=True,
            )
    table = pd.DataFrame(rows).set_index(0)
    scores = table.loc[True].to_numpy()
    limit = stats.norm.isf(0.01 / 2 / scores.size)
    print(
        f"{len(scores)} of {len(table)} are reliable. Their scores have an sd of "
        f"{np.nanstd(scores):.2f} and reach {np.nanmax(np.abs(scores)):.1f}. "
        f"{np.sum(np.abs(scores) > limit)} exceed {limit:.1f}, as chance allows in 1 study of 100."
    )


if __name__ == "__main__":
    main()
