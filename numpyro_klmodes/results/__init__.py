"""The immutable objects that the public functions return."""
