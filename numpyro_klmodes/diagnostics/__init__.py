"""NumPy functions from draws to numbers and findings."""
