"""What each filter did to a source, with examples, as `prepare` and `treadle data` show it."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from treadle.console import log
from treadle.contracts.dataset import Prepared
from treadle.data import Record
from treadle.data.cache import read_json
from treadle.errors import Refused
from treadle_tools.preparing.filtering.scanning import damaged, judge
from treadle_tools.preparing.filtering.steps import Source, is_held_out, text_of
from treadle_tools.preparing.filtering.verdicts import Verdicts

Entry: TypeAlias = dict[str, Any]
"""What one filter did to one source."""
_Document: TypeAlias = tuple[Verdicts, int]
"""A part, and an index into its arrays."""

_COUNTS = ("documents", "bytes", "held_out", "removed", "removed_bytes", "changed")
_EXAMPLES = 3
_EXCERPT = 300
_BEFORE_CHANGE = 60
_QUOTED = 100


@dataclass(frozen=True)
class _Example:
    entry: Entry
    step: int
    action: str
    document: _Document
    original: _Document | None


def reports(sources: Sequence[Source], parts: Sequence[Verdicts]) -> list[list[Entry]]:
    """For each source, an entry for each of its filters."""
    found: dict[str, list[Entry]] = {source.key: _blank(source) for source in sources}
    examples: list[_Example] = []
    for part in parts:
        examples += _count(part, found[part.source.key], parts)
    wanted = [each.document for each in examples] + [e.original for e in examples if e.original]
    read = _read(wanted)
    for example in examples:
        example.entry["examples"].append(_described(example, read))
    by_filter: dict[str, list[Entry]] = defaultdict(list)
    for entry in chain.from_iterable(found.values()):
        by_filter[entry["key"]].append(entry)
    for entries in by_filter.values():
        summary = _summary(entries)
        for entry in entries:
            entry["summary"] = summary
    return list(found.values())


def _summary(entries: Sequence[Entry]) -> str:
    """A sentence on what one filter did to all of its sources."""
    total = {name: sum(entry[name] for entry in entries) for name in _COUNTS}
    of_all = f"of {total['documents']:,} documents"
    if total["changed"] and not total["removed"]:
        did = f"changed {total['changed']:,} {of_all}"
    else:
        share = total["removed_bytes"] / max(total["bytes"], 1)
        did = f"removed {total['removed']:,} {of_all} ({share:.1%} of the text)"
        if total["changed"]:
            did += f" and changed {total['changed']:,}"
    return f"The filter '{entries[0]['name']}' {did}."


def _blank(source: Source) -> list[Entry]:
    return [
        {"name": step.key.rpartition(".filters.")[2], "key": step.key, "source": source.key}
        | dict.fromkeys(_COUNTS, 0)
        | {"examples": []}
        for step in source.steps
    ]


def _count(part: Verdicts, entries: list[Entry], parts: Sequence[Verdicts]) -> Iterator[_Example]:
    """Add a part to the entries, and yield the examples that they still lack."""
    sizes, changes = part.notes("sizes").astype(np.int64), part.notes("changed")
    for step, entry in enumerate(entries):
        reached, removed = part.stopped >= step, part.stopped == step
        entry["documents"] += int(reached.sum())
        entry["bytes"] += int(sizes[reached].sum())
        entry["removed_bytes"] += int(sizes[removed].sum())
        if is_held_out(part.part):
            entry["held_out"] += len(sizes)
        changed = changes[:, step] & (part.stopped > step)
        for action, chosen in (("removed", removed), ("changed", changed)):
            lacking = max(_EXAMPLES - entry[action], 0)
            entry[action] += int(chosen.sum())
            for index in np.flatnonzero(chosen)[:lacking].tolist():
                original = None
                if action == "removed" and (number := int(part.originals[index])) >= 0:
                    home = parts[bisect_right(parts, number, key=lambda each: each.first) - 1]
                    original = (home, number - home.first)
                yield _Example(entry, step, action, (part, index), original)


def _read(wanted: Sequence[_Document]) -> dict[_Document, tuple[int, str, str | Record]]:
    """The row, place and content of some documents. Each part is read only as far as it must be."""
    by_part: dict[Verdicts, set[int]] = defaultdict(set)
    for part, index in wanted:
        by_part[part].add(index)
    found = {}
    for part, indices in by_part.items():
        rows = part.notes("rows")
        index_of = {int(rows[index]): index for index in indices}
        places = part.source.places(part.part, list(index_of))
        for row, document in enumerate(islice(part.part.documents(), max(index_of) + 1)):
            if row in index_of and isinstance(document, str | Record):
                found[part, index_of[row]] = (row, places[row], document)
    return found


def _described(
    example: _Example, read: Mapping[_Document, tuple[int, str, str | Record]]
) -> dict[str, str | None]:
    def text_before(document: _Document, step: int, whole: bool = False) -> str:
        """As the filters before `step` left it. `whole` shows a chat's tool calls too."""
        part, (row, _, content) = document[0], read[document]
        source = replace(part.source, steps=part.source.steps[:step])
        content = judge(source, part.part, row, content).document
        return "\n".join(source.passages(content)) if whole else text_of(content)

    is_change = example.action == "changed"
    text, start = text_before(example.document, example.step, is_change), 0
    described: dict[str, str | None] = {"action": example.action}
    described |= dict.fromkeys(("where", "text", "after", "original", "original_where"))
    if is_change:
        after = text_before(example.document, example.step + 1, whole=True)
        start = max(len(os.path.commonprefix([text, after])) - _BEFORE_CHANGE, 0)  # noqa: RUF071
        described["after"] = after[start : start + _EXCERPT]
    if example.original:
        step = example.document[0].source.steps[example.step]
        its_index = example.original[0].source.steps.index(step)
        described["original"] = text_before(example.original, its_index)[:_EXCERPT]
        described["original_where"] = read[example.original][1]
    return described | {"where": read[example.document][1], "text": text[start : start + _EXCERPT]}


def read_report(file: Path) -> list[Entry]:
    entries: list[Entry] | None = read_json(file)
    if entries is None:
        raise damaged(file.parent)
    return entries


def refuse_if_emptied(file: Path) -> None:
    for entry in read_report(file):
        if entry["removed"] and entry["removed"] == _removable(entry):
            raise Refused(
                f"{entry['key']}: it removes all {entry['removed']:,} documents that reach it"
                f"{_of_source(entry)}. Loosen its settings, or leave it out with "
                f"'~{entry['key']}'.{_quoted(entry)}"
            )


def with_report(prepared: Prepared, file: Path) -> Prepared:
    """With a note on each of the source's own filters. A blend gives the notes on its filters.

    Any that removed over half of the source's documents is warned of.
    """
    notes = []
    for entry in read_report(file):
        if entry["key"].startswith(f"{entry['source']}.filters."):
            notes.append(entry["summary"])
        if entry["removed"] * 2 > _removable(entry):
            log.warning(
                f"{entry['key']}: it removes over half of what reaches it{_of_source(entry)}: "
                f"{entry['removed']:,} of {entry['documents']:,} documents. See that you meant it "
                f"to.{_quoted(entry)}"
            )
    details = {**prepared.details, "filters": str(file)}
    return replace(prepared, details=details, notes=(*prepared.notes, *notes))


def _removable(entry: Entry) -> int:
    return int(entry["documents"] - entry["held_out"])


def _of_source(entry: Entry) -> str:
    return "" if entry["source"] == "data" else f" from {entry['source']}"


def _quoted(entry: Entry) -> str:
    """`repr` spells out control codes, so that a document can't command the terminal."""
    lines = [" For example:"]
    for example in entry["examples"]:
        if example["action"] == "removed":
            copied = f" (repeats {example['original_where']})" if example["original_where"] else ""
            lines.append(f"  {example['where']}{copied}: {example['text'][:_QUOTED]!r}")
    return "\n".join(lines)
