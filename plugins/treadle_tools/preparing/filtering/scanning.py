"""Puts each document through its source's filters, and saves what they say of it.

A piece holds `notes.npz`, with an entry for each document in each of these arrays:

    rows     its index in the part
    sizes    its bytes as it was read
    stopped  the index of the filter that removed it, or the number of filters
    changed  for each filter, whether that changed it
    hashes   a hash of what it was changed to, or 0

`sketches-N` has a row for each document that passed filter N. `changes.jsonl` has the new texts.
"""

import json
import os
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from treadle.contracts.dataset import Workspace
from treadle.contracts.filter import DuplicateFilter, Filter
from treadle.data import Part, Record, Skipped, digest, drafted
from treadle.data.cache import read_json
from treadle.data.parts import Content, contents
from treadle.errors import Refused
from treadle.files import write_json
from treadle_tools.preparing.filtering.steps import Source, is_held_out, text_of, under
from treadle_tools.preparing.pieces import Task
from treadle_tools.preparing.workers import affordable, run_tasks

FIRST_PIECE_BYTES = 2**22
LARGEST_PIECE_BYTES = 2**27
_FORMAT = 1
_MOST_READERS = 4
"""Workers that share a stream each read all of it, so more would only multiply a download."""


def folder_of(source: Source, part: Part, cache: Path) -> Path:
    filters = [step.fingerprint for step in source.steps]
    key = digest(_FORMAT, part.key(), is_held_out(part), filters)
    return Path(cache, "filters", "scans", key).absolute()


def scan(sources: Sequence[Source], workspace: Workspace) -> None:
    """Make the pieces that the cache lacks. Processes that share it divide the parts among them."""
    owners: dict[Path, Source] = {}
    todo: list[Task] = []
    for source in sources:
        for part in source.parts:
            task = Task(part=part, folder=folder_of(source, part, workspace.cache))
            if task.folder not in owners and not task.is_done():
                owners[task.folder] = source
                todo.append(task)
    if not todo:
        return
    for source in owners.values():
        for step in source.steps:
            step.load()
    workers = affordable(workspace.workers)
    readers = min(-(-workers // len(todo)), _MOST_READERS)
    tasks = []
    for task in todo:
        shares = readers if task.part.size is None else 1
        tasks += [replace(task, share=(share, shares)) for share in range(shares)]
    run_tasks(_Scanner(owners), tasks, min(workers, len(tasks)), "filtering")


def read_notes(folder: Path, name: str) -> Iterator[NDArray[Any]]:
    """One of the arrays of each piece of a part."""
    for piece in _pieces(folder):
        try:
            with np.load(piece / "notes.npz") as notes:
                found = notes[name]
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            raise damaged(piece) from None
        yield found


def read_changes(folder: Path) -> Iterator[tuple[int, list[str]]]:
    """The index and new passages of each changed document of a part, in order."""
    for piece in _pieces(folder):
        try:
            with (piece / "changes.jsonl").open("rb") as lines:
                yield from map(json.loads, lines)
        except (OSError, ValueError):
            raise damaged(piece) from None


def damaged(folder: Path) -> Refused:
    return Refused(
        f"The filters' results in {folder} are damaged. Delete that folder and run the command "
        "again."
    )


def _pieces(folder: Path) -> list[Path]:
    return [folder / f"{number:05}" for number in range(read_json(folder / "part.json")["pieces"])]


@dataclass
class Outcome:
    """What the filters made of one document."""

    document: str | Record
    stopped: int
    before: dict[int, str | Record] = field(default_factory=dict)
    """By the index of each filter that changed it, what it was until then."""
    sketches: dict[int, bytes] = field(default_factory=dict)


def judge(source: Source, part: Part, row: int, document: str | Record) -> Outcome:
    outcome = Outcome(document, stopped=len(source.steps))
    for index, step in enumerate(source.steps):
        try:
            stays = _apply(source, step.filter, index, outcome, is_held_out(part))
        except (Exception, SystemExit) as error:
            place = source.places(part, [row])[row]
            when = f"on {place}, which begins {text_of(document)[:60]!r}"
            raise step.failure(when, error) from None
        if not stays:
            outcome.stopped = index
            break
    return outcome


def _apply(source: Source, each: Filter, index: int, outcome: Outcome, held_out: bool) -> bool:
    """Update `outcome` by one filter, and say whether the document stays."""
    if type(each).rewrite is not Filter.rewrite:
        new = source.rewritten(outcome.document, partial(_rewrite, each))
        if new is not outcome.document and new != outcome.document:
            outcome.before[index], outcome.document = outcome.document, new
    if not held_out:
        if not (text := text_of(outcome.document)):
            return False
        if (stays := each.keep(text)) is None:
            raise Refused("`keep` must return True or False, and not None")
        if not stays:
            return False
    if isinstance(each, DuplicateFilter):
        outcome.sketches[index] = each.sketch(source.compared(outcome.document))
    return True


def _rewrite(each: Filter, text: str) -> str:
    if not isinstance(new := each.rewrite(text), str):
        raise Refused(f"`rewrite` must return text, and not {new!r:.40}. `keep` removes documents")
    return new


@dataclass(frozen=True)
class _Scanner:
    owners: Mapping[Path, Source]
    threads: int = 1

    def run(self, task: Task, advance: Callable[[int], None]) -> None:
        source, count = self.owners[task.folder], 0
        for number, documents in groupby(_in_pieces(source, task.part), lambda each: each[0]):
            count = number + 1
            if task.lacks(number):
                with drafted(task.piece(number), task.name) as draft:
                    _write(draft, source, task.part, documents, advance)
            else:
                for _ in documents:
                    advance(0)  # It raises once the work is called off.
        task.folder.mkdir(parents=True, exist_ok=True)
        write_json(task.folder / "part.json", {"pieces": count})


def _in_pieces(source: Source, part: Part) -> Iterator[tuple[int, int, Content]]:
    """Each document with its piece and its index. Only a stream has several pieces, which grow."""
    piece = size = 0
    with under(source.key):
        for row, content in enumerate(contents(part)):
            if isinstance(content, Skipped):
                continue
            yield piece, row, content
            size += len(content.raw)
            limit = min(FIRST_PIECE_BYTES << piece // 4, LARGEST_PIECE_BYTES)
            if part.size is None and size >= limit:
                piece, size = piece + 1, 0


def _write(
    folder: Path,
    source: Source,
    part: Part,
    documents: Iterable[tuple[int, int, Content]],
    advance: Callable[[int], None],
) -> None:
    rows, sizes, stopped, hashes = array("q"), array("I"), array("H"), array("Q")
    changed = bytearray()
    steps = range(len(source.steps))
    sketches: dict[int, list[bytes]] = {index: [] for index in steps}
    with (
        (folder / "changes.jsonl").open("wb") as changes,
        (folder / "notes.npz").open("wb") as file,
    ):
        for _, row, content in documents:
            outcome = judge(source, part, row, content.record or content.text)
            rows.append(row)
            sizes.append(len(content.raw))
            stopped.append(outcome.stopped)
            changed.extend([index in outcome.before for index in steps])
            for index, sketch in outcome.sketches.items():
                sketches[index].append(sketch)
            if outcome.before and outcome.stopped == len(steps):
                line = json.dumps([row, source.passages(outcome.document)]).encode()
                changes.write(line + b"\n")
                hashes.append(xxh3_64_intdigest(line))
            else:
                hashes.append(0)
            advance(len(content.raw))
        notes: dict[str, Any] = {"rows": rows, "sizes": sizes, "stopped": stopped, "hashes": hashes}
        notes["changed"] = np.frombuffer(changed, bool).reshape(len(rows), len(steps))
        for index, step in enumerate(source.steps):
            if isinstance(step.filter, DuplicateFilter):
                with step.blamed("in `sketch`"):
                    notes[f"sketches-{index}"] = _table(sketches[index])
        np.savez(file, **notes)
        for each in (changes, file):
            each.flush()
            os.fsync(each.fileno())


def _table(sketches: Sequence[bytes]) -> NDArray[np.uint8]:
    width = len(sketches[0]) if sketches else 0
    if any(len(sketch) != width for sketch in sketches):
        raise ValueError("its sketches differ in length")
    return np.frombuffer(b"".join(sketches), np.uint8).reshape(len(sketches), width)
