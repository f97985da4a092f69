"""Cuts a very long text where that changes no id. Encoding takes 100 times its size in memory."""

import re
from collections.abc import Callable, Iterator

SEGMENT = 2**18

_CONTEXT = 256
_ATTEMPTS = 16
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_AFTER_WORD = re.compile(r"(?<=\w)[^\w'’]|(?<=\S)\s")


def segments(text: str, encode: Callable[[str], list[int]]) -> Iterator[str]:
    """Pieces of `text` whose ids, end to end, are those of `text`."""
    start, position = 0, SEGMENT
    while position < len(text) - SEGMENT:
        if cut := _cut_near(text, position, encode):
            yield text[start : cut[0]]
            start = position = cut[1]
        position += SEGMENT
    yield text[start:]


def _cut_near(
    text: str, position: int, encode: Callable[[str], list[int]]
) -> tuple[int, int] | None:
    """Where one segment may end and the next begin, found by trying it on the text around."""
    for pattern in (_BETWEEN_WORDS, _AFTER_WORD):
        matches = pattern.finditer(text, position, position + SEGMENT // 2)
        for _, match in zip(range(_ATTEMPTS), matches, strict=False):
            end = match.start()
            before, after = text[max(end - _CONTEXT, 0) : end], text[end : end + _CONTEXT]
            whole, left = encode(before + after), encode(before)
            # A tokenizer that puts a space before each text supplies the one at the cut itself.
            for dropped in (0, 1) if after[0] == " " else (0,):
                if left + encode(after[dropped:]) == whole:
                    return end, end + dropped
    return None
