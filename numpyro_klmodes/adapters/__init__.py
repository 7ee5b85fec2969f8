"""The only readers of NumPyro traces and private names."""
