"""A NumPyro model as a density over flat coordinates."""
