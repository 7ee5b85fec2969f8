"""The steps that the public functions string together."""
