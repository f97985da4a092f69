"""Tiny settings with which the kit tries the built-ins, and the recipe around a trial."""

import inspect
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from treadle import Adapter, Filter, Recipe, conf
from treadle.testing import Trial, sample_documents
from treadle_plugins import adapters, callbacks, datasets, filters, models, optimizers, tokenizers
from treadle_plugins.task_trials import task_trials
from treadle_plugins.tuning_trials import tuning_trials


def partners(causal: bool, adapter: Adapter | None = None) -> Recipe:
    """What fills the slots beside the plugin on trial."""
    model = ["model=treadle:llama", "model.kv_heads=2"] if causal else ["model=treadle:bert"]
    recipe = Recipe(
        data=conf(datasets.Synthetic)(tokens=2000, held_out_tokens=200),
        tokenizer="treadle:bytes",
        objective="treadle:causal" if causal else "treadle:mlm",
        # A large eps, or Adam would blow the rounding in a gradient of zero up to a whole step.
        optimizer=conf(optimizers.AdamW)(lr=3e-3, eps=1e-5),
        strategy="treadle:single",
        callbacks={"progress": None, "wandb": None},
    )
    if adapter is not None:  # Wide enough for quantising, which takes 64 inputs at a time.
        sizes: dict[str, Any] = {"layers": 2, "width": 64, "heads": 4, "kv_heads": 2, "ffn": 128}
        return recipe.replace(model=conf(models.Llama)(**sizes, adapter=adapter))
    return recipe.override(*model, "model.layers=2", "model.width=32", "model.heads=4")


def filter_partners(subject: Filter, folder: Path) -> Recipe:
    """A recipe with text for a filter on trial: made-up words, English prose and Python code."""
    code = [inspect.getsource(each) for each in (json.dumps, json.loads, json.JSONDecoder)]
    prose = [inspect.getdoc(each) for each in (json, json.dumps, json.loads, json.JSONDecoder)]
    rows = [json.dumps({"text": text}) + "\n" for text in (*sample_documents(), *code, *prose)]
    corpus = folder / "corpus.jsonl"
    corpus.write_text("".join(rows), "utf-8")
    data = conf(datasets.Text)(paths=(str(corpus),), filters={"trial": subject})
    return partners(causal=True).replace(data=data)


def trials(folder: Path) -> list[Trial]:
    documents = sample_documents()
    corpus, vocabulary = folder / "corpus" / "train.jsonl", folder / "tokenizer"
    corpus.parent.mkdir()
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents), "utf-8")
    _write_megatron(folder / "tokens", documents)
    (folder / "task.txt").write_text(documents[0], "utf-8")
    vocabulary.mkdir()
    tokenizers.BPE(vocab_size=300).build(documents[:20]).save(vocabulary)

    text = conf(datasets.Text)(paths=(str(corpus),), split=(80, 10, 10))
    sources = {"text": text, "synthetic": conf(datasets.Synthetic)(tokens=20_000)}
    csv_logger = {"_target_": "lightning.fabric.loggers.CSVLogger", "root_dir": str(folder / "csv")}
    return [
        *task_trials(folder, documents),
        *tuning_trials(folder, documents),
        Trial(text),
        Trial(conf(datasets.Blend)(sources=sources, weights={"text": 3, "synthetic": 1})),
        Trial(conf(datasets.Hub)(path=str(corpus.parent))),
        Trial(conf(datasets.Megatron)(paths=(str(folder / "tokens"),), split=(80, 10, 10))),
        Trial(conf(datasets.Tokens)(paths=(str(folder / "tokens.bin"),))),
        Trial(conf(filters.Decontaminate)(paths=(str(folder / "task.txt"),))),
        Trial(conf(tokenizers.BPE)(vocab_size=400)),
        Trial(conf(tokenizers.WordPiece)(vocab_size=400)),
        Trial(conf(tokenizers.HF)(path=str(vocabulary))),
        Trial(conf(tokenizers.Extended)(base=str(vocabulary), new_tokens=40)),
        Trial(conf(models.Llama)(layers=2, width=32, heads=4, kv_heads=2)),
        Trial(conf(models.Gemma)(layers=2, width=32, heads=4, kv_heads=2, version=2, window=8)),
        Trial(conf(models.LlamaMoE)(layers=2, width=32, heads=4, shared=1, dense_layers=1)),
        Trial(conf(models.GPT)(layers=2, width=32, heads=4)),
        Trial(conf(models.Bert)(layers=2, width=32, heads=4)),
        Trial(conf(models.HF)(layers=2, width=32, heads=4)),
        Trial(conf(adapters.LoRA)(rank=4)),
        Trial(conf(callbacks.Checkpoint)(keep_last=None, keep_best=1)),
        Trial(conf(callbacks.EarlyStop)(min_delta=10, patience=2)),
        Trial(conf(callbacks.LightningLogger)(logger=csv_logger)),
        Trial(conf(callbacks.Profiler)(skip=1, steps=1)),
        Trial(conf(callbacks.Samples)(every=4, max_tokens=4)),
        Trial(conf(callbacks.WandB)(mode="offline")),
    ]


def _write_megatron(prefix: Path, documents: list[str]) -> None:
    """Each document as one sequence of bytes, in uint16."""
    raws = [text.encode() for text in documents]
    lengths = np.array([len(raw) for raw in raws], "<i4")
    np.frombuffer(b"".join(raws), np.uint8).astype("<u2").tofile(prefix.with_suffix(".bin"))
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(raws), len(raws) + 1)
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    tables = (lengths, offsets, np.arange(len(raws) + 1, dtype="<i8"))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(t.tobytes() for t in tables))
