"""Fitting guides, and drawing from them."""
