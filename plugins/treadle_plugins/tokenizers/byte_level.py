"""The parts of a `tokenizer.json` for byte-level BPE, as GPT-2 introduced it."""

from collections.abc import Sequence
from typing import Any

from treadle_plugins.tokenizers.definition import FLAGS

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = iter(range(0x100, 0x200))

ALPHABET = tuple(chr(byte if byte in _PRINTABLE else next(_STAND_INS)) for byte in range(256))
"""The character that spells each byte in a vocabulary."""

SPECIAL_TOKENS = {
    "eos_token": "<|endoftext|>",
    "pad_token": "<|pad|>",
    "mask_token": "<|mask|>",
    "cls_token": "<|cls|>",
    "sep_token": "<|sep|>",
}
"""Those of a tokenizer made here, which serves both causal and masked models."""

SMALLEST_SIZE = len(ALPHABET) + len(SPECIAL_TOKENS)


def added_token(content: str, index: int, *, special: bool = True) -> dict[str, Any]:
    flags = dict.fromkeys(FLAGS, False)
    return {"id": index, "content": content, **flags, "special": special}


def byte_level_spec(
    vocab: dict[str, int], merges: Sequence[Sequence[str]], special: Sequence[str]
) -> dict[str, Any]:
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [added_token(token, vocab[token]) for token in special],
        "normalizer": None,
        "pre_tokenizer": step,
        "post_processor": None,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocab, "merges": [list(pair) for pair in merges]},
    }


def new_spec(merges: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Ids 0 to 255 are the bytes, then come the special tokens, and then what `merges` make."""
    tokens = dict.fromkeys([*ALPHABET, *SPECIAL_TOKENS.values(), *map("".join, merges)])
    vocab = {token: index for index, token in enumerate(tokens)}
    return byte_level_spec(vocab, merges, list(SPECIAL_TOKENS.values()))
