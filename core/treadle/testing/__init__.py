"""For testing plugins and recipes."""

from treadle.testing.ranks import run, spawn

__all__ = ["run", "spawn"]
