"""What the built-in models share: starting from a Hugging Face model, with any tokenizer."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeAlias

from pydantic import Field

from treadle import Adapter, Codec, Finding, Model, Operational, PathOrName, Plan, Refused
from treadle_plugins.adapters.tuning import Tuning
from treadle_plugins.models.huggingface.names import matches
from treadle_plugins.models.huggingface.raw_text import raw_text_findings
from treadle_plugins.models.huggingface.source import KEY, RECORD, Source
from treadle_plugins.models.huggingface.tensors import StoredTensors, write_file
from treadle_plugins.models.huggingface.vocabulary import RowMap

if TYPE_CHECKING:
    from torch import Tensor

_CARRIED = "carried.safetensors"

Size: TypeAlias = Annotated[int, Field(ge=1)]
Rate: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


@dataclass(kw_only=True)
class Pretrainable(Model):
    pretrained: PathOrName | None = None
    """A name on the Hugging Face hub, or a folder, to take the architecture and weights from."""
    revision: str | None = None
    """Its branch, tag or commit on the hub."""
    min_shared_tokens: Operational[Annotated[float, Field(ge=0, le=1)]] = 0.5
    """The run's tokenizer and the pretrained model's must have this share of the smaller one's
    tokens in common. Less is taken for a mistake."""
    adapter: Adapter | None = None
    """Train this, such as `lora`, and not the model's own weights."""
    freeze: tuple[str, ...] = ()
    """Patterns for the parameters that don't train, such as `embedding` or `blocks.0`. The rows of
    tokens that the pretrained model lacks always train, so `*` trains only those."""

    _source_class: ClassVar[type[Source]] = Source

    @cached_property
    def _source(self) -> Source | None:
        return self._source_class(self.pretrained, self.revision) if self.pretrained else None

    @cached_property
    def _row_maps(self) -> dict[str, RowMap]:
        return {}

    @property
    def starts_pretrained(self) -> bool:
        return bool(self.pretrained)

    def pretrained_vocab_size(self) -> int | None:
        return self._stored_rows() if self._source else None

    def source_revision(self) -> str | None:
        return self._source.commit if self._source else None

    def save(self, folder: Path) -> None:
        if self._source:
            self._source.save(folder)
        if carried := self._carried():
            write_file(folder / _CARRIED, carried)

    def load(self, folder: Path) -> Self:
        if not (self.pretrained and (folder / RECORD).is_file()):
            return self
        loaded = dataclasses.replace(self)
        loaded._source = self._source_class(self.pretrained, self.revision, folder)
        return loaded

    def adaptation(self, plan: Plan) -> Adapter | None:
        if self.adapter is None and not self.freeze:
            return None
        return Tuning(adapter=self.adapter, freeze=self.freeze, new_ids=self._new_ids(plan))

    def _new_ids(self, plan: Plan) -> tuple[int, ...]:
        """The tokens that the pretrained model lacks: a guess, until the data is prepared."""
        if self._source is None:
            return ()
        if plan.codec is None:
            return tuple(range(self._stored_rows(), plan.vocab_size))
        if self._source.codec is None:
            return ()
        known = set((self._source.codec.vocabulary() or ())[: self._stored_rows()])
        return tuple(
            i for i, token in enumerate(plan.codec.vocabulary() or ()) if token not in known
        )

    def changed_ids(self, codec: Codec) -> list[int]:
        """The ids whose rows aren't the pretrained model's rows for the same ids."""
        return [i for i, sources in enumerate(self._rows(codec).sources) if sources != [i]]

    def pretrained_config(self) -> dict[str, Any]:
        return self._source.config if self._source else {}

    def check(self, plan: Plan) -> Iterator[Finding]:
        plan.network  # noqa: B018  (building it refuses what can't be built)
        # Until the data is prepared, there may yet be new tokens whose rows would train.
        if self.freeze and not plan.trained_count and (plan.codec or self._source is None):
            message = "this leaves nothing to train. Freeze less, or add tokens to the tokenizer."
            yield Finding("error", "model.freeze", message)
        if self._source is None:
            return
        yield from raw_text_findings(self, self._source, plan)
        if self._source.lacks_weights():
            yield Finding("note", KEY, "there are no weights: this can be checked, not trained.")
            with contextlib.suppress(Refused):  # A missing tokenizer has its own finding.
                if codec := plan.known_codec:
                    yield from self._foresee_misfit(codec)
            return
        codec = plan.known_codec
        if codec is None or (rows := self._rows(codec)).is_identity:
            return
        message = f"it differs from the pretrained model's: {rows}."
        if rows.dropped:
            message += " What the model has learnt of the dropped tokens is lost."
            own = f"tokenizer=hf {shlex.quote(f'tokenizer.path={self.pretrained}')}"
            yield Finding("warning", "tokenizer", message, own)
        else:
            yield Finding("note", "tokenizer", message)

    def _foresee_misfit(self, codec: Codec) -> Iterator[Finding]:
        """Only a warning, as a tokenizer to match rows by may yet come with the weights."""
        try:
            self._rows(codec)
        except Refused as misfit:
            yield Finding("warning", "tokenizer", str(misfit).removeprefix("tokenizer: "))

    def _stored_rows(self) -> int:
        """How many rows the pretrained embedding has."""
        assert self._source is not None
        if type(rows := self._source.config.get("vocab_size")) is not int:
            raise Refused(f"{KEY}: the config.json of {self.pretrained} needs a vocab_size.")
        return rows

    def _rows(self, codec: Codec) -> RowMap:
        if (key := codec.fingerprint()) not in self._row_maps:
            self._row_maps[key] = self._match_rows(codec)
        return self._row_maps[key]

    def _match_rows(self, codec: Codec) -> RowMap:
        assert self._source is not None
        own, rows = self._source.codec, self._stored_rows()
        if own is None:
            padding = max(128, rows // 100) if rows % 64 == 0 else 1
            if 0 <= rows - codec.size < padding:
                return RowMap.by_id(codec.size)
            raise Refused(
                f"tokenizer: it has {codec.size:,} tokens, but the weights in {self.pretrained} "
                f"have {rows:,} rows. Use their own tokenizer, or put its tokenizer.json beside "
                "them, so that rows can be matched by token."
            )
        # Gemma 3's tokenizer has a special token for images that its text model has no row for.
        if not own.special.all.issuperset(range(rows, own.size)):
            self._source.refuse_new_run(
                f"the tokenizer in {self.pretrained} has {own.size:,} tokens, but the "
                f"weights have only {rows:,} rows. Keep the tokenizer that they were trained with "
                "there, and give the new one as tokenizer.path."
            )
        matched = RowMap.by_token(own, codec, rows)
        if matched.shared < self.min_shared_tokens:
            raise Refused(
                f"tokenizer: it doesn't fit the weights of {self.pretrained}: the two have only "
                f"{matched.shared:.0%} of their tokens in common. Use tokenizer=hf "
                f"tokenizer.path={self.pretrained}, or if this is meant, model.min_shared_tokens=0"
            )
        return matched

    def _refuse_contradictions(self, **stored: object) -> None:
        wrong = [name for name, value in stored.items() if getattr(self, name) not in (None, value)]
        if wrong:
            raise Refused(
                f"model.{wrong[0]}: {getattr(self, wrong[0])} contradicts the weights of "
                f"{self.pretrained}, which have {stored[wrong[0]]}. "
                f"Try: {' '.join(f'model.{name}=null' for name in wrong)}"
            )

    def _open_tensors(self, rename: Callable[[str], str] = str) -> StoredTensors:
        assert self._source is not None
        stored = StoredTensors(self._source.weight_files, rename)
        if stored.repeated:
            self._source.refuse_new_run(
                f"the weights of {self.pretrained} hold {stored.repeated[0]} twice. Fetch them "
                "again into an empty folder."
            )
        return stored

    def _carried_names(self) -> tuple[Sequence[str], Callable[[str], str]]:
        """Patterns of weights that are exported as they came, and how stored names are spelt."""
        return (), str

    def _carried(self) -> dict[str, Tensor]:
        patterns, rename = self._carried_names()
        if self._source is None or not patterns:
            return {}
        saved = self._source.saved
        files = list(saved.glob(_CARRIED)) if saved else self._source.weight_files
        stored = StoredTensors(files, rename)
        return {name: stored.read(name) for name in stored.shapes if matches(name, patterns)}
