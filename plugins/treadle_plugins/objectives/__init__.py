"""Training objectives."""

from treadle_plugins.objectives.causal import Causal
from treadle_plugins.objectives.distill import Distill
from treadle_plugins.objectives.dpo import DPO
from treadle_plugins.objectives.mlm import MLM

__all__ = ["DPO", "MLM", "Causal", "Distill"]
