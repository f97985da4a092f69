"""The built-in datasets."""

from treadle_plugins.datasets.synthetic import Synthetic
from treadle_plugins.datasets.text import Text

__all__ = ["Synthetic", "Text"]
