"""The codec behind every built-in tokenizer: a `tokenizer.json`, run by `tokenizers`."""

import json
import multiprocessing
import os
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import Codec, Refused, SpecialIds
from treadle.data import digest
from treadle_plugins.tokenizers.accelerator import PROBES, Accelerator, Encoded
from treadle_plugins.tokenizers.byte_level import ALPHABET
from treadle_plugins.tokenizers.definition import Definition
from treadle_plugins.tokenizers.segments import SEGMENT, segments
from treadle_plugins.tokenizers.special_text import hiding, reachable

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

_BYTE_OF = {character: byte for byte, character in enumerate(ALPHABET)}


class JsonCodec(Codec):
    """Saves a folder that transformers' `AutoTokenizer` loads with the same ids."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        spec = json.dumps(definition.spec)
        self.reference: Any = _loaded(spec)
        self.size = max(definition.ids.values()) + 1
        ids = definition.ids
        for added in definition.added:
            if (actual := self.reference.token_to_id(added["content"])) != added["id"]:
                raise Refused(
                    f"tokenizer: its files give {added['content']!r} the id {added['id']}, but the "
                    f"tokenizers library loads it as {actual}. Its added tokens must follow the "
                    "vocabulary without gaps."
                )
        roles = {role: definition.named(f"{role}_token") for role in ("pad", "mask", "cls", "sep")}
        roles |= {"start": definition.start, "end": definition.end}
        self.special = SpecialIds(
            **{role: ids[token] for role, token in roles.items() if token is not None},
            stops=tuple(ids[token] for token in definition.stops),
            all=frozenset(definition.special_tokens.values()),
        )
        self._hidden = reachable(definition, self.encode) if definition.hides_special else []
        if self._hidden:
            spec = json.dumps(hiding(definition, self._hidden))
            self.reference = _loaded(spec)
        self.lossless = all(self.decode(self.encode(probe)) == probe for probe in PROBES)
        self._accelerator = Accelerator(spec, self.encode, list(definition.special_tokens))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.definition,), {"notes": self.notes}

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.reference.encode(text, add_special_tokens=False).ids
        return ids

    def encode_batch(self, texts: Sequence[str]) -> Encoded:
        if multiprocessing.parent_process() is not None:
            # The caller divides the work, and a forked process lacks its parent's threads.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if max(map(len, texts), default=0) <= 2 * SEGMENT:
            return self._encode_short(texts)
        found, lengths = [], np.zeros(len(texts), np.int64)
        for index, text in enumerate(texts):
            for segment in segments(text, self.encode):
                found.append(self._encode_short([segment])[0])
                lengths[index] += len(found[-1])
        return np.concatenate(found), lengths

    def _encode_short(self, texts: Sequence[str]) -> Encoded:
        if (encoded := self._accelerator.encode_batch(texts)) is not None:
            return encoded
        found = self.reference.encode_batch_fast(list(texts), add_special_tokens=False)
        lengths = np.fromiter(map(len, found), np.int64, len(found))
        ids = chain.from_iterable(encoding.ids for encoding in found)
        return np.fromiter(ids, np.uint32, int(lengths.sum())), lengths

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.reference.decode([int(i) for i in ids], skip_special_tokens=True)
        return text

    def fingerprint(self) -> str:
        own = self.definition.fingerprint
        return digest(own, self._hidden) if self._hidden else own

    def save(self, folder: Path) -> None:
        self.definition.save(folder)

    def vocabulary(self) -> Sequence[str]:
        """An id that the tokenizer leaves unused has the empty string."""
        tokens = [""] * self.size
        for token, index in self.definition.ids.items():
            tokens[index] = token
        return tokens

    def pieces(self, token: str) -> list[int]:
        if token in self.definition.ids:
            return [self.definition.ids[token]]
        if self.definition.is_byte_level:
            in_our_spelling = all(character in _BYTE_OF for character in token)
        else:
            in_our_spelling = not self._continuation and "Ġ" not in token
        if in_our_spelling:  # It may be part of a character, which no text could stand for.
            return [piece.id for piece in self.reference.model.tokenize(token)]
        return self.encode(token.removeprefix("##").replace("▁", " ").replace("Ġ", " "))

    def token_bytes(self) -> NDArray[np.int64]:
        return self._token_bytes

    @cached_property
    def _token_bytes(self) -> NDArray[np.int64]:
        measure = len if self.definition.is_byte_level else self._text_bytes
        sizes = np.fromiter(map(measure, self.vocabulary()), np.int64, self.size)
        for token in self.definition.added:
            sizes[token["id"]] = 0 if token["special"] else len(token["content"].encode())
        return sizes

    def _text_bytes(self, token: str) -> int:
        if prefix := self._continuation:  # A word's first piece stands for the space before it too.
            return len(token.removeprefix(prefix).encode()) + (not token.startswith(prefix))
        return 1 if BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode())

    @property
    def _continuation(self) -> str:
        return self.definition.spec["model"].get("continuing_subword_prefix") or ""

    def continues_word(self) -> NDArray[np.bool_]:
        def continues(token: str) -> bool:
            if self._continuation:
                return token.startswith(self._continuation)
            if byte_level and (byte := _BYTE_OF.get(token[:1])) is not None:
                return byte >= 0x80 or chr(byte).isalnum()
            return bool(token) and (_is_in_word(token[0]) or bool(BYTE_TOKEN.fullmatch(token)))

        byte_level = self.definition.is_byte_level
        flags = np.fromiter(map(continues, self.vocabulary()), np.bool_, self.size)
        flags[list(self.special.all)] = False
        return flags


def _is_in_word(character: str) -> bool:
    """Letters and digits, with the marks (such as Hindi's vowel signs) and joiners among them."""
    return unicodedata.category(character)[0] in "LNM" or character in "\u200c\u200d"


def _loaded(spec: str) -> Any:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(spec)
    except Exception as error:
        raise Refused(f"tokenizer: the tokenizers library can't load it: {error}") from None
    tokenizer.encode_special_tokens = True  # Means: encode their text as any other text.
    return tokenizer
