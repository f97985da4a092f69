"""An existing tokenizer, in any of Hugging Face's formats."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import Codec, Finding, PathOrName
from treadle_plugins.tokenizers.codec import JsonCodec
from treadle_plugins.tokenizers.definition import Definition
from treadle_plugins.tokenizers.framing import Framed
from treadle_plugins.tokenizers.pretrained import check_source, read_pretrained

if TYPE_CHECKING:
    from treadle import Plan


@dataclass(kw_only=True)
class HF(Framed):
    """A pretrained tokenizer from the Hugging Face hub or from local files."""

    path: PathOrName = ""
    """A name on the hub, a folder, a `tokenizer.json`, a `vocab.json` with its `merges.txt` beside
    it, a `vocab.txt`, or a SentencePiece `.model`."""
    revision: str | None = None
    """The branch, tag or commit on the hub."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        yield from check_source(self.path, "tokenizer.path")
        yield from super().check(plan)

    def build(self, documents: Iterable[str]) -> Codec:
        return JsonCodec(self.framed(read_pretrained(self.path, "tokenizer.path", self.revision)))

    def load(self, folder: Path) -> Codec:
        return JsonCodec(Definition.load(folder))
