"""Tiny settings with which the kit tries chats, pairs, DPO and distillation."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from treadle import conf
from treadle.testing import Trial
from treadle_plugins import datasets, objectives, tokenizers

_TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


def tuning_trials(folder: Path, documents: list[str]) -> list[Trial]:
    rows, template, teacher = folder / "pairs.jsonl", folder / "short.jinja", folder / "teacher"
    pairs = [
        {"prompt": text[:6], "chosen": text[6 : 9 + number % 4], "rejected": text[20:24]}
        for number, text in enumerate(documents)
    ]
    rows.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), "utf-8")
    template.write_text(_TEMPLATE, "utf-8")
    _write_teacher(teacher)
    settings: dict[str, Any] = {
        "paths": (str(rows),),
        "template": str(template),
        "split": (80, 10, 10),
    }
    on_pairs = (
        "data=treadle:pairs",
        f"data.paths={json.dumps(str(rows))}",
        f"data.template={json.dumps(str(template))}",
    )
    longer = "train.seq_len=64"
    return [
        Trial(conf(datasets.Chat)(**settings, reply="chosen"), overrides=[longer]),
        Trial(conf(datasets.Pairs)(**settings), overrides=["objective=treadle:dpo", longer]),
        Trial(conf(objectives.DPO)(), overrides=[*on_pairs, longer]),
        Trial(conf(objectives.Distill)(teacher=str(teacher), temperature=2, hard_share=0.25)),
    ]


def _write_teacher(folder: Path) -> None:
    """A random Llama of one block, with the `bytes` tokenizer, as transformers would save it."""
    codec, width = tokenizers.Bytes().build(()), 16
    folder.mkdir()
    codec.save(folder)
    config = {
        "model_type": "llama", "vocab_size": codec.size, "hidden_size": width,
        "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2,
        "tie_word_embeddings": True,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (codec.size, width), "norm": (width,)}
    for name in ("input", "post_attention"):
        shapes[f"layers.0.{name}_layernorm"] = (width,)
    for name in (*(f"self_attn.{letter}" for letter in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        shapes[f"layers.0.{name}_proj"] = (width, width)
    draw = np.random.default_rng(0).standard_normal
    tensors = {f"model.{k}.weight": draw(shape, np.float32) / 2 for k, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
