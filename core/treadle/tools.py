"""The work that the core hands to tools, as `tools.preflight.findings(plan)`.

Each name is an entry point in the group `treadle.defaults`, and is imported on first use. Only
Treadle's own entries count, so installing a package never changes what a recipe means.
"""

import functools
import importlib.metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle_tools import scheduled, suggestions
    from treadle_tools.benchmarking import running as benchmarking
    from treadle_tools.doctor import diagnoses
    from treadle_tools.inference import sampling
    from treadle_tools.phases import entry as phases
    from treadle_tools.preflight import entry as preflight
    from treadle_tools.preflight import memory
    from treadle_tools.preparing import corpus
    from treadle_tools.provenance import manifest
    from treadle_tools.recovery import entry as recovery
    from treadle_tools.starting import entry as starting

__all__ = [
    "benchmarking", "corpus", "diagnoses", "manifest", "memory", "phases", "preflight",
    "recovery", "sampling", "scheduled", "starting", "suggestions",
]  # fmt: skip


@functools.cache
def _entry_points() -> importlib.metadata.EntryPoints:
    return importlib.metadata.distribution("treadle").entry_points.select(group="treadle.defaults")


@functools.cache
def load(name: str) -> Any:
    return _entry_points()[name].load()


if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> Any:
        # pickle and torch's compiler ask every module for names of their own.
        if name not in __all__:
            raise AttributeError(f"module 'treadle.tools' has no attribute {name!r}")
        return load(name)
