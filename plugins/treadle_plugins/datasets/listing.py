"""Decides which files a corpus reads and for which split, and accounts for all the others."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle import Refused, Split
from treadle_plugins.datasets import saved_datasets
from treadle_plugins.datasets.decoding import Encodings
from treadle_plugins.datasets.files import (
    ARCHIVE_SUFFIXES,
    File,
    LeftOut,
    Selection,
    ends_like,
    printable,
)
from treadle_plugins.datasets.streams import suffix_of

_MOST_KINDS = 8


@dataclass
class Listing:
    """Each file once. One that is named for a held-out split is not trained on as well."""

    selection: Selection
    skip_bad: bool
    files: dict[Split | None, list[File]] = field(
        default_factory=lambda: {"validation": [], "test": [], None: []}
    )
    _seen: set[Path] = field(default_factory=set)
    _left_out: dict[str, list[Path]] = field(default_factory=dict)
    _remarks: list[str] = field(default_factory=list)

    def add(self, entries: Iterable[File | LeftOut], split: Split | None, key: str) -> None:
        entries = list(entries)
        found = [each for each in entries if isinstance(each, File) and not each.named]
        saved = self._saved(found, split)
        for entry in entries:
            if isinstance(entry, LeftOut):
                self._leave(entry, key)
            elif entry.path.parent not in saved:
                self._take(entry, split)
            else:
                own_split, paths = saved[entry.path.parent]
                if entry.path in paths:
                    self._take(entry, own_split)
                else:
                    self._leave(LeftOut(entry.path, "bookkeeping files"), key)

    def _saved(
        self, found: Sequence[File], split: Split | None
    ) -> dict[Path, tuple[Split | None, set[Path]]]:
        """For each folder from `save_to_disk`: its split, and the files that hold its rows."""
        held_out: dict[Path, Split | None] = {}
        saved: dict[Path, tuple[Split | None, set[Path]]] = {}
        for folder in (file.path.parent for file in found if file.path.name == "dataset_dict.json"):
            if (names := saved_datasets.split_names(folder)) is not None:
                saved[folder] = (split, set())
                held_out |= {folder / name: saved_datasets.held_out_as(name) for name in names}
        for folder in (file.path.parent for file in found if file.path.name == "state.json"):
            if (files := saved_datasets.data_files(folder)) is not None:
                saved[folder] = (split or held_out.get(folder), {file.path for file in files})
                if split is None and (own := held_out.get(folder)):
                    self._remarks.append(f"{printable(folder)} is the {own} split.")
        return saved

    def _take(self, file: File, split: Split | None) -> None:
        if (real := file.path.resolve()) not in self._seen:
            self._seen.add(real)
            self.files[split].append(file)

    def _leave(self, entry: LeftOut, key: str) -> None:
        if entry.fault and not self.skip_bad:
            override = self.selection.excluding(entry.path.name)
            raise Refused(
                f"{key}: {entry.refusal()}. Mend the link, leave it out with {override}, or skip "
                "such links with data.skip_bad=true."
            )
        self._left_out.setdefault(entry.reason, []).append(entry.path)

    def notes(self, encodings: Encodings) -> Iterator[str]:
        files = [file for chosen in self.files.values() for file in chosen]
        kinds = Counter(suffix_of(file.path.name) or "without extension" for file in files)
        if len(kinds) > 1:
            counts = [f"{count:,} {kind}" for kind, count in kinds.most_common(_MOST_KINDS)]
            others = ", and others" if len(kinds) > _MOST_KINDS else ""
            yield printable(f"Found {len(files):,} files: {', '.join(counts)}{others}.")
        for reason, paths in sorted(self._left_out.items()):
            example = f"such as {paths[0].name}" if len(paths) > 1 else paths[0].name
            yield f"Left out {reason}: {len(paths):,} ({printable(example)})."
        yield from self._remarks
        if unended := [file for file in files if _is_unended_table(file)]:
            others = f" and {len(unended) - 1:,} more" if len(unended) > 1 else ""
            yield (
                f"No line end follows the last row of {printable(unended[0].path)}{others}. If "
                "the file was cut short, so was that row."
            )
        if isinstance(encodings, str) and len(files) > 1 and "utf" not in encodings.lower():
            yield (
                f"All {len(files):,} files are read as {encodings}, which garbles any that are "
                f"UTF-8. To name only some, set `encoding` to {{PATTERN:{encodings}}}."
            )
        if isinstance(encodings, Mapping) and not kinds.keys() & {*ARCHIVE_SUFFIXES}:
            for pattern in encodings:
                if not any(ends_like(str(file.path), pattern) for file in files):
                    yield f"The pattern '{printable(pattern)}' of `encoding` matches no file."


def _is_unended_table(file: File) -> bool:
    """CSV has no mark at its end, so this is the only sign of a cut in the last column."""
    if file.path.suffix.lower() not in (".csv", ".tsv") or file.size < 4:
        return False
    try:
        with file.path.open("rb") as stream:
            stream.seek(-4, 2)
            return not stream.read().rstrip(b"\0\x1a").endswith((b"\n", b"\r"))
    except OSError:
        return False  # Reading it will say why.
