"""Text in files."""

from __future__ import annotations

import codecs
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import Finding, LocalPath, Refused, Split, Workspace
from treadle.data import Document, DocumentDataset, Part, Splitter, digest, remembered
from treadle_plugins.datasets.decoding import COMPRESSED_SUFFIXES, HEAD_BYTES, Extent
from treadle_plugins.datasets.downloads import download, file_system, is_url
from treadle_plugins.datasets.files import File, Selection, find, key_of, rekeyed
from treadle_plugins.datasets.reader import Format, Reader, Unit, suffix_of

if TYPE_CHECKING:
    from treadle import Plan

SMALLEST_PART = 2**22
LARGEST_PART = 2**29
_PARTS_WANTED = 512
_READER_VERSION = 1  # Raise it when a reader would find other documents in the same file.


@dataclass(kw_only=True)
class Text(DocumentDataset):
    """Documents from JSON Lines, JSON arrays, Parquet, CSV, TSV, and text or source files.

    Files may be compressed with gzip, zstd, bzip2 or xz. A document may have up to 256 MB.
    """

    paths: Sequence[LocalPath] = ()
    """Files, folders, patterns such as `corpus/**/*.jsonl`, and fsspec URLs."""
    field: str = "text"
    """The field or column that holds the text. `a.b` reaches into a nested one."""
    validation_paths: Sequence[LocalPath] = ()
    """Files that are for validation. With these, `split` holds out nothing by default."""
    test_paths: Sequence[LocalPath] = ()
    """Files that are for the test split."""
    include: Sequence[str] = ()
    """Of the files in folders, take only those that match one of these, such as `*.py`."""
    exclude: Sequence[str] = ()
    """Leave out files and folders that match one of these, such as `site-packages`. Hidden ones are
    always left out."""
    format: Format = "auto"
    """How to read the files. `auto` goes by each one's extension, and then by its content."""
    unit: Unit = "file"
    """What makes one document in a text file. Blank lines separate paragraphs."""
    encoding: str | None = None
    """The encoding of files that are neither UTF-8 nor UTF-16, such as `cp1252`."""
    skip_bad: bool = False
    """Skip and count rows that can't be read, instead of stopping at the first."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        if plan.prepared is not None:
            return
        key = key_of(self, plan)
        if mistakes := list(self._mistakes(key)):
            yield from mistakes
            return
        selection = Selection(self.include, self.exclude, plan.config.cache)
        for _, setting, sources in self._sources():
            for index, source in enumerate(sources):
                try:
                    if is_url(source):
                        file_system(source, setting)
                        continue
                    file = next(find(source, selection, setting))
                    if index == 0:  # One document shows a wrong field, format or encoding.
                        next(self._reader().read(Extent(file)), None)
                except Refused as error:
                    message = rekeyed(str(error).removeprefix(f"{setting}: "), key)
                    yield Finding("error", f"{key}.{setting}", message)

    def estimate(self, bytes_per_token: float) -> Mapping[str, tuple[float, float, float]]:
        deadline = time.monotonic() + 1
        tokens: dict[Split | None, float] = {None: 0, "validation": 0, "test": 0}
        for split, setting, sources in self._sources():
            for source in sources:
                if is_url(source):
                    return {}
                for file in find(source, Selection(self.include, self.exclude), f"data.{setting}"):
                    if time.monotonic() > deadline:
                        return {}
                    tokens[split] += _text_bytes(file) / bytes_per_token
        usual = Splitter() if self.validation_paths else Splitter.default(None)
        train, validation = (Splitter.of(self.split) if self.split else usual).shares()
        held_out = tokens[None] * validation + tokens["validation"]
        return {"data": (1.0, tokens[None] * train, held_out)}

    def _mistakes(self, key: str) -> Iterator[Finding]:
        if not any(sources for _, _, sources in self._sources()):
            message = "is needed: name the files, folders, patterns or URLs that hold your text."
            yield Finding("error", f"{key}.paths", message, f"{key}.paths=corpus.jsonl")
        try:
            b"a".decode(codecs.lookup(self.encoding or "utf-8").name, "ignore")
        except LookupError:
            message = f"'{self.encoding}' is not an encoding that Python knows."
            yield Finding("error", f"{key}.encoding", message, f"{key}.encoding=cp1252")

    def _sources(self) -> list[tuple[Split | None, str, Sequence[str]]]:
        return [
            ("validation", "validation_paths", self.validation_paths),
            ("test", "test_paths", self.test_paths),
            (None, "paths", self.paths),
        ]

    def parts(self, workspace: Workspace) -> Sequence[Part]:
        for finding in self._mistakes("data"):
            raise Refused(str(finding))
        files = self._files(workspace.cache)
        total = sum(file.size for file in chain(*files.values()))
        size = min(max(1 << (total // _PARTS_WANTED).bit_length(), SMALLEST_PART), LARGEST_PART)
        reader = self._reader()
        return [
            _part(extents, text_bytes, split, reader, workspace.cache)
            for split, chosen in files.items()
            for extents, text_bytes in _divided(chosen, size, reader)
        ]

    def _reader(self) -> Reader:
        return Reader(
            field=self.field,
            format=self.format,
            unit=self.unit,
            encoding=self.encoding,
            skip_bad=self.skip_bad,
        )

    def _files(self, cache: Path) -> dict[Split | None, list[File]]:
        """Each file once. One that is named for a held-out split is not trained on as well."""
        selection = Selection(self.include, self.exclude, cache)
        files: dict[Split | None, list[File]] = {}
        seen: set[Path] = set()
        for split, setting, sources in self._sources():
            files[split] = []
            for source in sources:
                if is_url(source):
                    found: Iterable[File] = download(source, selection, cache, f"data.{setting}")
                else:
                    found = find(source, selection, f"data.{setting}")
                for file in found:
                    if (real := file.path.resolve()) not in seen:
                        seen.add(real)
                        files[split].append(file)
        return files


def _text_bytes(file: File) -> int:
    """A guess, which takes compression to leave a third."""
    return file.size * (3 if file.path.suffix.lower() in (*COMPRESSED_SUFFIXES, ".parquet") else 1)


def _divided(
    files: Sequence[File], size: int, reader: Reader
) -> Iterator[tuple[list[Extent], int | None]]:
    """Small files in groups, large ones in ranges, and alone those that only read as a stream."""
    group: list[Extent] = []
    held = 0
    for file in files:
        text_bytes = _text_bytes(file)
        if group and held + text_bytes > size:
            yield group, held
            group, held = [], 0
        if text_bytes <= size:
            group.append(Extent(file))
            held += text_bytes
        elif reader.can_divide(file):
            for start in range(0, file.size, size):
                stop = min(start + size, file.size)
                yield [Extent(file, (start, stop))], stop - start
        else:
            yield [Extent(file)], None
    if group:
        yield group, held


def _part(
    extents: list[Extent], size: int | None, split: Split | None, reader: Reader, cache: Path
) -> Part:
    def content() -> str:
        # The start of a file decides how each range of it is read.
        heads = [each.file.content_hash(0, HEAD_BYTES) for each in extents if each.span]
        return digest(heads, [each.file.content_hash(*each.bounds()) for each in extents])

    def key() -> str:
        signature = digest("content", [(each.file.signature, each.span) for each in extents])
        kinds = [(suffix_of(each.file.path), each.file.named) for each in extents]
        hashed = remembered(cache, signature, content)
        return digest(_READER_VERSION, asdict(reader), kinds, size is None, hashed)

    def documents() -> Iterator[Document]:
        return chain.from_iterable(map(reader.read, extents))

    return Part(key=key, documents=documents, size=size, split=split)
