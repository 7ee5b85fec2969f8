"""A missed mode that the Pareto k̂ cannot see: a star's frequency, from simulated nightly data.

Observing at about the same hour each night makes frequencies one cycle a day apart fit almost
equally well. Importance sampling looks only where the guide is, and there all is well.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.autoguide import AutoMultivariateNormal

import numpyro_klmodes as klm


def model(days, brightness):
    frequency = numpyro.sample("frequency", dist.Uniform(0.1, 1.4))
    amplitudes = numpyro.sample("amplitudes", dist.Normal(0, 1).expand([2]).to_event(1))
    phase = 2 * jnp.pi * frequency * days
    signal = amplitudes[0] * jnp.sin(phase) + amplitudes[1] * jnp.cos(phase)
    numpyro.sample("brightness", dist.Normal(signal, 0.2), obs=brightness)


rng = np.random.default_rng(0)
days = np.arange(-15, 15) + rng.normal(0, 0.005, 30)
data = days, np.sin(2 * np.pi * 0.23 * days) + rng.normal(0, 0.2, 30)

comparison = klm.compare(jax.random.key(0), model, [AutoMultivariateNormal], model_args=data)
report = comparison["AutoMultivariateNormal"]
print(report)
print(f"\nPareto k̂ is {report.khat:.2f}; under 0.7 is usually read as a pass.")
