"""A run from its launcher down to the start of each process."""
