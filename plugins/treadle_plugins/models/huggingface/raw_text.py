"""Warns of training a chat model on raw text alone, which undoes its chat tuning."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from treadle import Finding, Model, Refused
from treadle_plugins.models.huggingface.source import KEY, Source
from treadle_plugins.tokenizers.codec import JsonCodec

if TYPE_CHECKING:
    from treadle import Plan

_RAW = {f"treadle:{name}" for name in ("text", "hub", "megatron", "tokens")}


def raw_text_findings(model: Model, source: Source, plan: Plan) -> Iterator[Finding]:
    is_trained = model is plan.model and not plan.is_frozen and plan.objective.causal
    if is_trained and _is_raw(plan.config.tree["data"]) and _is_tuned_to_chat(source):
        message = (
            f"{source.name} is a chat model, and this trains it on raw text alone, which tends to "
            "undo its chat tuning. The chains smollm2_assistant and llama31_8b_assistant adapt its "
            "base model instead, and then restore chat: see docs/continual-pretraining.md."
        )
        yield Finding("warning", KEY, message)


def _is_raw(data: dict[str, Any]) -> bool:
    """False for a dataset of another package, which may hold chats."""
    if data.get("_plugin_") != "treadle:blend":
        return data.get("_plugin_") in _RAW
    used = (node for name, node in data["sources"].items() if data["weights"].get(name, 1))
    return all(map(_is_raw, used))


def _is_tuned_to_chat(source: Source) -> bool:
    """Some base models have a chat template too, but only a tuned one stops where a turn ends."""
    try:
        codec = source.codec
        if not isinstance(codec, JsonCodec) or not codec.definition.config.get("chat_template"):
            return False
        from treadle_plugins.datasets.chats.prompting import Prompter

        turn_ends = Prompter(codec).stops
    except Refused:
        return False
    given = (source.config | source.generation).get("eos_token_id")
    return bool({*turn_ends} & {*(given if isinstance(given, list) else [given])})
