"""Tiny pretrained models under an adapter, and ways to read their runs."""

import json

import torch

import hf_models as hf
import tiny
from treadle.loop.frozen import ForwardEngine
from treadle.testing import run, sample_documents
from treadle_plugins.tokenizers import BPE
from treadle_tools.inference.trained import Trained

CODEC = BPE(vocab_size=300).build(sample_documents(20))
WIDE = {"hidden_size": 128, "intermediate_size": 128}
"""Two ranks can each have a run of the 64 inputs that NF4 scales together."""
LORA = ["model.adapter=lora", "model.adapter.rank=4", "model.adapter.alpha=6"]
SHORT = ["train.steps=4", "train.eval_tokens=0", "callbacks.checkpoint.every=2"]
SHORT += ["callbacks.checkpoint.keep_last=null", "train.global_batch=4"]


def pretrained(folder, kind="llama", plugin="llama", extended=False, **changes):
    """Save a model in `folder`, and return the overrides that start from it."""
    hf.save(kind, folder / "base", CODEC, **changes)
    corpus = folder / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in sample_documents(40)))
    tokenizer = ["tokenizer=hf", f"tokenizer.path={folder / 'base'}"]
    if extended:
        tokenizer = ["tokenizer=extended", f"tokenizer.base={folder / 'base'}"]
        tokenizer.append("tokenizer.new_tokens=20")
    model = [f"model={plugin}", f"model.pretrained={folder / 'base'}"]
    return [*model, *tokenizer, "data=text", f"data.paths={corpus}", *SHORT]


def train(*overrides):
    return run(tiny.FILE, list(overrides))


def tokens_of(size):
    """Rows that hold every token."""
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    return torch.cat((order, order[: -size % 16])).view(-1, 16)


def last_logits(folder, checkpoint="last"):
    """After each of `tokens_of`'s rows, by the network as it trained."""
    trained = Trained.open(folder, checkpoint)
    engine = ForwardEngine.of(trained.plan, trained.weights())
    return engine.logits(tokens_of(trained.codec.size))


def assert_close(got, expected, tolerance=1e-4):
    assert (got - expected).norm() <= tolerance * expected.norm()
