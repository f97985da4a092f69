"""Training objectives."""

from treadle_plugins.objectives.causal import Causal
from treadle_plugins.objectives.mlm import MLM

__all__ = ["MLM", "Causal"]
