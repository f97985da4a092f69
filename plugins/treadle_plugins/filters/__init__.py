"""The built-in filters."""

from treadle_plugins.filters.decontaminate import Decontaminate
from treadle_plugins.filters.exact_duplicates import ExactDuplicates
from treadle_plugins.filters.length import Length
from treadle_plugins.filters.near_duplicates import NearDuplicates
from treadle_plugins.filters.redact import Redact
from treadle_plugins.filters.repetition import Repetition
from treadle_plugins.filters.unicode import Unicode

__all__ = [
    "Decontaminate", "ExactDuplicates", "Length", "NearDuplicates", "Redact", "Repetition",
    "Unicode",
]  # fmt: skip
