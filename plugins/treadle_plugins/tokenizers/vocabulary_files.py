"""Builds a `tokenizer.json` from BERT's `vocab.txt`, or GPT-2's `vocab.json` and `merges.txt`."""

from pathlib import Path
from typing import Any

from treadle import Refused
from treadle_plugins.tokenizers.byte_level import ALPHABET, byte_level_spec
from treadle_plugins.tokenizers.definition import read_text

_NAME_ITS_CLASS = "Name its class as tokenizer_class in a tokenizer_config.json beside it."


def word_piece_spec(vocab: dict[str, int], config: dict[str, Any]) -> dict[str, Any]:
    """BERT's pipeline, with those of its class's options that `config` gives."""
    cls, sep = config.get("cls_token", "[CLS]"), config.get("sep_token", "[SEP]")
    markers = {"cls": [cls, vocab[cls]], "sep": [sep, vocab[sep]]}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config["do_lower_case"],
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **markers},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": config.get("unk_token", "[UNK]"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }


def read_word_pieces(path: Path, config: dict[str, Any], key: str) -> dict[str, Any]:
    vocab = {token.rstrip(): index for index, token in enumerate(_lines(path))}
    for role, usual in (("unk_token", "[UNK]"), ("cls_token", "[CLS]"), ("sep_token", "[SEP]")):
        if (token := config.get(role, usual)) not in vocab:
            raise Refused(
                f"{key}: {path} is not a tokenizer of BERT's kind, with one token a line: no line "
                f"reads {token}. {_NAME_ITS_CLASS}"
            )
    for option, is_set in (
        ("do_basic_tokenize", config.get("do_basic_tokenize") is False),
        ("never_split", bool(config.get("never_split"))),
    ):
        if is_set:
            raise Refused(
                f"{key}: the tokenizer_config.json beside {path} sets {option}, which only "
                "transformers 4's Python tokenizer implements. Remove it to split as BERT does."
            )
    words = (token for token in vocab if token.isascii() and not token.startswith(("[", "<")))
    is_cased = any(word != word.lower() for word in words)
    if is_cased and "tokenizer_class" in config and "do_lower_case" not in config:
        raise Refused(
            f"{key}: {path} has capitals, but {config['tokenizer_class']} would lower the text's "
            "case. Set do_lower_case to true or false in a tokenizer_config.json beside it."
        )
    return word_piece_spec(vocab, {"do_lower_case": not is_cased, **config})


def read_byte_pairs(
    path: Path, vocab: dict[str, Any], config: dict[str, Any], key: str
) -> dict[str, Any]:
    """`vocab` is the content of the `vocab.json` at `path`."""
    if not vocab or not all(type(index) is int for index in vocab.values()):
        raise Refused(f"{key}: {path} is neither a tokenizer.json nor a vocab.json.")
    names = (path.name.replace("vocab.json", "merges.txt"), "merges.txt", "vocab.bpe")
    found = [file for file in map(path.with_name, names) if file != path and file.is_file()]
    if not found:
        raise Refused(f"{key}: {path} needs its merges.txt in the same folder.")
    merges, alphabet = [], set(ALPHABET)
    for number, line in enumerate(_lines(found[0]), 1):
        if not line.strip() or line.startswith("#version"):
            continue
        pair = line.split()
        if len(pair) != 2 or line.endswith("</w>") or not alphabet.issuperset("".join(pair)):
            raise Refused(
                f"{key}: line {number} of {found[0]} is {line[:40]!r}, which is no pair of a "
                f"byte-level BPE such as GPT-2's. {_NAME_ITS_CLASS}"
            )
        merges.append(pair)
    spec = byte_level_spec(vocab, merges, [])
    spec["pre_tokenizer"]["add_prefix_space"] = bool(config.get("add_prefix_space"))
    return spec


def _lines(path: Path) -> list[str]:
    # Not `splitlines`: vocabularies hold U+2028 and the like as tokens.
    return read_text(path).removesuffix("\n").split("\n")
