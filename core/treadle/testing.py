"""For testing plugins and recipes: the conformance kit, and real ranks that start quickly."""

from treadle_tools.conformance.kit import check_plugin, plugins_of
from treadle_tools.conformance.ranks import run, spawn
from treadle_tools.conformance.report import Report, Result
from treadle_tools.conformance.trial import Trial, sample_documents

__all__ = [
    "Report", "Result", "Trial", "check_plugin", "plugins_of", "run", "sample_documents", "spawn",
]  # fmt: skip
