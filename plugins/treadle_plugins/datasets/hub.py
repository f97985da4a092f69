"""A dataset from the Hugging Face hub."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from treadle import Finding, PathOrName, Refused, Split, Workspace, import_extra
from treadle.data import Document, DocumentDataset, Part, digest, remembered
from treadle_plugins.datasets.files import Selection, find, key_of
from treadle_plugins.datasets.rows import Rows
from treadle_plugins.huggingface_files import hub_errors, is_local

if TYPE_CHECKING:
    from treadle import Plan

_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(kw_only=True)
class Hub(DocumentDataset):
    """Streams a Hugging Face dataset into the token store. It needs the `hub` extra."""

    path: PathOrName = ""
    """The dataset's name on the hub, or a folder laid out as its repository is."""
    subset: str | None = None
    """Which of the dataset's configurations to use, such as `sample-10BT`."""
    revision: str | None = None
    """A branch, tag or commit. With a full commit hash, prepared data is found offline."""
    files: Sequence[str] = ()
    """Patterns for the only files of the repository to read. Together they make its `train`."""
    field: str = "text"
    """The column that holds the text."""
    train_split: str = "train"
    """The dataset's own split to read, which `split` then divides."""
    validation_split: str | None = None
    """The dataset's own split for validation. With it, `split` holds out nothing by default."""
    test_split: str | None = None
    """The dataset's own split for testing."""
    limit: Annotated[int, Field(ge=1)] | None = None
    """Read only this many rows from the start of each split."""
    skip_bad: bool = False
    """Skip and count rows whose value isn't text, instead of stopping at the first."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        key = key_of(self, plan)
        if not self.path:
            example = f"{key}.path=HuggingFaceFW/fineweb-edu {key}.subset=sample-10BT"
            yield Finding("error", f"{key}.path", "needs a hub name or a folder.", example)
        elif is_local(self.path) and not Path(self.path).is_dir():
            yield Finding("error", f"{key}.path", f"there is no folder {self.path}.")
        if importlib.util.find_spec("datasets") is None:
            yield Finding("error", key, "hub needs a package: `pip install datasets`.")

    def parts(self, workspace: Workspace) -> Sequence[Part]:
        version = self._version(workspace.cache)
        commit = None if is_local(self.path) else version
        names: dict[Split | None, str | None] = {
            None: self.train_split,
            "validation": self.validation_split,
            "test": self.test_split,
        }
        parts = []
        for split, name in names.items():
            if name is None:
                continue
            source = digest("hub", version, self.subset, self.files, name)
            count = remembered(workspace.cache, source, partial(self._count, name, commit))
            count = 1 if self.limit else count
            for index in range(count):
                key = partial(digest, source, index, self.field, self.limit, self.skip_bad)
                documents = partial(self._documents, name, commit, index, count)
                parts.append(Part(key=key, documents=documents, split=split))
        return parts

    def _version(self, cache: Path) -> str:
        """The commit on the hub, or a hash of a folder's content."""
        if is_local(self.path):
            return digest([
                (
                    file.path.relative_to(self.path).as_posix(),
                    remembered(cache, digest("file", file.signature), file.content_hash),
                )
                for file in find(self.path, Selection(cache=cache), "data.path")
            ])  # fmt: skip
        if self.revision and _COMMIT.fullmatch(self.revision):
            return self.revision
        from huggingface_hub import dataset_info

        with hub_errors(self.path, "data.path"):
            return str(dataset_info(self.path, revision=self.revision).sha)

    @contextmanager
    def _stream(self, name: str, commit: str | None) -> Iterator[Any]:
        datasets = import_extra("datasets", "hub", "data=hub")
        # Otherwise it imports torch, only to make its streams fit for a DataLoader.
        had_torch, datasets.config.TORCH_AVAILABLE = datasets.config.TORCH_AVAILABLE, False
        try:
            with hub_errors(self.path, "data.path"):
                yield datasets.load_dataset(
                    self.path,
                    self.subset,
                    split=name,
                    data_files=list(self.files) or None,
                    revision=commit,
                    streaming=True,
                )
        except (ValueError, FileNotFoundError, datasets.exceptions.DatasetsError) as error:
            raise Refused(f"data.path: can't read '{name}' of {self.path}: {error}") from None
        finally:
            datasets.config.TORCH_AVAILABLE = had_torch

    def _count(self, name: str, commit: str | None) -> int:
        with self._stream(name, commit) as stream:
            return int(stream.num_shards)

    def _documents(
        self, name: str, commit: str | None, index: int, count: int
    ) -> Iterator[Document]:
        source = f"{self.path}, split '{name}', shard {index}"
        rows = Rows(source=source, field=self.field, skip_bad=self.skip_bad, counted_as="row")
        with self._stream(name, commit) as whole:
            stream = whole.take(self.limit) if self.limit else whole.shard(count, index)
            for number, row in enumerate(stream, 1):
                yield from rows.documents(number, row)
