"""For testing plugins and recipes: the conformance kit, and real ranks that start quickly."""

from treadle.testing.conformance import check_plugin, plugins_of
from treadle.testing.ranks import run, spawn
from treadle.testing.report import Report, Result
from treadle.testing.trial import Trial, sample_documents

__all__ = [
    "Report", "Result", "Trial", "check_plugin", "plugins_of", "run", "sample_documents", "spawn",
]  # fmt: skip
