"""Runs a blend's filters over all its sources at once, so that duplicates are found across them."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle import Dataset, Filter, Refused, Workspace
from treadle.data import DocumentDataset, filter_together

if TYPE_CHECKING:
    from treadle_plugins.datasets.blend import Blend


def filtered_sources(blend: Blend, workspace: Workspace) -> dict[str, Dataset]:
    """The sources to prepare in place of the blend's own. Weights play no part in it."""
    sources = dict(_text_sources(blend, "data", {}))
    return _replaced(blend, "data", filter_together(sources, workspace))


def filter_notes(blend: Blend, details: Mapping[str, Any]) -> list[str]:
    """One sentence on each filter that sources share, from the `details` of the prepared blend."""
    notes: dict[str, str] = {}
    for key, (_, shared) in _text_sources(blend, "data", {}):
        if shared:
            own = details
            for name in key.split(".sources.")[1:]:
                own = own["sources"][name]["details"]
            # A source with a `prepare` of its own may keep no report.
            entries = json.loads(Path(own["filters"]).read_bytes()) if "filters" in own else []
            notes |= {each["key"]: each["summary"] for each in entries if each["key"] in shared}
    return list(notes.values())


def _text_sources(
    blend: Blend, key: str, outer: Mapping[str, Filter]
) -> Iterator[tuple[str, tuple[DocumentDataset, Mapping[str, Filter]]]]:
    """Each with the filters of the blends around it, from the innermost."""
    from treadle_plugins.datasets.blend import Blend

    shared = {f"{key}.filters.{name}": each for name, each in blend.filters.items()} | dict(outer)
    for name, source in sorted(blend.sources.items()):
        source_key = f"{key}.sources.{name}"
        if isinstance(source, Blend):
            yield from _text_sources(source, source_key, shared)
        elif isinstance(source, DocumentDataset):
            yield source_key, (source, shared)
        elif shared:
            raise Refused(
                f"{next(iter(shared))}: the source '{name}' has tokens and no text, so it can't be "
                f"filtered. Give the filter to each of the other sources, as in "
                f"+{key}.sources.SOURCE.filters.NAME=FILTER, or to a blend of them inside this one."
            )


def _replaced(blend: Blend, key: str, filtered: Mapping[str, Dataset]) -> dict[str, Dataset]:
    from treadle_plugins.datasets.blend import Blend

    sources: dict[str, Dataset] = {}
    for name, source in blend.sources.items():
        source_key = f"{key}.sources.{name}"
        if isinstance(source, Blend):
            sources[name] = inner = copy.copy(source)
            inner.sources, inner.filters = _replaced(source, source_key, filtered), {}
        else:
            sources[name] = filtered.get(source_key, source)
    return sources
