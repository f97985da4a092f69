"""Ways to lay a model out on devices. engine.py shows the order in which they are applied."""

from treadle_plugins.strategies.layouts import DDP, FSDP2, TP, Auto, Single

__all__ = ["DDP", "FSDP2", "TP", "Auto", "Single"]
