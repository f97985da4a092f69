"""Words and their n-grams, for comparing texts whatever their case, spacing and punctuation."""

import re
import unicodedata

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

VERSION = f"1/{RMinHash.ALGORITHM_VERSION}"
"""Raise it when the same text would get other hashes."""

# Thai and Lao, Myanmar, Khmer, kana and Chinese characters: scripts without spaces between words.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\U00020000-\U0003ffff"
)
# Accents, and the vowel signs of Hebrew, Arabic and India's scripts, which `\w` leaves out.
_MARKS = "".join(c for c in map(chr, range(0x300, 0xE00)) if unicodedata.category(c)[0] == "M")
_WORD = re.compile(f"(?:[^\\W{_UNSPACED}]+|[{_MARKS}])+|[{_UNSPACED}]")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200d\u2060\ufeff]")
_PUNCTUATION_TO_SPACE = bytes(
    code if code > 127 or chr(code).isalnum() or chr(code) == "_" else 32 for code in range(256)
)
_RADIX = np.uint64(0x9E3779B97F4A7C15)


def words(text: str) -> list[bytes]:
    """Runs of letters and digits, in lower case. Each Chinese character is a word."""
    is_ascii = text.isascii()
    if not is_ascii:
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    pieces = text.casefold().encode(errors="replace").translate(_PUNCTUATION_TO_SPACE).split()
    if is_ascii:
        return pieces
    found = []
    for piece in pieces:  # The pattern is slow, and most pieces of most texts don't need it.
        if piece.isascii():
            found.append(piece)
        else:
            found += map(str.encode, _WORD.findall(piece.decode()))
    return found


def word_hashes(text: str) -> NDArray[np.uint64]:
    return np.array(RMinHash.hash_token_sets([words(text)])[0], np.uint64)


def ngrams(hashes: NDArray[np.uint64], n: int) -> NDArray[np.uint64]:
    """A hash of each run of `n` words: the sum of hashes[i + k] * RADIX**(n - k), mod 2**64."""
    count = max(len(hashes) - n + 1, 0)
    grams = np.zeros(count, np.uint64)
    for offset in range(n):
        grams += hashes[offset : offset + count]
        grams *= _RADIX
    return grams
