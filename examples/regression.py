"""Audit an SVI run that you already have, and then repair it.

The data are US employment and six collinear predictors for 1947 to 1962, from J. W. Longley, "An
appraisal of least squares programs", Journal of the American Statistical Association, 1967.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import numpyro_klmodes as klm

PREDICTORS = ["prices", "gnp", "unemployed", "military", "population", "year"]
EMPLOYED_AND_PREDICTORS = np.array(
    [
        [60323, 83.0, 234289, 2356, 1590, 107608, 1947],
        [61122, 88.5, 259426, 2325, 1456, 108632, 1948],
        [60171, 88.2, 258054, 3682, 1616, 109773, 1949],
        [61187, 89.5, 284599, 3351, 1650, 110929, 1950],
        [63221, 96.2, 328975, 2099, 3099, 112075, 1951],
        [63639, 98.1, 346999, 1932, 3594, 113270, 1952],
        [64989, 99.0, 365385, 1870, 3547, 115094, 1953],
        [63761, 100.0, 363112, 3578, 3350, 116219, 1954],
        [66019, 101.2, 397469, 2904, 3048, 117388, 1955],
        [67857, 104.6, 419180, 2822, 2857, 118734, 1956],
        [68169, 108.4, 442769, 2936, 2798, 120445, 1957],
        [66513, 110.8, 444546, 4681, 2637, 121950, 1958],
        [68655, 112.6, 482704, 3813, 2552, 123366, 1959],
        [69564, 114.2, 502601, 3931, 2514, 125368, 1960],
        [69331, 115.7, 518173, 4806, 2572, 127852, 1961],
        [70551, 116.9, 554894, 4007, 2827, 130081, 1962],
    ]
)


def model(x, y):
    with numpyro.plate("predictor", x.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


data = (EMPLOYED_AND_PREDICTORS - EMPLOYED_AND_PREDICTORS.mean(0)) / EMPLOYED_AND_PREDICTORS.std(0)
x, y = data[:, 1:], data[:, 0]
key = jax.random.key(0)

guide = AutoNormal(model)
svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
result = svi.run(key, 10_000, x, y, progress_bar=False)

report = klm.audit(key, model, guide, result, model_args=(x, y), coords={"predictor": PREDICTORS})
print(report, end="\n\n")

better = klm.repair(key, report)
print(better)
