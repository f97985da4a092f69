"""Callbacks."""

from treadle_plugins.callbacks.benchmarks import Benchmarks
from treadle_plugins.callbacks.checkpoint import Checkpoint
from treadle_plugins.callbacks.early_stop import EarlyStop
from treadle_plugins.callbacks.logger import LightningLogger
from treadle_plugins.callbacks.profiler import Profiler
from treadle_plugins.callbacks.progress import Progress
from treadle_plugins.callbacks.samples import Samples
from treadle_plugins.callbacks.spikes import Spikes
from treadle_plugins.callbacks.tensorboard import TensorBoard
from treadle_plugins.callbacks.wandb import WandB

__all__ = [
    "Benchmarks",
    "Checkpoint",
    "EarlyStop",
    "LightningLogger",
    "Profiler",
    "Progress",
    "Samples",
    "Spikes",
    "TensorBoard",
    "WandB",
]
