"""Coordinates for a large model: a few global ones, and strands of local units that follow them."""
