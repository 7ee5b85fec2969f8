"""Results as text, HTML and ArviZ data."""
