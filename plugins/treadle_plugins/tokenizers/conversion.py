"""Has transformers build a tokenizer whose pipeline only its class knows."""

import base64
import binascii
import importlib.util
import json
import tempfile
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from treadle import Refused, import_extra
from treadle_plugins.tokenizers.accelerator import PROBES

_PROSE = ("The clock tree is built after placement.", "Übung macht den Meister, 2024年的设计")


def convert(
    files: Mapping[str, Path], config: dict[str, Any], where: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `tokenizer.json` of the tokenizer in `files`, by name, and its special tokens' roles.

    `where` begins each message, as in `tokenizer.path: folder`.
    """
    contents = tuple((name, path.read_bytes()) for name, path in sorted(files.items()))
    for name, content in contents:
        if name.endswith((".model", ".tiktoken")):
            _refuse_unless_sentencepiece(content, where)
    spec, roles = _converted(contents, config.get("tokenizer_class"), where)
    return json.loads(spec), roles


def find_class(name: str) -> Any:
    """transformers' tokenizer class of that name, or None if it or transformers is missing."""
    if importlib.util.find_spec("transformers") is None:
        return None
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    return tokenizer_class_from_name(name)


def uses_python(tokenizer_class: Any) -> bool:
    """Whether the class does more than run a `tokenizer.json`. RoFormer's adds a word splitter."""
    import transformers

    runs_json = issubclass(tokenizer_class, transformers.PreTrainedTokenizerFast)
    return not runs_json or tokenizer_class.__name__ == "RoFormerTokenizer"


def _refuse_unless_sentencepiece(content: bytes, where: str) -> None:
    if _is_tiktoken(content):
        raise Refused(
            f"{where} is a tiktoken file, which lacks the pattern that splits text, and the "
            "special tokens. Give the model's tokenizer.json, or make one from its tiktoken "
            "Encoding with transformers.integrations.tiktoken.convert_tiktoken_to_fast."
        )
    library = import_extra("sentencepiece", "hf", f"{where}, as a SentencePiece model,")
    try:
        library.SentencePieceProcessor().LoadFromSerializedProto(content)
    except RuntimeError:
        raise Refused(
            f"{where} is neither a SentencePiece model nor a tiktoken file. If it is damaged, "
            "fetch it again; in a git clone, with `git lfs pull`."
        ) from None


def _is_tiktoken(content: bytes) -> bool:
    """Each line of one has a token in base64, and its rank."""
    token, _, rank = content.partition(b"\n")[0].strip().partition(b" ")
    try:
        return rank.isdigit() and bool(base64.b64decode(token, validate=True))
    except binascii.Error:
        return False


@lru_cache(maxsize=2)  # Checks ask several times, and a large vocabulary takes seconds.
def _converted(
    contents: tuple[tuple[str, bytes], ...], named_class: str | None, where: str
) -> tuple[str, dict[str, Any]]:
    import tokenizers

    files = dict(contents)
    subject = f"{where}, whose tokenizer_class is {named_class}," if named_class else where
    loaded = _load(files, named_class, subject)
    kind = f"{where} has the tokenizer_class {type(loaded).__name__}"
    try:
        spec: str = loaded.backend_tokenizer.to_str()
    except Exception:  # It has no backend, or one with a step written in Python.
        raise Refused(
            f"{kind}, which splits text with Python code that a tokenizer.json can't hold. Use "
            "another tokenizer, or encode the corpus with it and give its ids to data=tokens."
        ) from None
    wanted = [*loaded.vocab_files_names.values(), "tokenizer.json"]
    if not any(name in wanted or name.endswith((".model", "tekken.json")) for name in files):
        raise Refused(f"{kind}, but none of its files: {', '.join(dict.fromkeys(wanted))}.")

    plain = tokenizers.Tokenizer.from_str(spec)
    plain.no_truncation()
    plain.no_padding()
    references: dict[str, Callable[[str], list[int]]] = {
        type(loaded).__name__: lambda text: loaded.encode(text, add_special_tokens=False)
    }
    if named_class is None and "config.json" not in files and "tokenizer.model" in files:
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
        references["sentencepiece"] = model.encode
    for name, encode in references.items():
        for text in _PROSE if name == "sentencepiece" else (*_PROSE, *PROBES):
            if plain.encode(text, add_special_tokens=False).ids != encode(text):
                raise Refused(
                    f"{kind}. Converted to a tokenizer.json, it gives other ids than {name} for "
                    f"{text!r:.40}. Give the model's own tokenizer.json, or another tokenizer."
                )
    return spec, {role: str(token) for role, token in loaded.special_tokens_map.items()}


def _load(files: dict[str, bytes], named_class: str | None, subject: str) -> Any:
    """From a folder of just `files`, or transformers might prefer another that lies beside them."""
    transformers = import_extra("transformers", "hf", subject)
    if named_class and named_class != "PreTrainedTokenizer" and find_class(named_class) is None:
        raise Refused(
            f"{subject} needs a class that transformers {transformers.__version__} lacks, and "
            "code that comes with a model is never run. Give a tokenizer.json made with it."
        )
    has_class = named_class is not None or "config.json" in files
    loader = transformers.AutoTokenizer if has_class else transformers.PreTrainedTokenizerFast
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        try:
            return loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise Refused(f"{subject} can't be converted by transformers: {cause}") from None
