"""A chain that makes Llama 3.1 8B an assistant for a domain, measures it, and writes it as GGUF.

    treadle train llama31_8b_assistant corpus=domain/*.jsonl questions=questions.jsonl

Raw text undoes chat tuning. So this adapts the base model, adds what chat tuning changed, and only
then tunes on questions. docs/continual-pretraining.md has the inputs and the reasons.
"""

from collections.abc import Sequence
from typing import Any

from treadle import Chain, Dataset, LocalPath, PathOrName, Recipe, Train, conf
from treadle_plugins.datasets import Blend, Chat, Text
from treadle_plugins.launchers import Local
from treadle_plugins.models import Llama
from treadle_plugins.optimizers import AdamW
from treadle_plugins.schedules import Cosine
from treadle_plugins.strategies import FSDP2
from treadle_plugins.tokenizers import Extended


def steps(
    corpus: Sequence[LocalPath],
    questions: Sequence[LocalPath],
    prompt: str | None = None,
    reply: str | None = None,
    general: Sequence[LocalPath] = (),
    chats: Sequence[LocalPath] = (),
    base: PathOrName = "meta-llama/Llama-3.1-8B",
    instruct: PathOrName = "meta-llama/Llama-3.1-8B-Instruct",
) -> dict[str, Any]:
    """`general` text and general `chats` are replayed against forgetting, if they are given."""
    texts: dict[str, Dataset] = {"domain": conf(Text)(paths=corpus, split=(98, 1, 1))}
    text_weights = {"domain": 0.8}
    if general:
        texts["general"], text_weights["general"] = conf(Text)(paths=general), 0.2
    adapt = Recipe(
        data=conf(Blend)(sources=texts, weights=text_weights, fit_on=("domain",)),
        tokenizer=conf(Extended)(base=base, new_tokens=4096),
        model=conf(Llama)(pretrained=base),
        optimizer=conf(AdamW)(lr=1e-5, weight_decay=0.01),
        schedule=conf(Cosine)(warmup="10%", floor=0.1),
        strategy=conf(FSDP2)(),
        launcher=conf(Local)(devices=4),
        train=Train(steps=200, seq_len=2048, global_batch=32),
    )

    split = (85, 5, 10)
    asked = conf(Chat)(paths=questions, prompt=prompt, reply=reply, split=split)
    turns: dict[str, Dataset] = {"questions": asked}
    turn_weights = {"questions": 3.0}
    if chats:
        turns["chats"], turn_weights["chats"] = conf(Chat)(paths=chats, split=split), 1.0
    tune = adapt.replace(
        data=conf(Blend)(sources=turns, weights=turn_weights),
        tokenizer=None,
        # The feed-forward layers alone learn as much as all the weights do, and forget less.
        model=conf(Llama)(freeze=("embedding", "head", "qkv", "out")),
        optimizer=conf(AdamW)(lr=5e-6, weight_decay=0.0),
        # An epoch counts the chats too. Either way, the questions are read about 1.5 times.
        train=Train(epochs=1 if chats else 1.5, seq_len=2048, global_batch=8),
    )

    return {
        "adapt": adapt,
        # Going a third of the way back to the base keeps most of the gain, and forgets far less.
        "restore": Chain.Merge(["adapt", base], weights=[0.65, 0.35], add=instruct, subtract=base),
        "tune": Chain.Train(tune, start="restore"),
        "measure": Chain.Evaluate([instruct, "tune"], held_out=["adapt", "tune"]),
        # The file is as large as in bf16, and keeps three more bits of each tuned weight.
        "ship": Chain.Export("tune", format="gguf", dtype="fp16"),
    }


chain = Chain(steps)
