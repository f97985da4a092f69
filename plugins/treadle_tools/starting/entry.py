"""What the core calls."""

from treadle_tools.starting.imports import import_for_training
from treadle_tools.starting.standby import stand_by_if_asked
from treadle_tools.starting.uploads import copy_in
from treadle_tools.starting.variables import set_up_process

__all__ = ["copy_in", "import_for_training", "set_up_process", "stand_by_if_asked"]
