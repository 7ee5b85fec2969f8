"""The two ways in which SVI goes wrong without a sign, on targets with exact answers."""

import jax

import numpyro_klmodes as klm

key = jax.random.key(0)
models = {
    "Two modes, holding 60% and 40%": klm.models.two_component_mixture(0.6, 3.2),
    "A Gaussian with correlation 0.9": klm.models.correlated_gaussian([[1, 0.9], [0.9, 1]]),
}

for title, model in models.items():
    print(f"\n{'=' * 100}\n{title}\n{'=' * 100}")
    comparison = klm.compare(key, model)  # AutoNormal and AutoDiagonalNormal against NUTS
    print(comparison)

    for name, fit in comparison.fits.items():
        print(f"\n{'-' * 100}\n{fit}")
        for number, solution in enumerate(fit.solutions):
            reference = comparison[name].reference
            report = klm.audit(key, model, solution.guide, solution.params, reference=reference)
            print(f"\nOptimum {number}, {report}")
