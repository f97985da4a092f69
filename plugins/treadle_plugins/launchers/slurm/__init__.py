"""The `slurm` launcher."""

from treadle_plugins.launchers.slurm.launcher import Slurm

__all__ = ["Slurm"]
