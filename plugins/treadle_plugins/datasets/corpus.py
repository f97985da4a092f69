"""Files, folders and URLs as parts that are read in parallel, and cached each on its own."""

from __future__ import annotations

import codecs
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle import Finding, Refused, RunFolder, Split, Workspace, is_url
from treadle.data import Part, Skipped, digest, remembered
from treadle_plugins.datasets import saved_datasets
from treadle_plugins.datasets.decoding import declared_for
from treadle_plugins.datasets.downloads import download, file_system
from treadle_plugins.datasets.files import ARCHIVE_SUFFIXES, File, Selection, rekeyed, survey
from treadle_plugins.datasets.listing import Listing
from treadle_plugins.datasets.reader import VERSION, Reader
from treadle_plugins.datasets.rows import Convert, places
from treadle_plugins.datasets.streams import COMPRESSED_SUFFIXES, HEAD_BYTES, Extent, suffix_of

if TYPE_CHECKING:
    from treadle import Plan

SMALLEST_PART = 2**22
LARGEST_PART = 2**29
_PARTS_WANTED = 512


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """The records in files. The settings mean what those of `Text` do."""

    paths: Sequence[str] = ()
    validation_paths: Sequence[str] = ()
    test_paths: Sequence[str] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    reader: Reader

    def sources(self) -> list[tuple[Split | None, str, Sequence[str]]]:
        """Each split, with the setting that names its files and that setting's value."""
        return [
            ("validation", "validation_paths", self.validation_paths),
            ("test", "test_paths", self.test_paths),
            (None, "paths", self.paths),
        ]

    def findings(self, plan: Plan, key: str, convert: Convert) -> Iterator[Finding]:
        """Mistakes that show without reading much. `key` is the dataset's, such as `data`."""
        if plan.prepared is not None:
            return
        if mistakes := list(self._mistakes(key)):
            yield from mistakes
            return
        selection = Selection(self.include, self.exclude, plan.config.cache)
        for _, setting, sources in self.sources():
            for index, source in enumerate(sources):
                try:
                    if is_url(source):
                        file_system(source, setting)
                        continue
                    files = (e for e in survey(source, selection, setting) if isinstance(e, File))
                    first = next(files)
                    if index == 0:
                        self._try(first, selection, convert, plan)
                except Refused as error:
                    message = rekeyed(str(error).removeprefix(f"{setting}: "), key)
                    yield Finding("error", f"{key}.{setting}", message)

    def _try(self, file: File, selection: Selection, convert: Convert, plan: Plan) -> None:
        """One document shows a wrong field, format or encoding."""
        if not file.named and any((file.path.parent / n).exists() for n in saved_datasets.METADATA):
            return
        documents = self.reader.read(Extent(file), selection, convert)
        try:
            for _, document in zip(range(100), documents, strict=False):
                if not isinstance(document, Skipped):
                    break
        except Refused:
            if RunFolder(plan.config.dir).prepared() is None:  # Else it may resume as it began.
                raise

    def _mistakes(self, key: str) -> Iterator[Finding]:
        if not any(sources for _, _, sources in self.sources()):
            message = "is needed: name the files, folders, patterns or URLs that hold your text."
            yield Finding("error", f"{key}.paths", message, f"{key}.paths=corpus.jsonl")
        named = self.reader.encoding
        for encoding in named.values() if isinstance(named, Mapping) else [named or "utf-8"]:
            try:
                b"a".decode(codecs.lookup(encoding).name, "ignore")
            except (LookupError, ValueError):
                message = f"{encoding!r} is not an encoding that Python knows."
                fix = f"'{key}.encoding={{*.txt:cp1252}}'"
                yield Finding("error", f"{key}.encoding", message, fix)

    def parts(self, workspace: Workspace, convert: Convert, settings: Any = None) -> list[Part]:
        """Parts that yield what `convert` makes of each record.

        `settings` are JSON values for whatever else decides that. They join the cache's keys.
        """
        if finding := next(self._mistakes("data"), None):
            raise Refused(str(finding))
        cache = workspace.cache
        selection = Selection(self.include, self.exclude, cache)
        listing = Listing(selection, self.reader.skip_bad)
        for split, setting, sources in self.sources():
            key = f"data.{setting}"
            for source in sources:
                if is_url(source):
                    listing.add(download(source, selection, cache, key), split, key)
                else:
                    listing.add(survey(source, selection, key), split, key)

        def part(extents: list[Extent], size: int | None, split: Split | None) -> Part:
            def key() -> str:
                reader = asdict(replace(self.reader, encoding=None, advice=""))
                files = [self._how_read(each.file) for each in extents]
                content = content_of(extents, cache)
                return digest(VERSION, reader, settings, files, size is None, content)

            def documents(convert: Convert = convert) -> Iterator[Any]:
                read = (self.reader.read(each, selection, convert) for each in extents)
                return chain.from_iterable(read)

            def locate(indices: Collection[int]) -> dict[int, str]:
                return places(documents, convert, indices)

            return Part(key=key, documents=documents, size=size, split=split, locate=locate)

        parts = [part(*each) for each in divided(listing.files, self.reader)]
        notes = tuple(listing.notes(self.reader.encoding))
        return [replace(each, notes=notes) for each in parts[:1]] + parts[1:]

    def _how_read(self, file: File) -> list[Any]:
        """What decides a file's records, apart from its content and the reader's other settings."""
        name = file.path.name
        encoding = declared_for(str(file.path), self.reader.encoding)
        if suffix_of(name) in (*ARCHIVE_SUFFIXES, ""):  # It may have files of its own.
            return [name, file.named, encoding, self.reader.encoding, self.include, self.exclude]
        chosen = [self.include, self.exclude] if file.named else None  # Likewise, by its content.
        return [Path(name.lower()).suffixes, file.named, encoding, chosen]


def content_of(extents: Sequence[Extent], cache: Path) -> str:
    """A hash of the bytes, which are read again only if a file's size, inode or times change."""

    def content() -> str:
        # The start of a file decides how each range of it is read.
        heads = [each.file.content_hash(0, HEAD_BYTES) for each in extents if each.span]
        return digest(heads, [each.file.content_hash(*each.bounds()) for each in extents])

    signature = digest("content", [(each.file.signature, each.span) for each in extents])
    return remembered(cache, signature, content)


def text_bytes(file: File) -> int:
    """A guess, which takes compression to leave a third."""
    return file.size * (3 if file.path.suffix.lower() in (*COMPRESSED_SUFFIXES, ".parquet") else 1)


def divided(
    files: Mapping[Split | None, Sequence[File]], reader: Reader
) -> Iterator[tuple[list[Extent], int | None, Split | None]]:
    """Small files in groups, large ones in ranges, and alone those that only read as a stream.

    With each come its bytes of text, if they are known, and its split.
    """
    total = sum(file.size for file in chain(*files.values()))
    size = min(max(1 << (total // _PARTS_WANTED).bit_length(), SMALLEST_PART), LARGEST_PART)
    for split, chosen in files.items():
        group: list[Extent] = []
        held = 0
        for file in chosen:
            if group and held + text_bytes(file) > size:
                yield group, held, split
                group, held = [], 0
            if text_bytes(file) <= size:
                group.append(Extent(file))
                held += text_bytes(file)
            elif reader.can_divide(file):
                for start in range(0, file.size, size):
                    stop = min(start + size, file.size)
                    yield [Extent(file, (start, stop))], stop - start, split
            else:
                yield [Extent(file)], None, split
        if group:
            yield group, held, split
