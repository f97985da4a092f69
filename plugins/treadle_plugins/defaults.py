"""What fills the slots that a recipe leaves out."""

from typing import Any

_NAMES = {
    "data": "text",
    "tokenizer": "bpe",
    "model": "llama",
    "objective": "causal",
    "optimizer": "adamw",
    "schedule": "cosine",
    "strategy": "auto",
    "launcher": "local",
}


def default_for(slot: str, tree: dict[str, Any]) -> Any:
    model = tree.get("model") or {}
    if slot == "callbacks":
        return {name: f"treadle:{name}" for name in ("checkpoint", "progress", "wandb")}
    if slot == "tokenizer" and model.get("pretrained"):
        revision = {"revision": model["revision"]} if model.get("revision") else {}
        return {"_plugin_": "treadle:hf", "path": model["pretrained"], **revision}
    if slot == "objective" and model.get("_plugin_") in ("bert", "treadle:bert"):
        return "treadle:mlm"
    if slot == "objective" and (tree.get("data") or {}).get("_plugin_") in (
        "pairs",
        "treadle:pairs",
    ):
        return "treadle:dpo"
    return f"treadle:{_NAMES[slot]}"
