"""Everything that rests on an undocumented part of NumPyro or JAX.

Each assumption has a test in `tests/compat`, which fails when upstream changes it.
"""
