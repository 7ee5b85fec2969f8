"""Simple and richer guides against one NUTS reference, and a verdict on one derived quantity."""

import jax
from numpyro.infer import autoguide

import numpyro_klmodes as klm

key = jax.random.key(0)
model = klm.models.correlated_gaussian([[1.0, 0.9, 0.0], [0.9, 1.0, 0.0], [0.0, 0.0, 4.0]])
guides = [
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoLowRankMultivariateNormal,
    autoguide.AutoMultivariateNormal,
]
comparison = klm.compare(key, model, guides)
print(comparison, end="\n\n")

# A guide that fails as a whole may still be right about the one thing you need.
mean_field = comparison.fits["AutoNormal"]
report = klm.audit(
    key,
    model,
    mean_field.guide,
    mean_field.params,
    reference=comparison["AutoNormal"].reference,
    derived=lambda draw: {"effect": 100 * draw["x"][2]},
    var_names=["effect"],
)
print(report)
