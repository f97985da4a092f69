"""Learning-rate schedules."""

from treadle_plugins.schedules.curves import WSD, Constant, Cosine, Linear

__all__ = ["WSD", "Constant", "Cosine", "Linear"]
