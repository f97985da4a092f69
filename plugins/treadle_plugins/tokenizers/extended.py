"""An existing BPE tokenizer with further merges, learnt from the training text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from treadle import Codec, Finding, PathOrName, Refused
from treadle.data import digest
from treadle_plugins.tokenizers.codec import BYTE_TOKEN, JsonCodec
from treadle_plugins.tokenizers.definition import Definition
from treadle_plugins.tokenizers.framing import Framed
from treadle_plugins.tokenizers.merges import Pair, learn_merges
from treadle_plugins.tokenizers.pretrained import check_source, read_pretrained
from treadle_plugins.tokenizers.sample_text import LONGEST_TOKEN, passages

if TYPE_CHECKING:
    from treadle import Plan

_LONGEST_WORD = 256
_SPACE = "▁"


@dataclass(kw_only=True)
class Extended(Framed):
    """Adds a domain's tokens to a BPE tokenizer, byte-level or in the manner of SentencePiece.

    The new merges come after all of the base's, so every id keeps its meaning and no text gets
    more tokens than it had.
    """

    fits: ClassVar[bool] = True

    base: PathOrName = ""
    """The tokenizer to extend: a name on the hub, a folder or a file, as for `hf`."""
    new_tokens: Annotated[int, Field(ge=0)] = 2048
    """How many tokens to add. A small corpus may give fewer."""
    revision: str | None = None
    """The base's branch, tag or commit on the hub."""
    sample_mb: Annotated[float, Field(gt=0)] = 32.0
    """How many megabytes of the training split to learn from."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        yield from check_source(self.base, "tokenizer.base")
        yield from super().check(plan)
        if plan.codec is None:
            try:
                definition = self._read()
            except Refused:
                return  # `treadle check` can plan without it, and training refuses.
            self._extendable(definition)

    def _read(self) -> Definition:
        return read_pretrained(self.base, "tokenizer.base", self.revision)

    def _base(self) -> Definition:
        return self._extendable(self._read())

    def _extendable(self, definition: Definition) -> Definition:
        model = definition.spec["model"]
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model.get("type") != "BPE" or marks_words:
            raise Refused(
                f"tokenizer.base: {self.base} is neither a byte-level nor a SentencePiece-style "
                "BPE tokenizer, so it can't be extended. Use it as it is with tokenizer=hf."
            )
        return self.framed(definition)

    def build(self, documents: Iterable[str]) -> Codec:
        base = JsonCodec(self._base())
        texts = passages(documents)
        words = _words(base, texts)
        taken = base.definition.ids

        def allowed(token: str) -> bool:
            fits = len(token) <= LONGEST_TOKEN
            return fits and token not in taken and not BYTE_TOKEN.fullmatch(token)

        learnt = list(islice(learn_merges(words, allowed), self.new_tokens))
        codec = JsonCodec(_with_merges(base, [pair for pair, _ in learnt]))
        size = sum(len(text.encode()) for text in texts)
        before = sum(len(word) * count for word, count in words.items())
        after = before - sum(saved for _, saved in learnt)
        codec.notes = (
            f"Added {len(learnt):,} tokens to the base's {base.size:,}. Tokens per byte of "
            f"training text: {before / size:.4f} before, {after / size:.4f} after "
            f"({1 - after / max(before, 1):.1%} fewer).",
        )
        if len(learnt) < self.new_tokens:
            codec.notes += (f"The text is too small for tokenizer.new_tokens={self.new_tokens}.",)
        return codec

    def load(self, folder: Path) -> Codec:
        return JsonCodec(Definition.load(folder))

    def estimate_size(self) -> int:
        return max(self._base().ids.values()) + 1 + self.new_tokens

    def fit_bytes(self) -> int:
        return max(round(self.sample_mb * 1e6), 1)

    def fit_key(self) -> str:
        base = self._base()
        return digest(
            "extended", base.fingerprint, base.config, base.hides_special, self.new_tokens
        )


def _words(base: JsonCodec, texts: Sequence[str]) -> Counter[tuple[str, ...]]:
    """How often the base spells each stretch of text within which tokens may merge."""
    normalizer, splitter = base.reference.normalizer, base.reference.pre_tokenizer
    stretches: Counter[str] = Counter()
    for text in texts:
        text = normalizer.normalize_str(text) if normalizer else text
        stretches.update([s for s, _ in splitter.pre_tokenize_str(text)] if splitter else [text])
    model = base.reference.model
    fixed = set() if base.definition.is_byte_level else _never_merged(base)
    words: Counter[tuple[str, ...]] = Counter()
    for stretch, count in stretches.items():
        for word in _cut([token.value for token in model.tokenize(stretch)], fixed):
            words[word] += count
    return words


def _never_merged(base: JsonCodec) -> set[str]:
    """Tokens whose spelling isn't their text, and digits if the base keeps those apart."""
    tokens = base.definition.ids
    fixed = {token for token in tokens if BYTE_TOKEN.fullmatch(token)}
    if not any(len(token) > 1 and token.isascii() and token.isdigit() for token in tokens):
        fixed |= set("0123456789")
    return fixed | {*base.definition.special_tokens, base.definition.spec["model"].get("unk_token")}


def _cut(tokens: list[str], fixed: set[str]) -> Iterator[tuple[str, ...]]:
    """SentencePiece-style tokenizers see whole texts, but their tokens don't span words."""
    word: list[str] = []
    for token in tokens:
        if word and (
            token in fixed
            or word[-1] in fixed
            or (token.startswith(_SPACE) and not word[-1].endswith(_SPACE))
            or len(word) == _LONGEST_WORD
        ):
            yield tuple(word)
            word = []
        word.append(token)
    yield tuple(word)


def _with_merges(base: JsonCodec, merges: Sequence[Pair]) -> Definition:
    old = base.definition
    # Added tokens outside the vocabulary, as Llama 3's are, would be renumbered to follow it.
    vocab = old.ids | {"".join(pair): base.size + rank for rank, pair in enumerate(merges)}
    model = {**old.spec["model"], "vocab": vocab, "merges": old.merges + list(map(list, merges))}
    return replace(old, spec={**old.spec, "model": model})
