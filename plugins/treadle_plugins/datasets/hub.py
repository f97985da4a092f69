"""A dataset from the Hugging Face hub."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from treadle import Finding, PathOrName, Workspace
from treadle.data import DocumentDataset, Part
from treadle_plugins.datasets import earlier
from treadle_plugins.datasets.fields import CHOOSE_FIELD, texts_in
from treadle_plugins.datasets.files import key_of
from treadle_plugins.datasets.hub_source import HubSource
from treadle_plugins.datasets.reader import Quoting, Reader

if TYPE_CHECKING:
    from treadle import Plan


@dataclass(kw_only=True)
class Hub(DocumentDataset):
    """Streams a Hugging Face dataset into the token store. It needs the `hub` extra."""

    path: PathOrName = ""
    """The dataset's name on the hub, a folder laid out likewise, or one from `save_to_disk`."""
    subset: str | None = None
    """Which of the dataset's configurations to use, such as `sample-10BT`."""
    revision: str | None = None
    """A branch, tag or commit. A full commit hash keeps updates of the dataset out of the run."""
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
    quoting: Quoting = "auto"
    """Whether quotation marks enclose the cells of CSV and TSV, as for `text`."""
    skip_bad: bool = False
    """Skip and count rows that can't be read, instead of stopping at the first."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        return self._source().findings(plan, key_of(self, plan), partial(texts_in, self.field))

    def parts(self, workspace: Workspace) -> Sequence[Part]:
        if workspace.earlier:
            return earlier.hub_parts(self._source(), workspace.cache)
        return self._source().parts(workspace, partial(texts_in, self.field))

    def _source(self) -> HubSource:
        return HubSource(
            path=self.path,
            subset=self.subset,
            revision=self.revision,
            files=self.files,
            train_split=self.train_split,
            validation_split=self.validation_split,
            test_split=self.test_split,
            limit=self.limit,
            reader=Reader(
                fields=(self.field,),
                advice=CHOOSE_FIELD,
                quoting=self.quoting,
                skip_bad=self.skip_bad,
            ),
        )
