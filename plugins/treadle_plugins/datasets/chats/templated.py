"""What `chat` and `pairs` share: where rows come from, the template, and packing."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
from pydantic import Field

from treadle import (
    Codec,
    Filter,
    Finding,
    LocalPath,
    PathOrName,
    Prepared,
    Refused,
    Samples,
    Split,
    Window,
    Workspace,
    is_url,
)
from treadle.data import SPLITS, Arrays, Part, Record, RecordDataset, Skipped
from treadle_plugins.datasets import rows
from treadle_plugins.datasets.chats.messages import SHARED_FIELDS, BadChat, Conversation, is_blank
from treadle_plugins.datasets.chats.packing import Overlong, PackedRecords, Packing, fitted_lengths
from treadle_plugins.datasets.corpus import Corpus
from treadle_plugins.datasets.decoding import Encodings
from treadle_plugins.datasets.files import rekeyed
from treadle_plugins.datasets.hub_source import HubSource
from treadle_plugins.datasets.reader import Format, Quoting, Reader
from treadle_plugins.tokenizers.codec import JsonCodec

if TYPE_CHECKING:
    from treadle import Plan
    from treadle_plugins.datasets.chats.encoding import ChatEncoder
    from treadle_plugins.datasets.chats.templates import Source

OverlongRule: TypeAlias = Literal["cut", "drop", "refuse"]

_VERSION = 2  # Raise it when the same row would give other messages.
_PREVIEWED = 1000
"""How many rows are tried before the data is prepared."""


@dataclass(kw_only=True)
class Templated(RecordDataset):
    paths: Sequence[LocalPath] = ()
    """Files, folders, patterns and URLs, in any format that `text` reads records from."""
    validation_paths: Sequence[LocalPath] = ()
    """Files that are for validation. With these, `split` holds out nothing by default."""
    test_paths: Sequence[LocalPath] = ()
    """Files that are for the test split."""
    template: PathOrName | None = None
    """A chat template: a Jinja file, its text, or a model to take it from. The default is the
    tokenizer's own, or for a base model a plain one. The export carries it."""
    overlong: OverlongRule = "cut"
    """What happens to a chat that is longer than a sequence: `cut` its end off, `drop` it, or
    `refuse` to start. One that would be cut before its first target is dropped."""
    skip_bad: bool = False
    """Skip and count rows that can't be used, instead of stopping at the first."""
    path: PathOrName = ""
    """Instead of `paths`: a dataset's name on the Hugging Face hub. It needs the `hub` extra."""
    subset: str | None = None
    """Which of the hub dataset's configurations to use."""
    revision: str | None = None
    """Its branch, tag or commit."""
    train_split: str = "train"
    """Its own split to read, which `split` then divides."""
    validation_split: str | None = None
    """Its own split for validation."""
    limit: Annotated[int, Field(ge=1)] | None = None
    """Read only this many rows from the start of each of its splits."""
    include: Sequence[str] = ()
    """Of the files in folders, take only those that match one of these."""
    exclude: Sequence[str] = ()
    """Leave out files and folders that match one of these."""
    format: Format = "auto"
    """How to read the files, as for `text`."""
    encoding: Encodings = None
    """For files that aren't UTF-8, as for `text`."""
    quoting: Quoting = "auto"
    """Whether quotation marks enclose the cells of CSV and TSV, as for `text`."""

    _noun: ClassVar[str]
    _advice: ClassVar[str]
    """What to do about a row that lacks the fields."""

    @abstractmethod
    def _fields(self) -> tuple[str, ...]:
        """Every field that `_conversations` may read."""

    @abstractmethod
    def _settings(self) -> list[Any]:
        """The subclass's settings that decide what is stored."""

    @abstractmethod
    def _conversations(self, row: rows.Record) -> list[Conversation]:
        """The chat in a row, or the sides of its pair. This and `_encode` may raise `BadChat`."""

    @abstractmethod
    def _encode(self, encoder: ChatEncoder, conversations: list[Conversation]) -> Arrays: ...

    @abstractmethod
    def _cut(self, record: Arrays, room: int) -> Arrays | None: ...

    def parts(self, workspace: Workspace) -> Sequence[Part]:
        settings = [self._noun, _VERSION, *self._settings()]
        return self._source().parts(workspace, self._records, settings)

    def _records(self, row: rows.Record) -> Iterator[Record | Skipped]:
        """Every row of every source passes through here."""
        if is_blank(row):
            yield Skipped("blank rows")
            return
        try:
            conversations = self._conversations(row)
        except BadChat as error:
            yield row.bad(*error.args)
            return
        yield _record(conversations, row)

    def rewrite_record(self, record: Record, rewrite: Callable[[str], str]) -> Record:
        conversations, row = record.value
        rewritten = [chat.rewritten(rewrite) for chat in conversations]
        return record if rewritten == conversations else _record(rewritten, row)

    def compared_text(self, record: Record) -> str:
        return _encodable("\n".join(chat.compared() for chat in record.value[0]))

    def _source(self) -> Corpus | HubSource:
        reader = Reader(
            fields=(*self._fields(), *SHARED_FIELDS),
            advice=f"{self._advice}.",
            format=self.format,
            encoding=self.encoding,
            quoting=self.quoting,
            skip_bad=self.skip_bad,
        )
        if self.path:
            return HubSource(
                path=self.path,
                subset=self.subset,
                revision=self.revision,
                train_split=self.train_split,
                validation_split=self.validation_split,
                limit=self.limit,
                reader=reader,
            )
        return Corpus(
            paths=self.paths,
            validation_paths=self.validation_paths,
            test_paths=self.test_paths,
            include=self.include,
            exclude=self.exclude,
            reader=reader,
        )

    def adapt(self, codec: Codec) -> Codec:
        source, encoder = self._chat_encoder(codec)
        assert isinstance(codec, JsonCodec)
        config = {**codec.definition.config, "chat_template": source}
        adapted = type(codec)(replace(codec.definition, config=config, stops=encoder.stops))
        adapted.notes = codec.notes
        if self.template is None and not codec.definition.config.get("chat_template"):
            adapted.notes += ("The tokenizer has no chat template, so it gets the default one.",)
        return adapted

    def encoder(self, codec: Codec) -> _RecordEncoder:
        _, encoder = self._chat_encoder(codec)
        return _RecordEncoder(encoder.key, lambda chats: self._encode(encoder, chats))

    def _chat_encoder(self, codec: Codec) -> tuple[Source, ChatEncoder]:
        from treadle_plugins.datasets.chats.encoding import ChatEncoder
        from treadle_plugins.datasets.chats.templates import find_template

        if not isinstance(codec, JsonCodec):
            raise Refused(
                f"tokenizer: {self._noun} need a tokenizer in Hugging Face's format, which "
                f"{type(codec).__name__} is not. Use tokenizer=hf tokenizer.path=FOLDER_OR_HUB_NAME"
            )
        source = find_template(self.template, codec.definition)
        return source, ChatEncoder(source, codec.definition)

    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        key = (prepared.stores, split, window.length)
        if key not in self._packings:
            stored = self.stored(prepared, codec, split)
            self._packings[key] = Packing(stored, window.length, self._fit)
        return PackedRecords(self._packings[key], codec, seed)

    @cached_property
    def _packings(self) -> dict[tuple[Any, Split, int], Packing]:
        """Preflight opens a split many times, and planning its rows takes a moment."""
        return {}

    def _fit(self, record: Arrays, room: int) -> Arrays | None:
        return self._cut(record, room) if self.overlong == "cut" else None

    def check(self, plan: Plan) -> Iterator[Finding]:
        key = plan.key_of(self)
        findings = list(self._mistakes(plan, key))
        if not findings:
            findings = list(self._source().findings(plan, key, self._records))
        yield from findings
        if any(finding.level == "error" for finding in findings):
            return
        if plan.prepared is None:
            # Filters may remove or mend the very rows that a preview would object to.
            if not any(isinstance(each, Filter) for _, each in plan.components()):
                yield from self._preview(plan, key)
            return
        with contextlib.suppress(Refused):  # As for a blend's source that is left with nothing.
            for split in SPLITS:
                plan.samples(split)
        room = plan.objective.window(plan.train.seq_len).length
        found = [each.overlong for at, each in self._packings.items() if at[2] == room]
        yield from self._overlong_findings(found, key, "the")

    def _mistakes(self, plan: Plan, key: str) -> Iterator[Finding]:
        if self.path and (self.paths or self.validation_paths or Path(self.path).is_file()):
            message = "is for a dataset on the hub. Give files as `paths`, and not both."
            yield Finding("error", f"{key}.path", message)
        if not self.path:
            for name in ("subset", "revision", "validation_split", "limit"):
                if getattr(self, name) is not None:
                    message = f"is only for a dataset on the hub, which {key}.path names."
                    yield Finding("error", f"{key}.{name}", message, f"{key}.{name}=null")
        if not plan.objective.causal:
            message = f"{self._noun} need an objective that predicts the next token."
            yield Finding("error", "objective", message)
        for other_key, other in plan.components():
            if isinstance(other, Templated) and self.template and other.template != self.template:
                message = f"it differs from that of {other_key}, but a model has only one."
                if other.template:
                    yield Finding("error", f"{key}.template", message, f"{key}.template=null")

    def _preview(self, plan: Plan, key: str) -> Iterator[Finding]:
        """Encode the first rows, if they are at hand, to show bad and overlong ones at once."""
        if self.path or any(map(is_url, (*self.paths, *self.validation_paths, *self.test_paths))):
            return
        try:
            codec = plan.known_codec
        except Refused:
            return  # The tokenizer has a finding of its own.
        if codec is None:
            return
        try:
            encode = self.encoder(plan.data.adapt(codec) if plan.data is not self else codec)
            parts = self.parts(Workspace(cache=plan.config.cache))
            first = list(islice(chain.from_iterable(p.documents() for p in parts), _PREVIEWED + 1))
            encoded = encode([each for each in first[:_PREVIEWED] if isinstance(each, Record)])
        except Refused as error:
            setting, _, rest = str(error).partition(": ")
            if setting.startswith("data.sources."):  # The blend has named the source already.
                yield Finding("error", setting, rest)
            elif setting in ("data.template", "tokenizer"):
                yield Finding("error", setting.replace("data", key), rekeyed(rest, key))
            else:
                yield Finding("error", f"{key}.paths", rekeyed(str(error), key))
            return
        records = [each for each in encoded if not isinstance(each, Skipped)]
        lengths = np.array([len(each["tokens"]) for each in records], np.int64)
        room = plan.objective.window(plan.train.seq_len).length
        _, overlong = fitted_lengths(lengths, records.__getitem__, room, self._fit)
        yield from self._overlong_findings(
            [overlong], key, "the first" if len(first) > _PREVIEWED else "the"
        )

    def _overlong_findings(
        self, found: Sequence[Overlong], key: str, which: str
    ) -> Iterator[Finding]:
        cut, dropped = sum(each.cut for each in found), sum(each.dropped for each in found)
        if not cut + dropped:
            return
        total, longest = sum(each.total for each in found), max(each.longest for each in found)
        message = (
            f"{cut + dropped:,} of {which} {total:,} {self._noun} are longer than a sequence, with "
            f"up to {longest:,} tokens"
        )
        # Without a fix, a finding about the first rows doesn't hide the later one about all.
        fix = f"train.seq_len={-(-(longest - 1) // 64) * 64}" if which == "the" else ""
        if self.overlong == "refuse":
            yield Finding("error", f"{key}.overlong", f"{message}.", fix or f"{key}.overlong=drop")
        else:
            message += f": {cut:,} are cut, and {dropped:,} are dropped."
            is_hopeless = dropped == total and which == "the"
            yield Finding("error" if is_hopeless else "warning", f"{key}.overlong", message, fix)


def _record(conversations: list[Conversation], row: rows.Record) -> Record:
    text = _encodable("\n".join(chat.text() for chat in conversations))
    subject = _encodable(conversations[0].subject())
    return Record(value=(conversations, row), text=text, subject=subject)


def _encodable(text: str) -> str:
    """A lone surrogate is refused with its row when the record is encoded."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class _RecordEncoder:
    key: str
    encode: Callable[[list[Conversation]], Arrays]

    def __call__(self, records: Sequence[Record], /) -> Iterable[Arrays | Skipped]:
        encoded: list[Arrays | Skipped] = []
        for conversations, row in (record.value for record in records):
            try:
                encoded.append(self.encode(conversations))
            except BadChat as error:
                encoded.append(row.bad(*error.args))
        return encoded
