"""Keeps a run through the loss of its disk or of a file: object storage, and repairs."""
