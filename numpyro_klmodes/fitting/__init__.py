"""Fitting a guide: by SVI from many starts, by the forward KL, or by expectation propagation."""
