"""One token for each byte."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from treadle import Codec
from treadle_plugins.tokenizers.accelerator import Encoded
from treadle_plugins.tokenizers.byte_level import SPECIAL_TOKENS, new_spec
from treadle_plugins.tokenizers.codec import JsonCodec
from treadle_plugins.tokenizers.definition import Definition
from treadle_plugins.tokenizers.framing import Framed


class _ByteCodec(JsonCodec):
    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        raws = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(raws), np.uint8).astype(np.uint32)
        return ids, np.fromiter(map(len, raws), np.int64, len(raws))


@dataclass(kw_only=True)
class Bytes(Framed):
    """The bytes of UTF-8 as ids 0 to 255, and five special tokens. It needs no files or fitting."""

    def build(self, documents: Iterable[str]) -> Codec:
        definition = Definition(new_spec([]), dict(SPECIAL_TOKENS), end=SPECIAL_TOKENS["eos_token"])
        return _ByteCodec(self.framed(definition))

    def load(self, folder: Path) -> Codec:
        return _ByteCodec(Definition.load(folder))
