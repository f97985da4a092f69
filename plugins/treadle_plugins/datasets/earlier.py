"""Finds the pieces that the readers' first version cached, for runs that began on them.

Those readers lost or merged some rows, and are gone. What is left of them here is how they chose
files and made keys. A key covers the files' content, so a piece is found only if that is the same.
"""

from functools import partial
from pathlib import Path
from typing import NoReturn

from treadle import Refused, Split, is_url
from treadle.data import Part, digest, remembered
from treadle_plugins.datasets.corpus import Corpus, content_of, divided
from treadle_plugins.datasets.downloads import download
from treadle_plugins.datasets.files import File, Selection, survey
from treadle_plugins.datasets.hub_source import HubSource
from treadle_plugins.datasets.streams import Extent, suffix_of


def _gone() -> NoReturn:
    raise Refused("data: the cache no longer holds what an older Treadle prepared.")


def text_parts(corpus: Corpus, cache: Path) -> list[Part]:
    selection = Selection(corpus.include, corpus.exclude, cache, takes_bookkeeping=True)
    files: dict[Split | None, list[File]] = {}
    seen: set[Path] = set()
    for split, setting, sources in corpus.sources():
        files[split] = []
        for source in sources:
            key = f"data.{setting}"
            found = (
                download(source, selection, cache, key)
                if is_url(source)
                else survey(source, selection, key)
            )
            for entry in found:
                if isinstance(entry, File) and (real := entry.path.resolve()) not in seen:
                    seen.add(real)
                    files[split].append(entry)
    reader = corpus.reader
    settings = {name: getattr(reader, name) for name in ("format", "unit", "encoding", "skip_bad")}
    settings["field"] = reader.fields[0]

    def key_of(extents: list[Extent], size: int | None) -> str:
        kinds = [(suffix_of(each.file.path.name), each.file.named) for each in extents]
        return digest(1, settings, kinds, size is None, content_of(extents, cache))

    return [
        Part(key=partial(key_of, extents, size), documents=_gone, size=size, split=split)
        for extents, size, split in divided(files, reader)
    ]


def hub_parts(hub: HubSource, cache: Path) -> list[Part]:
    version, parts = hub.version(cache), []
    for split, name in hub.splits():
        source = digest("hub", version, hub.subset, hub.files, name)
        for index in range(1 if hub.limit else remembered(cache, source, _gone)):
            key = partial(
                digest, source, index, hub.reader.fields[0], hub.limit, hub.reader.skip_bad
            )
            parts.append(Part(key=key, documents=_gone, split=split))
    return parts
