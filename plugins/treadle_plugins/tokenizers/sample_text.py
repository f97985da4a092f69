"""Handles the text that a tokenizer is fitted on."""

from collections.abc import Iterable, Sequence

from treadle import Codec, Refused

LONGEST_TOKEN = 64

_PASSAGE = 2**14
_MEASURED_CHARACTERS = 2**18


def passages(documents: Iterable[str]) -> list[str]:
    """The documents, with long ones cut at a line's end: learning slows on very long words."""
    found = []
    for text in documents:
        start = 0
        while len(text) - start > _PASSAGE:
            end = text.rfind("\n", start + 1, start + _PASSAGE)
            found.append(text[start : (start := end if end > 0 else start + _PASSAGE)])
        if start < len(text):
            found.append(text[start:])
    if not found:
        raise Refused("data: the training split holds no text to fit the tokenizer on.")
    return found


def tokens_per_byte(codec: Codec, texts: Sequence[str]) -> float:
    """Measured on an even selection of `texts`."""
    chosen = texts[:: sum(map(len, texts)) // _MEASURED_CHARACTERS + 1]
    tokens = sum(len(codec.encode(text)) for text in chosen)
    return tokens / sum(len(text.encode()) for text in chosen)


def fitting_notes(codec: Codec, texts: Sequence[str], wanted_size: int) -> tuple[str, ...]:
    """What to tell the user of a tokenizer that was trained on `texts`."""
    summary = (
        f"The tokenizer has {codec.size:,} ids, and gives {tokens_per_byte(codec, texts):.3f} "
        "tokens per byte of training text."
    )
    if codec.size < wanted_size:
        return summary, f"The text is too small to fill tokenizer.vocab_size={wanted_size}."
    return (summary,)
