"""All that `treadle data` reports on a prepared plan's sources, as JSON values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from treadle.contracts.dataset import Split
from treadle.errors import Refused, did_you_mean
from treadle.plan.plan import Plan
from treadle_tools.inspecting.measuring import Measurement, Repeats
from treadle_tools.inspecting.overlap import find_overlaps
from treadle_tools.inspecting.sources import Source, SplitReader, divide, sources_of
from treadle_tools.preflight.sources import epochs
from treadle_tools.preparing.filtering.report import read_report

_SEARCHED = 8
"""Hashing is so much faster than decoding that the search for overlap reads more."""
_KEPT = 8
"""And it holds the held-out tokens in memory, so it reads fewer of those."""


def survey(plan: Plan, budget: int, pattern: str | None = None) -> dict[str, Any]:
    """Decodes about `budget` tokens of the sources whose names match `pattern`."""
    assert plan.prepared is not None and plan.codec is not None
    window = plan.objective.window(plan.train.seq_len)
    sources = list(sources_of(plan.data, plan.prepared, plan.codec, window))
    chosen = _matching(sources, pattern)
    passes = epochs(plan)
    if len(sources) == len(passes) == 1:  # A third party may call its one source anything.
        passes = {sources[0].name: next(iter(passes.values()))}

    trained_on = [source for source in sources if passes.get(source.name)] or sources
    searched = divide(budget * _SEARCHED, _readers(trained_on, "train"))
    held_out = divide(budget // _KEPT, _readers(chosen, "validation", "test"))
    overlaps = find_overlaps(held_out, searched, plan.codec)

    budgets = divide(budget, _readers(chosen, "train", "validation", "test"))
    repeats: dict[Split, Repeats] = defaultdict(Repeats)
    token_bytes = plan.codec.token_bytes()
    found = {}
    for source in chosen:
        splits = {}
        for split, reader in source.splits.items():
            measurement = Measurement(plan.codec, repeats[split], source.has_records)
            splits[split] = measurement.of(reader, budgets[reader], token_bytes)
            splits[split]["overlap"] = asdict(overlaps[reader]) if reader in overlaps else None
        found[source.name] = {
            "epochs": passes.get(source.name, 0.0),
            "splits": splits,
            "filters": _filters(source),
        }
    return {
        "sources": found,
        "repeated_lines": repeats["train"].commonest_lines(),
        "read": {
            "measured": _share_read(budgets),
            "held_out": _share_read(held_out),
            "searched": _share_read(searched),
        },
    }


def _matching(sources: Sequence[Source], pattern: str | None) -> Sequence[Source]:
    if pattern is None:
        return sources
    found = [s for s in sources if s.name == pattern or fnmatchcase(s.name, pattern)]
    found = found or [source for source in sources if source.name.startswith(f"{pattern}/")]
    if not found:
        advice = did_you_mean(pattern, [source.name for source in sources])
        raise Refused(f"--source: no source matches '{pattern}'. {advice}")
    return found


def _filters(source: Source) -> list[dict[str, Any]]:
    """What `prepare` recorded in the cache of each filter, in the order in which they ran."""
    path = source.prepared.details.get("filters") if source.prepared else None
    return read_report(Path(path)) if isinstance(path, str) else []


def _readers(sources: Sequence[Source], *splits: Split) -> list[SplitReader]:
    return [s.splits[split] for s in sources for split in splits if split in s.splits]


def _share_read(budgets: Mapping[SplitReader, int]) -> float:
    total = sum(reader.tokens for reader in budgets)
    return sum(budgets.values()) / total if total else 1.0
