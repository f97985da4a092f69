"""Phases and branches as the core calls on them."""

from treadle_tools.phases.reading import Reading
from treadle_tools.phases.start import Start, start_of
from treadle_tools.phases.timeline import Stretch, stretches

__all__ = ["Reading", "Start", "Stretch", "start_of", "stretches"]
