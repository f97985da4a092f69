"""Optimizers."""

from treadle_plugins.optimizers.adamw import AdamW
from treadle_plugins.optimizers.lean_adamw import LeanAdamW
from treadle_plugins.optimizers.muon import Muon

__all__ = ["AdamW", "LeanAdamW", "Muon"]
