"""Launchers."""

from treadle_plugins.launchers.local import Local

__all__ = ["Local"]
