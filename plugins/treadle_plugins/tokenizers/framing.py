"""Which special tokens surround each stored document."""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle import Finding, Plan, Refused, Tokenizer, did_you_mean
from treadle_plugins.tokenizers.definition import Definition
from treadle_plugins.tokenizers.unknown import unknown_tokens

# An instruction-tuned model's `eos_token` ends a turn. These ended documents in pretraining.
_DOCUMENT_ENDS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")


@dataclass(kw_only=True)
class Framed(Tokenizer):
    """The settings that the built-in tokenizers share."""

    bos: bool | str | None = None
    """Whether to put a token before each document, or which special token to put there. By default,
    as the model was pretrained."""
    eos: bool | str | None = None
    """Whether to put a token after each document, or which special token to put there. By default,
    as the model was pretrained."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        return unknown_tokens(plan)

    def framed(self, definition: Definition) -> Definition:
        """`definition` with these settings applied."""
        end = definition.end or pretraining_end(definition)
        start = definition.start or definition.named("bos_token") or definition.named("cls_token")
        if end == "<|endoftext|>" and start and start.startswith(("<|cls", "<|im_start")):
            start = end
        return definition.with_framing(
            _chosen("bos", self.bos, definition.start, start or end, definition),
            _chosen("eos", self.eos, definition.end, end, definition),
        )


def pretraining_end(definition: Definition) -> str | None:
    known = (token for token in _DOCUMENT_ENDS if token in definition.special_tokens)
    return next(known, None) or definition.named("sep_token") or definition.named("eos_token")


def pretraining_start(definition: Definition) -> str | None:
    """What the tokenizer puts before a text, unless that is BERT's marker of a whole sequence."""
    token = definition.leading_token()
    if token is None and definition.config.get("add_bos_token"):
        token = definition.named("bos_token")
    is_encoder = definition.named("mask_token") and token == definition.named("cls_token")
    return None if is_encoder else token


def _chosen(
    key: str, setting: bool | str | None, default: str | None, usual: str | None, of: Definition
) -> str | None:
    if setting is None:
        return default
    if setting is False:
        return None
    token = usual if setting is True else setting
    if token is None or token not in of.special_tokens:
        fault = "none is known for this role" if token is None else f"'{token}' is not one"
        raise Refused(
            f"tokenizer.{key}: name one of the tokenizer's special tokens; {fault}. "
            + did_you_mean(token or key, list(of.special_tokens)[:30])
        )
    return token
