"""Callbacks."""

from treadle_plugins.callbacks.checkpoint import Checkpoint
from treadle_plugins.callbacks.progress import Progress
from treadle_plugins.callbacks.samples import Samples
from treadle_plugins.callbacks.wandb import WandB

__all__ = ["Checkpoint", "Progress", "Samples", "WandB"]
