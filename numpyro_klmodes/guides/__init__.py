"""A NumPyro guide as draws with their log density, and the package's own autoguide."""
