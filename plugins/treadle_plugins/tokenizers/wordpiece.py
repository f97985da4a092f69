"""WordPiece, trained from scratch."""

import json
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from treadle import Codec
from treadle_plugins.tokenizers.byte_level import added_token
from treadle_plugins.tokenizers.codec import JsonCodec
from treadle_plugins.tokenizers.definition import Definition
from treadle_plugins.tokenizers.framing import Framed
from treadle_plugins.tokenizers.sample_text import LONGEST_TOKEN, fitting_notes, passages
from treadle_plugins.tokenizers.vocabulary_files import word_piece_spec

_SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_WORD_START = "▁"


@dataclass(kw_only=True)
class WordPiece(Framed):
    """A tokenizer in the manner of BERT's, trained on the training split. It is for encoders.

    It drops white space, and a word with a character that it hasn't learnt becomes `[UNK]`.
    """

    fits: ClassVar[bool] = True

    vocab_size: Annotated[int, Field(ge=256)] = 32_768
    """The number of ids, with five special tokens. A small corpus may give fewer."""
    lowercase: bool = False
    """Whether to lower the text's case. Accents are always kept."""
    sample_mb: Annotated[float, Field(gt=0)] = 32.0
    """How many megabytes of the training split to learn from."""

    def build(self, documents: Iterable[str]) -> Codec:
        texts = passages(documents)
        splitter = JsonCodec(self._definition([])).reference
        normalized = [splitter.normalizer.normalize_str(text) for text in texts]
        room = self.vocab_size - len(_SPECIAL_TOKENS)
        # Rare characters come last, so that longer pieces can have a quarter of the ids.
        characters = list(_characters(normalized, splitter))
        common = characters[: room * 3 // 4]
        pieces = dict.fromkeys([*common, *_pieces(normalized, self.vocab_size), *characters])
        codec = JsonCodec(self.framed(self._definition(list(pieces)[:room])))
        codec.notes = fitting_notes(codec, texts, self.vocab_size)
        return codec

    def _definition(self, pieces: Sequence[str]) -> Definition:
        special = list(_SPECIAL_TOKENS.values())
        vocab = {token: index for index, token in enumerate([*special, *pieces])}
        spec = word_piece_spec(vocab, {"do_lower_case": self.lowercase, "strip_accents": False})
        spec["added_tokens"] = [added_token(token, vocab[token]) for token in special]
        return Definition(spec, dict(_SPECIAL_TOKENS), end=_SPECIAL_TOKENS["sep_token"])

    def load(self, folder: Path) -> Codec:
        return JsonCodec(Definition.load(folder))

    def estimate_size(self) -> int:
        return self.vocab_size

    def fit_bytes(self) -> int:
        return max(round(self.sample_mb * 1e6), 1)

    def fit_key(self) -> str:
        return repr(("wordpiece", self.vocab_size, self.lowercase, self.bos, self.eos))


def _characters(texts: Sequence[str], splitter: Any) -> Iterator[str]:
    """ASCII's and then the commonest, each also as `##x` if it can stand within a word."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    usual = splitter.normalizer.normalize_str(string.printable)
    for character in dict.fromkeys([*usual, *sorted(counts, key=lambda c: (-counts[c], c))]):
        if not character.isspace():
            yield character
            twice = splitter.normalizer.normalize_str(character * 2)
            if len(splitter.pre_tokenizer.pre_tokenize_str(twice)) == 1:
                yield f"##{character}"


def _pieces(texts: Sequence[str], count: int) -> Iterator[str]:
    """What byte-pair merging makes of the words, the commonest first.

    The library's WordPiece trainer does the same, but breaks ties differently in each process.
    """
    import tokenizers
    from tokenizers import pre_tokenizers

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace(_WORD_START, split=False)]
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2 * count, min_frequency=2, max_token_length=LONGEST_TOKEN, show_progress=False
    )
    learner.train_from_iterator(texts, trainer)
    for token in map("".join, Definition(json.loads(learner.to_str())).merges):
        yield token[1:] if token.startswith(_WORD_START) else f"##{token}"
