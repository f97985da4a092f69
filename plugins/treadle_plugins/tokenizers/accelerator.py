"""Encodes with `fastokens`, where it is installed and as long as it agrees with `tokenizers`."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

Encoded: TypeAlias = tuple[NDArray[np.uint32], NDArray[np.int64]]

PROBES = (
    "Hello, World! It's 2024: we'LL pay $1,234.56 (or 1000000).",
    "  def f(x):\n\t\treturn x  \r\n\n\n    ",
    "naïve café, cafe\u0301, ﬁ Ⅻ ²; 日本語 한국어 русский ٣٤ ไทย 👩‍🔬\u2028\u00a0\u3000\ufeff.",
    "".join(map(chr, range(256))),
)
_CHECKED_CHARACTERS = 2048


class Accelerator:
    """Gives the reference's ids faster, or None to say that the reference must be used."""

    _owner: ClassVar[int | None] = None
    """The process that started the library's threads. A fork of it lacks them, and would hang."""

    def __init__(
        self, spec: str, reference: Callable[[str], list[int]], special: Sequence[str]
    ) -> None:
        self._spec = spec
        self._reference = reference
        self._probes = [*PROBES, " a".join(special[:8])]
        self._lock = threading.Lock()
        self._tried = False
        self._fast: Any = None

    def encode_batch(self, texts: Sequence[str]) -> Encoded | None:
        if not texts or Accelerator._owner not in (None, os.getpid()):
            return None
        with self._lock:
            if not self._tried:
                self._tried = True
                self._fast = self._load()
        if (fast := self._fast) is None or (encoded := _attempt(fast, texts)) is None:
            return None
        if self._agrees(fast, texts, encoded):
            return encoded
        self._fast = None
        print(
            "fastokens and tokenizers disagree on this text, so tokenizers is used from here on. "
            "To have it encode all of the corpus, set TREADLE_FASTOKENS=0 and clear the cache.",
            file=sys.stderr,
        )
        return None

    def _load(self) -> Any:
        if os.environ.get("TREADLE_FASTOKENS") == "0":
            return None
        if threads := os.environ.get("RAYON_NUM_THREADS"):  # It has a second pool of its own.
            os.environ["FASTOKENS_BPE_THREADS"] = threads
        try:
            import fastokens

            fast = fastokens.Tokenizer.from_json_str(self._spec)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in Rust is no `Exception`.
            return None
        Accelerator._owner = os.getpid()
        return fast if all(self._same(fast, probe) for probe in self._probes) else None

    def _same(self, fast: Any, text: str) -> bool:
        """Whether it gives no wrong ids. Raising is harmless: the reference takes over."""
        encoded = _attempt(fast, [text])
        return encoded is None or encoded[0].tolist() == self._reference(text)

    def _agrees(self, fast: Any, texts: Sequence[str], encoded: Encoded) -> bool:
        """Compare a sample of the batch: some short texts whole, or the start of a long one."""
        ids, lengths = encoded
        if len(lengths) != len(texts):
            return False
        ends = np.cumsum(lengths)
        first, room = len(ids) % len(texts), _CHECKED_CHARACTERS
        for index in range(first, first + min(len(texts), 32)):
            index %= len(texts)
            if len(texts[index]) > room:
                return self._same(fast, texts[index][:room])
            room -= len(texts[index])
            found = ids[ends[index] - lengths[index] : ends[index]]
            if found.tolist() != self._reference(texts[index]):
                return False
        return True


def _attempt(fast: Any, texts: Sequence[str]) -> Encoded | None:
    try:
        ids, offsets = fast.encode_batch_flat(list(texts), split_special_tokens=True)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:
        return None
    return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))
