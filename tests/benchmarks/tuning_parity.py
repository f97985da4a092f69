"""The losses of chat tuning, DPO and distillation on SmolLM2 in fp32, beside independent ones.

    python tests/benchmarks/tuning_parity.py

It needs TRL: `pip install trl`.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import trl
from torch.nn import functional

from treadle import Window, Workspace
from treadle.nn import Batch, Root
from treadle_plugins.datasets import Chat, Pairs
from treadle_plugins.models import Llama
from treadle_plugins.objectives import DPO, Causal, Distill
from treadle_plugins.tokenizers import HF

sys.path.append(str(Path(__file__).parents[1] / "support"))
import hf_models

TUNED, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
ROWS = [
    {"prompt": "What is 12 + 30?", "chosen": "It is 42.", "rejected": "I believe that it's 1230."},
    {"prompt": "Name a logic gate.", "chosen": "NAND is one.", "rejected": "Brandenburg"},
]
SYSTEM = "Be brief."


def one_row(kind, objective, codec, folder, seq_len, **settings):
    """All of ROWS, packed into one sequence."""
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({**row, "system": SYSTEM}) + "\n" for row in ROWS))
    data = kind(paths=[str(path)], split=(1, 0), **settings)
    prepared = data.prepare(codec, Workspace(cache=folder / "cache"))
    samples = data.open(prepared, codec, "train", Window(seq_len + 1, 1), 0)
    assert len(samples) == 1
    batch = Batch.of([objective.example(samples[0], seq_len, codec, np.random.default_rng(0))])
    return batch.replace(target_scale=1 / float(batch.weights.sum()))


def our_loss(network, objective, batch, size, frozen=None):
    if frozen is not None:
        name = "reference" if isinstance(objective, DPO) else "teacher"
        with torch.no_grad():
            found, _ = Root(frozen, objective, size)(
                batch, lambda head, hidden: objective.read_frozen(name, head, hidden, batch)
            )
        batch = batch.replace(frozen={name: found})
    return Root(network, objective, size)(batch)[0]


def report(title, ours, network, theirs, model):
    """The embedding's gradient has been through the head and through every block."""
    (gradient,) = torch.autograd.grad(ours, network.embedding.weight)
    (expected,) = torch.autograd.grad(theirs, model.get_input_embeddings().weight)
    off = (gradient[: len(expected)] - expected).norm() / expected.norm()
    print(
        f"{title}: {ours.item():.6f} against {theirs.item():.6f}, "
        f"{abs(ours - theirs).item():.1e} apart; the embedding's gradient is off by {off:.1e}"
    )


def main(folder):
    codec = HF(path=TUNED).build(())
    codec.save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tuned, base = (hf_models.load(Llama(pretrained=name), codec) for name in (TUNED, BASE))
    their_tuned, their_base = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (TUNED, BASE)
    )
    for model in (their_tuned, their_base):
        # The padding token's row would get no gradient as an input, and here it also ends turns.
        model.get_input_embeddings().padding_idx = None
    opening = [{"role": "system", "content": SYSTEM}]
    prompts = [
        tokenizer.apply_chat_template(
            [*opening, {"role": "user", "content": row["prompt"]}],
            add_generation_prompt=True,
            tokenize=False,
        )
        for row in ROWS
    ]

    def reply_logits(model):
        logits, targets = [], []
        for prompt, row in zip(prompts, ROWS, strict=True):
            before = len(tokenizer.encode(prompt))
            ids = torch.tensor(tokenizer.encode(f"{prompt}{row['chosen']}<|im_end|>"))
            logits.append(model(ids[None]).logits[0, before - 1 : -1])
            targets.append(ids[before:])
        return torch.cat(logits), torch.cat(targets)

    batch = one_row(Chat, Causal(), codec, folder, 80, reply="chosen")
    ours = our_loss(tuned, Causal(), batch, codec.size)
    theirs = functional.cross_entropy(*reply_logits(their_tuned))
    report("Packed chats, beside transformers", ours, tuned, theirs, their_tuned)

    ours = our_loss(base, Distill(temperature=2), batch, codec.size, frozen=tuned)
    student, teacher = (reply_logits(m)[0].div(2).log_softmax(1) for m in (their_base, their_tuned))
    theirs = 4 * functional.kl_div(
        student, teacher.detach(), log_target=True, reduction="batchmean"
    )
    report("Distillation, beside full logits", ours, base, theirs, their_base)

    batch = one_row(Pairs, DPO(), codec, folder, 160)
    with torch.no_grad():
        start = our_loss(tuned, DPO(), batch, codec.size, frozen=tuned).item()
    print(f"DPO at its start: {start:.6f}, and ln 2 is {math.log(2):.6f}")
    rows = [{**row, "prompt": prompt} for row, prompt in zip(ROWS, prompts, strict=True)]
    trainer = trl.DPOTrainer(
        their_tuned,
        their_base,
        trl.DPOConfig(str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_list(rows),  # TRL adds the token that ends the turn.
        processing_class=tokenizer,
    )
    theirs = trainer.compute_loss(their_tuned, trainer.data_collator(list(trainer.train_dataset)))
    ours = our_loss(tuned, DPO(), batch, codec.size, frozen=base)
    report(f"DPO, beside TRL {trl.__version__}", ours, tuned, theirs, their_tuned)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
