"""What fills the slots that a recipe leaves out, and what to try when a run won't fit."""

import re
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
    if slot == "memory remedies":
        return _memory_remedies(tree)
    if slot == "callbacks":
        return {name: f"treadle:{name}" for name in ("checkpoint", "progress", "wandb")}
    if slot == "tokenizer" and model.get("pretrained"):
        revision = {"revision": model["revision"]} if model.get("revision") else {}
        return {"_plugin_": "treadle:hf", "path": model["pretrained"], **revision}
    if slot == "objective" and model.get("_plugin_") in ("bert", "treadle:bert"):
        return "treadle:mlm"
    return f"treadle:{_NAMES[slot]}"


def _memory_remedies(tree: dict[str, Any]) -> list[list[str]]:
    """Overrides that save memory, cheapest first. Preflight tries them alone and together."""
    strategy, optimizer = tree["strategy"], tree["optimizer"]
    # Swapping `auto` would reset its degrees, any of which makes it shard already.
    divided = any(strategy.get(degree, 1) != 1 for degree in ("tp", "cp", "replicas"))
    shard = [] if divided or strategy.get("_plugin_") == "treadle:fsdp2" else ["strategy=fsdp2"]
    remedies = [shard]
    if not shard and not divided:
        remedies.append(["strategy=single"])  # One rank needs no gathered copies.
    if strategy.get("replicas", 1) != 1:
        remedies.append(["strategy.replicas=1"])
    remedies += [["train.recompute=selective"], ["train.recompute=full"]]
    remedies += [[*shard, f"strategy.tp={tp}"] for tp in (2, 4, 8) if tp > strategy.get("tp", 1)]
    if optimizer.get("_plugin_") == "treadle:adamw":
        kept = (f"optimizer.{key}={optimizer[key]}" for key in ("lr", "betas", "weight_decay"))
        # A list goes without its brackets, which a shell would want quoted.
        remedies.append(["optimizer=lean_adamw", *(re.sub(r"[][ ]", "", line) for line in kept)])
    remedies.append([*shard, "strategy.offload=true"])
    return [remedy for remedy in remedies if remedy]
