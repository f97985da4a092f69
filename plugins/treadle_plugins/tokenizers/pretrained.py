"""Reads an existing tokenizer from the hub, a folder or a file."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from treadle import Finding, Refused
from treadle_plugins.huggingface_files import fetch_snapshot, is_local
from treadle_plugins.tokenizers.config_files import (
    CONFIG_FILES,
    configured,
    kept_settings,
    read_config,
)
from treadle_plugins.tokenizers.conversion import convert, find_class, uses_python
from treadle_plugins.tokenizers.definition import (
    FRAMING_FILE,
    Definition,
    read_framing,
    read_object,
    steps,
)
from treadle_plugins.tokenizers.framing import pretraining_end, pretraining_start
from treadle_plugins.tokenizers.vocabulary_files import read_byte_pairs, read_word_pieces

_WHOLE = ("tokenizer.json", "*[-_]tokenizer.json")
_VOCABULARIES = (
    "vocab.json", "*[-_]vocab.json", "vocab.txt", "*[-_]vocab.txt", "*.model", "*.tiktoken",
    "tekken.json",
)  # fmt: skip
_COMPANIONS = ("merges.txt", "bpe.codes", "dict.txt", "entity_vocab.json", "normalizer.json")

_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
_LIKE_BERT = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")
_LIKE_GPT2 = ("GPT2Tokenizer", "RobertaTokenizer", "BartTokenizer")
# These add nothing to their tokenizer.json. About any other class, transformers is asked.
_PLAIN = (
    *_GENERIC, *_LIKE_BERT, *_LIKE_GPT2, "AlbertTokenizer", "BloomTokenizer", "CamembertTokenizer",
    "CodeGenTokenizer", "CodeLlamaTokenizer", "CohereTokenizer", "DebertaTokenizer",
    "DebertaV2Tokenizer", "GemmaTokenizer", "GPTNeoXTokenizer", "LlamaTokenizer", "MPNetTokenizer",
    "Qwen2Tokenizer", "T5Tokenizer", "XLMRobertaTokenizer",
)  # fmt: skip
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def check_source(source: str, key: str) -> Iterator[Finding]:
    if not source:
        example = f"{key}=openai-community/gpt2"
        yield Finding("error", key, "needs a hub name, a folder or a tokenizer.json.", example)
    elif is_local(source) and not Path(source).exists():
        yield Finding("error", key, f"there is no file or folder {source}.")


def find_tokenizer(source: str, key: str, revision: str | None = None) -> Path | None:
    """The file of `source` that holds the vocabulary, with all that belongs to it beside it."""
    if Path(source).is_file():
        path = Path(source)
        if path.name.endswith("merges.txt"):
            return path.with_name(path.name.removesuffix("merges.txt") + "vocab.json")
        if path.name not in CONFIG_FILES:
            return path
        source = str(path.absolute().parent)
    for patterns, others in ((_WHOLE, (*CONFIG_FILES, FRAMING_FILE)), (_VOCABULARIES, _COMPANIONS)):
        folder = fetch_snapshot(source, [*patterns, *others], key=key, revision=revision)
        for pattern in patterns:
            found = sorted(folder.glob(pattern))
            if len(found) > 1:
                names = " and ".join(path.name for path in found)
                raise Refused(f"{key}: {source} has {names}. Give the one that is meant.")
            if found:
                return found[0]
    return None


def read_pretrained(source: str, key: str, revision: str | None = None) -> Definition:
    """The tokenizer at `source`, framed as its model was pretrained."""
    if finding := next(iter(check_source(source, key)), None):
        raise Refused(str(finding))
    if (path := find_tokenizer(source, key, revision)) is None:
        folder = fetch_snapshot(source, CONFIG_FILES, key=key, revision=revision)
        named = read_config(folder).get("tokenizer_class")
        raise Refused(
            f"{key}: {source} has no tokenizer.json, vocab.json with merges.txt, vocab.txt or "
            "SentencePiece model." + (f" Its tokenizer_class is {named}." if named else "")
        )
    return read_tokenizer(path, key)


def read_tokenizer(path: Path, key: str) -> Definition:
    """`path` is what `find_tokenizer` found."""
    try:
        definition = configured(*_spec(path, read_config(path.parent), key), key)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise Refused(f"{key}: {path} is not a tokenizer that can be read ({error!r}).") from None
    if path.name == "tokenizer.json" and (path.parent / FRAMING_FILE).is_file():
        saved = read_framing(path.parent)
        definition = replace(definition, unhashed=saved["unhashed"])
        start, end = saved["start"], saved["end"]
    else:
        start, end = pretraining_start(definition), pretraining_end(definition)
    return replace(definition, config=kept_settings(definition.config), start=start, end=end)


def _spec(path: Path, config: dict[str, Any], key: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a `tokenizer.json` would hold, and `config` with anything that its class adds."""
    named = config.get("tokenizer_class")
    is_bare = named in _GENERIC or (named is None and "model_type" not in config)
    if path.suffix.lower() == ".txt":
        if is_bare or named in _LIKE_BERT:
            return read_word_pieces(path, config, key), config
    elif path.suffix.lower() not in (".model", ".tiktoken") and path.name != "tekken.json":
        content = read_object(path)
        if isinstance(content.get("model"), dict):
            if _is_whole(path, content, config, key):
                return _deterministic(content), config
        elif is_bare or named in _LIKE_GPT2:
            return read_byte_pairs(path, content, config, key), config
    spec, roles = _convert(path, config, key)
    # The class has applied the added tokens of the config, too.
    return _deterministic(spec), config | roles | {"added_tokens_decoder": {}, "added_tokens": {}}


def _convert(path: Path, config: dict[str, Any], key: str) -> tuple[dict[str, Any], dict[str, Any]]:
    beside = [path.with_name(name) for name in (*CONFIG_FILES, *_COMPANIONS) if "/" not in name]
    files = {file.name: file for file in beside if file.is_file()}
    has_class = "tokenizer_class" in config or "model_type" in config
    files["tokenizer.model" if path.suffix == ".model" and not has_class else path.name] = path
    return convert(files, config, f"{key}: {path}")


def _is_whole(path: Path, spec: dict[str, Any], config: dict[str, Any], key: str) -> bool:
    """Whether a `tokenizer.json` is all that there is to its tokenizer."""
    named = config.get("tokenizer_class")
    if path.name != "tokenizer.json" or named in _GENERIC:
        return True
    has_own_code = "auto_map" in config
    if has_own_code or (named is not None and named not in _PLAIN):
        if has_own_code or (known := find_class(str(named))) is None:
            _warn_once(
                f"{key}: {path} is run as it is written. Its tokenizer_class {named} is not at "
                "hand or comes as code of its own, which is never run. That may give other ids."
            )
            return True
        if uses_python(known):
            return False
    normalizer = spec.get("normalizer") or {}
    if named in _LIKE_BERT and "do_lower_case" not in config and not normalizer.get("lowercase"):
        _warn_once(
            f"{key}: {path} keeps capitals, and is run so. transformers lowers them, unless "
            "tokenizer_config.json sets do_lower_case to false."
        )
    has_class = named is not None or "model_type" in config
    return not (has_class and _options_contradict(spec, config))


def _options_contradict(spec: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether the config has an option that its class would put in place of the file's."""
    prefixes = []
    for step in (*steps(spec.get("normalizer")), *steps(spec.get("pre_tokenizer"))):
        if step["type"] == "BertNormalizer":
            if any(
                config.get(own, step[name]) != step[name] for own, name in _BERT_OPTIONS.items()
            ):
                return True
        elif step["type"] == "ByteLevel":
            prefixes.append(step["add_prefix_space"])
        elif step["type"] == "Metaspace":
            prefixes.append(step.get("prepend_scheme") != "never")
        elif step["type"] == "Prepend":
            prefixes.append(True)
    return bool(prefixes) and config.get("add_prefix_space", any(prefixes)) != any(prefixes)


def _deterministic(spec: dict[str, Any]) -> dict[str, Any]:
    """Without the truncation, padding and dropout that may have been saved in it."""
    model = dict(spec["model"])
    if model.get("dropout"):
        model["dropout"] = None
    if "type" not in model and "merges" in model:
        model["type"] = "BPE"
    return {**spec, "model": model, "truncation": None, "padding": None}


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("treadle").warning(message)
