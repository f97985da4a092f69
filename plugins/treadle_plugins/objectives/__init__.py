"""Training objectives."""

from treadle_plugins.objectives.causal import Causal

__all__ = ["Causal"]
