"""A whole model on one rank, built from its spec."""
