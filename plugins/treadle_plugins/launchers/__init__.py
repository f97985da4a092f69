"""Launchers."""

from treadle_plugins.launchers.external import External
from treadle_plugins.launchers.local import Local
from treadle_plugins.launchers.slurm import Slurm

__all__ = ["External", "Local", "Slurm"]
