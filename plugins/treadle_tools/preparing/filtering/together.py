"""Filters one source or several, and gives parts that yield what stays."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from treadle.contracts.dataset import Workspace
from treadle.contracts.filter import Filter
from treadle.data import Document, DocumentDataset, Part, Record, digest, drafted, locked
from treadle.data.cache import read_json
from treadle.files import write_json
from treadle_tools.preparing.filtering.report import refuse_if_emptied, reports
from treadle_tools.preparing.filtering.scanning import damaged, folder_of, read_changes, scan
from treadle_tools.preparing.filtering.steps import Source, Step, under
from treadle_tools.preparing.filtering.verdicts import Verdicts, decide

_FORMAT = 2
_RESULT = "_filtered_parts"
"""The attribute in which a dataset's copy carries its parts and its report."""


def filters_of(dataset: DocumentDataset) -> dict[str, Filter]:
    """A dataset that is older than filters may lack the setting, or mean something else by it."""
    found = getattr(dataset, "filters", None)
    if isinstance(found, dict) and all(isinstance(each, Filter) for each in found.values()):
        return found
    return {}


def settings_without_filters(dataset: DocumentDataset) -> dict[str, Any]:
    """The settings that decide which documents a dataset reads."""
    settings = {each.name: getattr(dataset, each.name, None) for each in fields(dataset)}
    settings |= vars(dataset)
    if settings["filters"] is None or settings["filters"] == filters_of(dataset):
        del settings["filters"]
    return settings


def filtered_parts(
    dataset: DocumentDataset, workspace: Workspace
) -> tuple[list[Part], Path | None]:
    """The parts to encode, and the file with the filters' report if there are any."""
    dataset = filter_together({"data": (dataset, {})}, workspace).get("data", dataset)
    return getattr(dataset, _RESULT, None) or (_parts(dataset, workspace), None)


def filter_together(
    given: Mapping[str, tuple[DocumentDataset, Mapping[str, Filter]]], workspace: Workspace
) -> dict[str, DocumentDataset]:
    """Copies of those datasets that have filters to go through, by their keys."""
    if not (sources := list(_sources(given, workspace))):
        return {}
    scan(sources, workspace)
    folder = _decided(sources, workspace.cache)
    copies = {}
    for number, source in enumerate(sources):
        report = folder / f"report-{number}.json"
        refuse_if_emptied(report)
        parts = list(_twins(source, folder, number, workspace.cache))
        copies[source.key] = copy.copy(source.dataset)
        setattr(copies[source.key], _RESULT, (parts, report))
    return copies


def _parts(dataset: DocumentDataset, workspace: Workspace) -> list[Part]:
    return [replace(part, key=cache(part.key)) for part in dataset.parts(workspace)]


def _sources(
    given: Mapping[str, tuple[DocumentDataset, Mapping[str, Filter]]], workspace: Workspace
) -> Iterator[Source]:
    steps: dict[str, Step] = {}
    for key, (dataset, shared) in given.items():
        own = {f"{key}.filters.{name}": each for name, each in filters_of(dataset).items()}
        filters = {**own, **shared}
        if not filters or hasattr(dataset, _RESULT):
            continue
        for name, each in filters.items():
            if name not in steps:
                steps[name] = Step(name, each, workspace)
        with under(key), ThreadPoolExecutor(workspace.workers) as pool:
            parts = _parts(dataset, workspace)
            list(pool.map(lambda part: part.key(), parts))  # A key may take a read of the part.
        yield Source(key, dataset, parts, [steps[name] for name in filters])


def _decided(sources: Sequence[Source], cache: Path) -> Path:
    """The folder with each source's report, and the documents that it loses."""
    inputs = [
        (s.key, [step.key for step in s.steps], [folder_of(s, p, cache).name for p in s.parts])
        for s in sources
    ]
    folder = Path(cache, "filters", "verdicts", digest(_FORMAT, inputs)).absolute()
    if not folder.is_dir():
        with locked(folder, "filtering the same data"):
            if not folder.is_dir():
                with drafted(folder, folder.name) as draft:
                    _write(draft, sources, cache)
    return folder


def _write(folder: Path, sources: Sequence[Source], cache: Path) -> None:
    for source in sources:
        for step in source.steps:
            step.load()
    verdicts = decide(sources, cache)
    of_part = {id(each.part): each for each in verdicts}
    for number, (source, report) in enumerate(
        zip(sources, reports(sources, verdicts), strict=True)
    ):
        write_json(folder / f"report-{number}.json", report)
        edits = [_edit(of_part.get(id(part)), folder) for part in source.parts]
        write_json(folder / f"edits-{number}.json", edits)


def _edit(verdicts: Verdicts | None, folder: Path) -> dict[str, str] | None:
    """Hashes of what a part loses and of what changes in it, or None if it stays as it is.

    The indices of the lost documents are saved under their hash.
    """
    if verdicts is None:
        return None
    stays = verdicts.stopped == len(verdicts.source.steps)
    removed, changes = verdicts.notes("rows")[~stays].astype("<i8"), verdicts.notes("hashes")[stays]
    if stays.all() and not changes.any():
        return None
    name = xxh3_128_hexdigest(removed.tobytes())
    removed.tofile(folder / name)
    return {"removed": name, "changes": xxh3_128_hexdigest(changes[changes != 0].tobytes())}


def _twins(source: Source, folder: Path, number: int, cache: Path) -> Iterator[Part]:
    """A twin's key follows from its documents, so filters with the same effect share tokens."""
    if (edits := read_json(folder / f"edits-{number}.json")) is None:
        raise damaged(folder)
    for part, edit in zip(source.parts, edits, strict=True):
        if edit is None:
            yield part
        else:
            scanned = folder_of(source, part, cache)
            documents = partial(_kept, source, part, folder / edit["removed"], scanned)
            key = partial(digest, "filtered", part.key(), edit)
            yield replace(part, key=key, documents=documents, locate=None)


def _kept(source: Source, part: Part, removed_file: Path, scanned: Path) -> Iterator[Document]:
    raw = removed_file.read_bytes() if removed_file.is_file() else None
    if raw is None or xxh3_128_hexdigest(raw) != removed_file.name:
        raise damaged(removed_file.parent)
    removed = map(int, np.frombuffer(raw, "<i8"))
    changes = read_changes(scanned)
    next_removed, next_change = next(removed, None), next(changes, None)
    for row, document in enumerate(part.documents()):
        if next_change and next_change[0] == row:
            assert isinstance(document, str | Record)
            document = _with_passages(source, document, next_change[1])
            next_change = next(changes, None)
        if row == next_removed:
            next_removed = next(removed, None)
        else:
            yield document


def _with_passages(source: Source, document: str | Record, passages: list[str]) -> str | Record:
    remaining = iter(passages)
    return source.rewritten(document, lambda _: next(remaining))
