"""The records of a Hugging Face dataset.

`datasets` says which files make a split, and Treadle's own readers read them: its readers guess
types, so that the cell `NA` would be lost and `007` become 7. It reads only other formats, and
files for which the dataset's card sets options.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from treadle import Failed, Finding, Refused, Split, Workspace, did_you_mean, import_extra, is_url
from treadle.data import Part, Skipped, digest, remembered
from treadle_plugins.datasets import saved_datasets
from treadle_plugins.datasets.answers import keep_answer, kept_answer, warn_of_kept
from treadle_plugins.datasets.files import BLOCK, File, Selection, find, printable
from treadle_plugins.datasets.reader import VERSION, Reader, converted
from treadle_plugins.datasets.rows import Convert, Record, Row, places
from treadle_plugins.datasets.streams import Source, suffix_of
from treadle_plugins.huggingface_files import hub_errors, is_local

if TYPE_CHECKING:
    from treadle import Plan

COMMIT = re.compile("[0-9a-f]{40}")

_OWN_FORMATS = ("json", "csv", "parquet", "arrow")
_DATA = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".zip", ".tar")
_NO_EFFECT = ("name", "version", "data_dir", "data_files", "description", "features")
_CELLS_AS_TEXT = {"converters": dict.fromkeys(range(1000), str), "na_filter": False}


class _Layout(TypedDict):
    """How one version of a dataset is stored."""

    format: str
    options: dict[str, str]
    """What the card says about reading it."""
    splits: dict[str, list[tuple[str, str]]]
    """Each file's path in the repository, and the hash of its content."""
    others: list[str]
    """Files that look like data, and are in none of these splits."""


@dataclass(frozen=True, kw_only=True)
class HubSource:
    """The settings mean what those of `Hub` do."""

    path: str
    subset: str | None = None
    revision: str | None = None
    files: Sequence[str] = ()
    train_split: str = "train"
    validation_split: str | None = None
    test_split: str | None = None
    limit: int | None = None
    reader: Reader

    def findings(self, plan: Plan, key: str, convert: Convert) -> Iterator[Finding]:
        """Mistakes that show without a network. The arguments are as for `Corpus.findings`."""
        if not self.path:
            example = f"{key}.path=HuggingFaceFW/fineweb-edu {key}.subset=sample-10BT"
            yield Finding("error", f"{key}.path", "needs a hub name or a folder.", example)
        elif is_url(self.path):
            message = "takes a name on the hub, such as HuggingFaceFW/fineweb-edu, and not a URL."
            yield Finding("error", f"{key}.path", f"{message} For a file's URL, use data=text.")
        elif is_local(self.path) and not Path(self.path).is_dir():
            yield Finding("error", f"{key}.path", f"there is no folder {self.path}.")
        if importlib.util.find_spec("datasets") is None:
            yield Finding("error", key, "hub needs a package: `pip install datasets`.")

    def splits(self) -> list[tuple[Split | None, str]]:
        """Each split that is used, with the dataset's name for it."""
        names: dict[Split | None, str | None] = {
            None: self.train_split,
            "validation": self.validation_split,
            "test": self.test_split,
        }
        return [(split, name) for split, name in names.items() if name is not None]

    def parts(self, workspace: Workspace, convert: Convert, settings: Any = None) -> list[Part]:
        """One part for each file. The arguments are as for `Corpus.parts`."""
        version = self.version(workspace.cache)
        commit = None if is_local(self.path) else version
        layout = self._saved_layout(workspace.cache) or remembered(
            workspace.cache,
            digest("hub layout", VERSION, version, self.subset, self.files),
            partial(self._layout, commit, workspace.cache),
        )
        how = [VERSION, asdict(self.reader), settings, layout["format"], layout["options"]]
        parts = []
        for split, name in self.splits():
            if name not in layout["splits"]:
                raise Refused(
                    f"data.{split or 'train'}_split: {self.path} has no split '{name}'. Its splits "
                    f"are: {', '.join(layout['splits'])}. {did_you_mean(name, layout['splits'])}"
                )
            files = layout["splits"][name]
            for group in [files] if self.limit else [[file] for file in files]:
                content = [(Path(path).suffixes, hashed) for path, hashed in group]
                paths = [path for path, _ in group]
                read = partial(self._documents, layout, paths, commit)
                documents, locate = partial(read, convert), partial(places, read, convert)
                key = partial(digest, "hub", how, content, self.limit)
                parts.append(Part(key=key, documents=documents, split=split, locate=locate))
        notes = tuple(self._unread(layout))
        return [dataclasses.replace(each, notes=notes) for each in parts[:1]] + parts[1:]

    def _unread(self, layout: _Layout) -> Iterator[str]:
        if unused := layout["splits"].keys() - {name for _, name in self.splits()}:
            yield printable(f"Left out the dataset's other splits: {', '.join(sorted(unused))}.")
        if others := layout["others"]:
            example = printable(others[0])
            yield f"Left out files in no split of this subset: {len(others):,} (such as {example})."

    def version(self, cache: Path) -> str:
        """The commit on the hub, or a hash of a folder's content."""
        if is_local(self.path):
            files = find(self.path, Selection(cache=cache, takes_bookkeeping=True), "data.path")
            return digest([(file.name, _hash_of(file, cache)) for file in files])
        if self.revision and COMMIT.fullmatch(self.revision):
            return self.revision
        from huggingface_hub import dataset_info

        question = digest("hub commit", self.path, self.revision)
        try:
            with hub_errors(self.path, "data.path"):
                commit = str(dataset_info(self.path, revision=self.revision, timeout=30).sha)
        except (Refused, Failed):
            if (known := kept_answer(cache, question)) is None:
                raise
            warn_of_kept(f"data.path: the hub didn't say which commit of {self.path} is newest.")
            return str(known)
        keep_answer(cache, question, commit)
        return commit

    def _saved_layout(self, cache: Path) -> _Layout | None:
        """That of a folder from `save_to_disk`, which `datasets` won't stream."""
        root = Path(self.path)
        if not is_local(self.path) or self.files:
            return None
        names = saved_datasets.split_names(root)
        folders = {name: root / name for name in names} if names else {"train": root}
        splits = {}
        for name, folder in folders.items():
            if (files := saved_datasets.data_files(folder)) is None:
                return None
            splits[name] = [(str(f.path.relative_to(root)), _hash_of(f, cache)) for f in files]
        return _Layout(format="arrow", options={}, splits=splits, others=[])

    def _layout(self, commit: str | None, cache: Path) -> _Layout:
        with self._library():
            builder = _builder(self.path, self.subset, tuple(self.files), commit)
            hashes = self._hashes(commit, cache)
        config, splits = builder.config, {}
        for name, files in config.data_files.items():
            paths = [self._relative(str(file), commit) for file in files]
            splits[str(name)] = [(p, hashes.get(p) or self._hash(p, commit, cache)) for p in paths]
        options = {name: repr(value) for name, value in _options(config).items()}
        listed = {path for files in splits.values() for path, _ in files}
        others = [path for path in hashes if path not in listed and suffix_of(path) in _DATA]
        return _Layout(format=builder.name, options=options, splits=splits, others=others)

    def _relative(self, file: str, commit: str | None) -> str:
        if commit:
            return file.partition(f"@{commit}/")[2]
        for root in (Path(self.path).absolute(), Path(self.path).resolve()):
            if Path(file).is_relative_to(root):
                return str(Path(file).relative_to(root))
        return file

    def _hashes(self, commit: str | None, cache: Path) -> dict[str, str | None]:
        """A file keeps its hash, and so its tokens, through commits that change other files."""
        if commit is None:
            files = find(self.path, Selection(cache=cache), "data.path")
            return {file.name: _hash_of(file, cache) for file in files}
        from huggingface_hub import dataset_info

        siblings = dataset_info(self.path, revision=commit, files_metadata=True).siblings or []
        return {file.rfilename: file.blob_id for file in siblings}

    def _hash(self, path: str, commit: str | None, cache: Path) -> str:
        """For a file that `_hashes` lacks, such as a hidden one that the card names."""
        return f"{commit}/{path}" if commit else _hash_of(File.at(Path(self.path, path)), cache)

    @contextmanager
    def _library(self) -> Iterator[Any]:
        datasets = import_extra("datasets", "hub", "data=hub")
        # It would import torch to suit a DataLoader, and ask another server for the columns' types.
        config = datasets.config
        before = config.TORCH_AVAILABLE, config.USE_PARQUET_EXPORT
        config.TORCH_AVAILABLE = config.USE_PARQUET_EXPORT = False
        try:
            with hub_errors(self.path, "data.path"):
                yield datasets
        except (ValueError, FileNotFoundError, datasets.exceptions.DatasetsError) as error:
            raise Refused(f"data.path: can't read {self.path}: {error}") from None
        finally:
            config.TORCH_AVAILABLE, config.USE_PARQUET_EXPORT = before

    def _documents(
        self, layout: _Layout, paths: Sequence[str], commit: str | None, convert: Convert
    ) -> Iterator[Any]:
        is_own = layout["format"] in _OWN_FORMATS and not layout["options"]
        read = self._read if is_own else partial(self._read_by_library, layout["format"])
        rows = chain.from_iterable(read(path, commit) for path in paths)
        return converted(_first(rows, self.limit) if self.limit else rows, convert)

    def _open(self, path: str, commit: str | None) -> Any:
        return _HubFile(self.path, path, commit) if commit else Path(self.path, path).open("rb")

    def _read(self, path: str, commit: str | None) -> Iterator[Row]:
        with self._open(path, commit) as file:
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            where = f"{self.path}/{path}"
            source = Source(path=where, name="", named=True, stream=file, size=size, file=file)
            yield from self.reader.read_source(source, lambda record: (record,))

    def _read_by_library(self, format: str, path: str, commit: str | None) -> Iterator[Row]:
        rows = self.reader.rows_of(f"{self.path}/{path}")
        url = f"hf://datasets/{self.path}@{commit}/{path}" if commit else str(Path(self.path, path))
        with self._library() as datasets:
            options = _options(_builder(self.path, self.subset, tuple(self.files), commit).config)
            if format == "csv":
                options |= _CELLS_AS_TEXT
            files = datasets.data_files.DataFilesList([url], origin_metadata=[()])
            stream = datasets.load_dataset(
                format,
                data_files=datasets.data_files.DataFilesDict({"train": files}),
                split="train",
                streaming=True,
                **options,
            )
            for number, row in enumerate(stream, 1):
                yield Record(row, number, rows)


def _hash_of(file: File, cache: Path) -> str:
    return remembered(cache, digest("file", file.signature), file.content_hash)


def _builder(path: str, subset: str | None, files: tuple[str, ...], commit: str | None) -> Any:
    """Each call costs several requests, which the hub rations, so a process asks only once."""
    load = _load_builder if commit else _load_builder.__wrapped__
    return load(path, subset, files, commit)


@cache
def _load_builder(path: str, subset: str | None, files: tuple[str, ...], commit: str | None) -> Any:
    import datasets

    chosen = list(files) or None
    return datasets.load_dataset_builder(path, subset, data_files=chosen, revision=commit)


def _options(config: Any) -> dict[str, Any]:
    """The settings of a builder that differ from its defaults."""
    options = {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(config)
        if field.name not in _NO_EFFECT and getattr(config, field.name) != field.default
    }
    return {} if options == {"sep": "\t"} else options  # `datasets` sets that for any .tsv.


def _first(rows: Iterator[Row], limit: int) -> Iterator[Row]:
    """Up to the record that makes `limit`. Rows that were skipped don't count."""
    for row in rows:
        yield row
        if not isinstance(row, Skipped) and not (limit := limit - 1):
            return


class _HubFile(io.RawIOBase):
    """A file on the hub, read by ranges. A failure of the network isn't taken for damage."""

    def __init__(self, repository: str, path: str, commit: str) -> None:
        from huggingface_hub import HfFileSystem

        self._repository = repository
        with self._network():
            name = f"datasets/{repository}@{commit}/{path}"
            self._file = HfFileSystem().open(name, "rb", block_size=8 * BLOCK)

    @contextmanager
    def _network(self) -> Iterator[None]:
        try:
            with hub_errors(self._repository, "data.path"):
                yield
        except (OSError, Refused) as error:
            raise Failed(f"{error} Finished files are kept.") from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._network():
            return int(self._file.readinto(buffer))
