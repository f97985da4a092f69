"""Writes a LoRA adapter as PEFT does, for PEFT and the servers that read its files."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle import Plan, Refused, Weights
from treadle.nn import Fused
from treadle_plugins.adapters import new_rows
from treadle_plugins.adapters.lora.layer import LoRALinear
from treadle_plugins.models.huggingface.pretrained import Pretrainable
from treadle_plugins.models.huggingface.source import write_json
from treadle_plugins.models.huggingface.tensors import write_file
from treadle_plugins.models.huggingface.tokenizer_files import save_tokenizer

_PREFIX = "base_model.model."


def write(plan: Plan, weights: Weights, rank: int, alpha: float, folder: Path) -> None:
    model, causal = plan.model, plan.network.structure.causal
    if not isinstance(model, Pretrainable) or not model.pretrained:
        raise Refused(
            "--format: a PEFT adapter needs a pretrained model to be loaded onto, and this run "
            "has none. Leave --format out, to export the merged model."
        )
    if plan.run.parent:
        logging.getLogger("treadle").warning(
            "This run began at run.parent. Unless that only trained this same adapter, load the "
            f"adapter onto the parent's export, and not onto {model.pretrained}."
        )
    pairs, (row_ids, rows) = pairs_of(plan, weights), _changed_rows(plan, model, weights)
    tensors = {f"{layer}.token_adapter.trainable_tokens_delta": t for layer, t in rows.items()}
    for layer, (a, b) in pairs.items():
        tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    write_file(
        folder / "adapter_model.safetensors",
        {
            _PREFIX + name: t.clone(memory_format=torch.contiguous_format)
            for name, t in tensors.items()
        },
    )
    stored = model.pretrained_config()
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if causal else None,
        "base_model_name_or_path": model.pretrained,
        "revision": model.source_revision(),
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": stored["model_type"] == "gpt2",
        "inference_mode": True,
        "target_modules": list(pairs),
    }
    if rows:
        config["trainable_token_indices"] = dict.fromkeys(rows, row_ids)
    write_json(folder / "adapter_config.json", config)
    assert plan.codec is not None
    save_tokenizer(plan.codec, folder, stored, causal)


def pairs_of(plan: Plan, weights: Weights) -> dict[str, tuple[Tensor, Tensor]]:
    """A and B, by transformers' name for their layer."""
    structure, pairs = plan.network.structure, {}
    for name, layer in plan.network.named_modules():
        if not isinstance(layer, LoRALinear):
            continue
        published = plan.model.published_names(plan.base_network, name)
        fused: Fused | None = structure.match(structure.fused, name)
        for part in layer.parts:
            a, b = weights(f"{name}.lora_a_{part}"), weights(f"{name}.lora_b_{part}")
            assert a is not None and b is not None
            if fused and not layer.is_fused:  # As in GPT-2: one layer there too, in another order.
                b = torch.cat(fused.split(b))
            pairs[published[part]] = (a, b)
    return pairs


def _changed_rows(
    plan: Plan, model: Pretrainable, weights: Weights
) -> tuple[list[int], dict[str, Tensor]]:
    """The ids that mean another token than in the pretrained model, and their rows, by layer."""
    assert plan.codec is not None
    ids, network, rows = model.changed_ids(plan.codec), plan.network, {}
    if not ids:
        return ids, {}
    for name in new_rows.layers_by_token(network):
        if (key := f"{name}.weight") in network.structure.ties:
            continue
        merged = new_rows.merged_tensor(network, key, weights)
        matrix = weights(key) if merged is None else merged
        assert matrix is not None
        rows[model.published_names(plan.base_network, name)[0]] = matrix[ids]
    return ids, rows
