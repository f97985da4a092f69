"""A tokenizer in GGUF's terms.

A GGUF file holds the vocabulary and the merges, but only the name of the rules that first cut text
into words. So a tokenizer is written only if its rules are among those that llama.cpp has.
"""

import logging
from collections.abc import Sequence
from typing import Any, NoReturn

from treadle import Refused
from treadle_plugins.tokenizers.definition import Definition, steps

log = logging.getLogger("treadle")

_GPT2 = "the words of GPT-2"
_DIGITS = "each digit"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NAMES = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_LLAMA3.replace("{1,3}", ""),), False): "qwen2",
}
"""By the cuts in their order, and whether a word that is a token skips the merges."""
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5


def add_tokenizer(writer: Any, definition: Definition, rows: int, stops: Sequence[int]) -> None:
    """`rows` is the size of the embedding, and `stops` are the ids at which generation ends."""
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_rules(definition))
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [_UNUSED] * rows
    for token, index in definition.ids.items():
        tokens[index], types[index] = token, _NORMAL
    for added in definition.added:
        types[added["id"]] = _CONTROL if added["special"] else _USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    # llama.cpp insists on some merge. This one never applies, as no byte is spelled so.
    writer.add_token_merges([" ".join(pair) for pair in definition.merges] or ["\uffff \uffff"])
    _add_roles(writer, definition, stops)
    if template := definition.config.get("chat_template"):
        writer.add_chat_template(template)


def _add_roles(writer: Any, definition: Definition, stops: Sequence[int]) -> None:
    ids, leading = definition.ids, definition.leading_token()
    # Templates print these two by their roles, so they must be what transformers gives them.
    bos, eos = leading or definition.named("bos_token"), definition.named("eos_token")
    ends = [*([ids[eos]] if eos else []), *(ids[token] for token in definition.stops), *stops]
    ends = list(dict.fromkeys(ends))
    slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if not ends or len(ends) > len(slots):
        _refuse(f"it has {len(ends)} tokens that end a text, and GGUF needs 1 to {len(slots)}")
    for add, index in zip(slots, ends, strict=False):
        add(index)
    writer.add_bos_token_id(ids[bos] if bos else ends[0])
    writer.add_add_bos_token(leading is not None)
    writer.add_add_eos_token(False)


def _rules(definition: Definition) -> str:
    """llama.cpp's name for the way in which this tokenizer cuts text."""
    spec, model = definition.spec, definition.spec["model"]
    if model.get("type", "BPE") != "BPE" or not definition.is_byte_level:
        _refuse("it is not a byte-level BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"):
        if model.get(key):
            _refuse(f"it sets {key}")
    for step in steps(spec.get("normalizer")):
        if step["type"] != "NFC":
            _refuse(f"it changes text with the normalizer {step['type']}")
        log.warning("llama.cpp doesn't put text in NFC form as this tokenizer does. Do it first.")
    for added in definition.added:
        if not added["special"] and any(added.get(k) for k in ("single_word", "lstrip", "rstrip")):
            _refuse(f"its added token {added['content']!r} is matched with the space around it")
    cuts = tuple(filter(None, map(_cut, steps(spec.get("pre_tokenizer")))))
    if (name := _NAMES.get((cuts, bool(model.get("ignore_merges"))))) is None:
        _refuse(f"Treadle knows no name in llama.cpp for its way of cutting text: {list(cuts)}")
    return name


def _cut(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return _GPT2 if step.get("use_regex", True) else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGITS
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return str(step["pattern"].get("Regex", step))
    return str(step)


def _refuse(cause: str) -> NoReturn:
    raise Refused(
        f"--format gguf: llama.cpp would give other tokens than this tokenizer, because {cause}. "
        "Export it without --format, for transformers or vLLM."
    )
