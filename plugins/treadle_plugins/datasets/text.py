"""Text in files."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from treadle import Finding, LocalPath, Split, Workspace, is_url
from treadle.data import DocumentDataset, Part, Splitter
from treadle_plugins.datasets import earlier
from treadle_plugins.datasets.chats.rendered import RenderedChats
from treadle_plugins.datasets.corpus import Corpus, text_bytes
from treadle_plugins.datasets.decoding import Encodings
from treadle_plugins.datasets.fields import CHOOSE_FIELD, texts_in
from treadle_plugins.datasets.files import File, Selection, key_of, survey
from treadle_plugins.datasets.reader import Format, Quoting, Reader, Unit

if TYPE_CHECKING:
    from treadle import Plan


@dataclass(kw_only=True)
class Text(DocumentDataset):
    """Documents from JSON Lines, JSON arrays, Parquet, Arrow, CSV, TSV, and text or source files.

    Files may be compressed with gzip, zstd, bzip2 or xz, or lie in zip and tar archives. A document
    may have up to 256 MB.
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
    encoding: Encodings = None
    """For files that aren't UTF-8, the encoding by pattern: `{old/*.txt:cp1252}`. A bare name is
    for every file without a byte-order mark."""
    quoting: Quoting = "auto"
    """Whether quotation marks enclose the cells of CSV and TSV (`standard`) or are just text
    (`none`). `auto` stops at a TSV that could be either. `backslash` is for Spark's CSV, which
    puts a backslash before a quotation mark in a cell."""
    skip_bad: bool = False
    """Skip and count rows that can't be read, instead of stopping at the first."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        key, watched = key_of(self, plan), RenderedChats(partial(texts_in, self.field))
        yield from self._corpus().findings(plan, key, watched)
        yield from watched.findings(plan, key)

    def estimate(self, bytes_per_token: float) -> Mapping[str, tuple[float, float, float]]:
        deadline = time.monotonic() + 1
        selection = Selection(self.include, self.exclude)
        tokens: dict[Split | None, float] = {None: 0, "validation": 0, "test": 0}
        for split, setting, sources in self._corpus().sources():
            for source in sources:
                if is_url(source):
                    return {}
                for entry in survey(source, selection, f"data.{setting}"):
                    if time.monotonic() > deadline:
                        return {}
                    if isinstance(entry, File):
                        tokens[split] += text_bytes(entry) / bytes_per_token
        usual = Splitter() if self.validation_paths else Splitter.default(None)
        train, validation = (Splitter.of(self.split) if self.split else usual).shares()
        held_out = tokens[None] * validation + tokens["validation"]
        return {"data": (1.0, tokens[None] * train, held_out)}

    def parts(self, workspace: Workspace) -> Sequence[Part]:
        if workspace.earlier:
            return earlier.text_parts(self._corpus(), workspace.cache)
        return self._corpus().parts(workspace, partial(texts_in, self.field))

    def _corpus(self) -> Corpus:
        reader = Reader(
            fields=(self.field,),
            advice=CHOOSE_FIELD,
            format=self.format,
            unit=self.unit,
            encoding=self.encoding,
            quoting=self.quoting,
            skip_bad=self.skip_bad,
        )
        return Corpus(
            paths=self.paths,
            validation_paths=self.validation_paths,
            test_paths=self.test_paths,
            include=self.include,
            exclude=self.exclude,
            reader=reader,
        )
