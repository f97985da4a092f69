"""Reads an existing tokenizer from the hub, a folder or a file."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle import Finding, Refused
from treadle_plugins.huggingface_files import fetch_snapshot, is_local
from treadle_plugins.tokenizers.byte_level import added_token, byte_level_spec
from treadle_plugins.tokenizers.definition import (
    FRAMING_FILE,
    Definition,
    read_framing,
    read_object,
)
from treadle_plugins.tokenizers.framing import pretraining_end, pretraining_start

_MAIN_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
_SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_USUAL_NAMES = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>"),
    "eos_token": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>"),
    "unk_token": ("[UNK]", "<unk>"),
    "pad_token": ("[PAD]", "<pad>", "<|pad|>"),
    "mask_token": ("[MASK]", "<mask>", "<|mask|>"),
    "cls_token": ("[CLS]", "<|cls|>"),
    "sep_token": ("[SEP]", "<|sep|>"),
}
# The rest of a config tells a model's own class how to rebuild what tokenizer.json already says.
_KEPT_SETTINGS = (
    "additional_special_tokens", "chat_template", "clean_up_tokenization_spaces",
    "extra_special_tokens", "model_input_names", "model_max_length", "padding_side",
    "truncation_side", *_USUAL_NAMES,
)  # fmt: skip


def check_source(source: str, key: str) -> Iterator[Finding]:
    if not source:
        example = f"{key}=openai-community/gpt2"
        yield Finding("error", key, "needs a hub name, a folder or a tokenizer.json.", example)
    elif is_local(source) and not Path(source).exists():
        yield Finding("error", key, f"there is no file or folder {source}.")


def read_pretrained(source: str, key: str, revision: str | None = None) -> Definition:
    """The tokenizer at `source`, framed as its model was pretrained."""
    for finding in check_source(source, key):
        raise Refused(str(finding))
    path = _main_file(source, key, revision)
    config = _config(path.parent)
    try:
        definition = _with_roles(_spec(path, config, key), config)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise Refused(f"{key}: {path} is not a tokenizer that can be read ({error!r}).") from None
    if path.name == "tokenizer.json" and (path.parent / FRAMING_FILE).is_file():
        start, end = read_framing(path.parent)
    else:
        start, end = pretraining_start(definition), pretraining_end(definition)
    kept = {name: value for name, value in definition.config.items() if name in _KEPT_SETTINGS}
    return replace(definition, config=kept, start=start, end=end)


def _main_file(source: str, key: str, revision: str | None) -> Path:
    if Path(source).is_file():
        path = Path(source)
        if path.name.endswith("merges.txt"):
            return path.with_name(path.name.removesuffix("merges.txt") + "vocab.json")
        return path
    wanted = [*_MAIN_FILES, "merges.txt", *_SIDE_FILES, FRAMING_FILE]
    folder = fetch_snapshot(source, wanted, key=key, revision=revision)
    for name in _MAIN_FILES:
        if found := [*folder.glob(name), *sorted(folder.glob(f"*[-_]{name}"))]:
            return found[0]
    raise Refused(
        f"{key}: {source} has no tokenizer.json, vocab.json with merges.txt, or vocab.txt. To "
        "convert a SentencePiece tokenizer.model, load it with transformers' AutoTokenizer and "
        "call save_pretrained."
    )


def _config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            config |= {k: v for k, v in read_object(folder / name).items() if v is not None}
    for role in _USUAL_NAMES:
        if isinstance(config.get(role), dict):
            config[role] = config[role]["content"]
    if (template := folder / "chat_template.jinja").is_file():
        config["chat_template"] = template.read_text(encoding="utf-8")
    return config


def _lines(path: Path) -> list[str]:
    # Not `splitlines`: vocabularies hold U+2028 and the like as tokens.
    return path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")


def _spec(path: Path, config: dict[str, Any], key: str) -> dict[str, Any]:
    if path.suffix.lower() == ".txt":
        return _word_piece_spec(_lines(path), config)
    content = read_object(path)
    if isinstance(content.get("model"), dict):
        model = content["model"]
        if model.get("dropout"):
            model["dropout"] = None
        if "type" not in model and "merges" in model:
            model["type"] = "BPE"
        return {**content, "truncation": None, "padding": None}
    if not content or not all(type(index) is int for index in content.values()):
        raise Refused(f"{key}: {path} is neither a tokenizer.json nor a vocab.json.")
    names = (path.name.replace("vocab.json", "merges.txt"), "merges.txt", "vocab.bpe")
    found = [file for file in map(path.with_name, names) if file != path and file.is_file()]
    if not found:
        raise Refused(f"{key}: {path} needs its merges.txt in the same folder.")
    lines = [line for line in _lines(found[0]) if line and not line.startswith("#version")]
    spec = byte_level_spec(content, [line.split() for line in lines], [])
    spec["pre_tokenizer"]["add_prefix_space"] = bool(config.get("add_prefix_space"))
    return spec


def _word_piece_spec(tokens: list[str], config: dict[str, Any]) -> dict[str, Any]:
    vocab = {token.rstrip(): index for index, token in enumerate(tokens)}
    words = (token for token in vocab if token.isascii() and not token.startswith(("[", "<")))
    uncased = config.get("do_lower_case", all(word == word.lower() for word in words))
    markers = {role: [name, vocab[name]] for role, name in (("cls", "[CLS]"), ("sep", "[SEP]"))}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": uncased,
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


def _with_roles(spec: dict[str, Any], config: dict[str, Any]) -> Definition:
    """Add what transformers takes from the config, or from the defaults of a model's class."""
    bare = Definition(spec)
    added = {token["content"]: token for token in bare.added}
    for index, token in config.get("added_tokens_decoder", {}).items():
        if token["content"] not in added:
            special = token.get("special", False)
            added[token["content"]] = added_token(token["content"], int(index), special=special)
    candidates = {name for name, token in added.items() if token["special"]} or bare.ids
    roles = {}
    for role, usual in _USUAL_NAMES.items():
        name = config.get(role) or next((name for name in usual if name in candidates), None)
        if name is not None and (name in added or name in bare.ids):
            roles[role] = name
    if roles.get("mask_token") == "<mask>" and roles.get("bos_token") == "<s>":  # RoBERTa's way.
        roles = {"cls_token": "<s>", "sep_token": "</s>", **roles}
    for name in roles.values():
        # Padding with an ordinary token such as "!" mustn't take that token out of the text.
        if name in added or name.startswith(("<", "[")):
            added[name] = {
                **(added.get(name) or added_token(name, bare.ids[name])),
                "special": True,
            }
    spec = {**spec, "added_tokens": sorted(added.values(), key=lambda token: token["id"])}
    others = {name: value for name, value in config.items() if name not in _USUAL_NAMES}
    return Definition(spec, others | roles)
