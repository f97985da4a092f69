"""Token ids that another tool prepared, used where they lie."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from treadle import (
    Codec,
    Dataset,
    Finding,
    LocalPath,
    Prepared,
    Refused,
    Samples,
    Split,
    Window,
    Workspace,
    is_url,
)
from treadle.data import Ratios, Splitter
from treadle_plugins.datasets.files import File, Selection, key_of, printable, rekeyed, survey
from treadle_plugins.datasets.listing import Listing
from treadle_plugins.datasets.token_files import id_file
from treadle_plugins.datasets.token_index import default_splitter, gathered, indexed, opened

if TYPE_CHECKING:
    from treadle import Plan

_ALL_TO = {"validation": Splitter(validation=2**64), "test": Splitter(test=0)}


@dataclass(kw_only=True)
class Tokens(Dataset):
    """Trains on files of token ids: nanoGPT's and llm.c's `.bin`, and NumPy's `.npy`.

    Name the tokenizer that made them. The ids aren't copied. They are read once, to check them
    against its vocabulary and to find the documents, each of which ends with its end token.
    """

    paths: Sequence[LocalPath] = ()
    """Files, folders and patterns such as `fineweb_train_*.bin`."""
    validation_paths: Sequence[LocalPath] = ()
    """Files that are for validation. With these, `split` holds out nothing by default."""
    test_paths: Sequence[LocalPath] = ()
    """Files that are for the test split."""
    dtype: Literal["uint8", "uint16", "int16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in files without a header. By default `uint16`, or `uint32` if the
    tokenizer has more than 65,536 ids."""
    split: Ratios | None = None
    """The shares of train, validation and optionally test, as in `90,5,5`. By default 1% of the
    documents are for validation, and more in a small corpus."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        if plan.prepared is not None:
            return
        key = key_of(self, plan)
        try:
            self._listing()
        except Refused as error:
            setting, _, message = rekeyed(str(error), key).partition(": ")
            yield Finding("error", setting, message)
        if plan.tokenizer.fits and self is plan.data:
            message = "it learns from text, but the data is already tokenized."
            yield Finding("error", "tokenizer", message, "tokenizer=hf tokenizer.path=FOLDER")

    def _listing(self) -> Listing:
        if not self.paths:
            raise Refused("data.paths: name the files of ids, as in data.paths=train.bin")
        selection = Selection(include=["*.bin", "*.npy"], unwanted="aren't .bin or .npy")
        listing = Listing(selection, skip_bad=False)
        sources: list[tuple[Split | None, str, Sequence[str]]] = [
            ("validation", "data.validation_paths", self.validation_paths),
            ("test", "data.test_paths", self.test_paths),
            (None, "data.paths", self.paths),
        ]
        for split, key, paths in sources:
            for source in paths:
                if is_url(source):
                    raise Refused(f"{key}: ids are read in place, so download the files first.")
                entries = list(survey(source, selection, key))
                for entry in entries:
                    if not isinstance(entry, File) and entry.fault:
                        raise Refused(f"{key}: {entry.refusal()}. Mend the link or delete it.")
                listing.add(entries, split, key)
        return listing

    def prepare(self, codec: Codec, workspace: Workspace) -> Prepared:
        listing = self._listing()
        files = [
            (split, id_file(file.path, self.dtype, codec.size, codec.special.end))
            for split, chosen in listing.files.items()
            for file in chosen
        ]
        free = [file for split, file in files if split is None]
        if not any(file.count for file in free):
            raise Refused("data.paths: the files hold no ids to train on.")
        if self.split:
            splitter = Splitter.of(self.split)
        else:
            splitter = Splitter() if self.validation_paths else default_splitter(free)
        shard, shards = workspace.shard or (0, 1)
        records = [
            indexed(file, _ALL_TO[split] if split else splitter, workspace.cache)
            for split, file in files[shard::shards]
        ]
        notes = [*listing.notes(None), *_held_out_by_name([file.tokens for file in free])]
        return gathered(records, codec, notes)

    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        return opened(prepared, codec, split, window, seed)


def _held_out_by_name(paths: Sequence[Path]) -> Iterator[str]:
    """nanoGPT and llm.c write their validation files beside those for training."""
    for path in paths:
        if {"val", "valid", "validation"} & set(path.stem.lower().split("_")):
            yield f"{printable(path)} is trained on. To validate on it, use validation_paths."
            return
