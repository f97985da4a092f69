"""Plugins with one deliberate fault each, for the conformance kit to find."""

import dataclasses
import os
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from treadle import (
    Callback,
    Codec,
    Dataset,
    Filter,
    ItemResult,
    Launcher,
    Model,
    Optimizer,
    Prepared,
    Samples,
    Schedule,
    SpecialIds,
    Task,
    TaskResult,
    Tokenizer,
    Updater,
)
from treadle.data import DocumentDataset
from treadle.nn import Attention, Network, Output, Structure, attention_mask, padded
from treadle.testing import sample_documents
from treadle_plugins.datasets import Blend, Synthetic
from treadle_plugins.launchers import Local
from treadle_plugins.objectives import Causal
from treadle_plugins.strategies import DDP


class Block(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.attention = Attention(causal=causal)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.across = False

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (-1, 3, 8)).unbind(3)
        x = x + self.out(self.attention(q, k, v, mask).flatten(2))
        inner = self.up(x)
        return x + self.down(inner.softmax(-1) if self.across else inner.relu())


class Net(Network):
    def __init__(self, fault, vocab_size):
        super().__init__()
        self.fault = fault
        self.embedding = nn.Embedding(padded(vocab_size), 16)
        self.block = Block(causal=fault != "future")
        self.head = nn.Linear(16, padded(vocab_size), bias=False)
        self.block.across = fault == "tp"  # Dividing `up` now divides a softmax.
        if fault in ("buffer", "bf16"):
            self.register_buffer("scale", torch.ones(16))
        if fault == "running mean":
            self.register_buffer("mean", torch.zeros(16))
        if fault == "scalar":
            self.gain = nn.Parameter(torch.tensor(1.0))
        if fault == "integer buffer":
            self.register_buffer("order", torch.arange(16))
        if fault == "plain tensor":
            self.table = torch.ones(16)
        if fault == "unused":
            self.spare = nn.Linear(16, 16)
        if fault == "tie":
            self.head.weight = self.embedding.weight
        styles = {"qkv": "colwise", "out": "rowwise", "up": "colwise", "down": "rowwise"}
        self.structure = Structure(
            blocks=["block"],
            head="head",
            tp={"embedding": "embedding"} | {f"block.{k}": v for k, v in styles.items()},
            kv_heads=2,
            metrics=["balance"],
        )

    def initialize(self, name, tensor, generator):
        if name == "scale" and self.fault == "bf16":
            tensor.fill_(1)
        if name == "mean":
            tensor.zero_()
        super().initialize(name, tensor, None if self.fault == "global init" else generator)

    def forward(self, batch):
        x = self.embedding(batch.tokens)
        if self.fault == "bf16":
            x = x * self.scale
        if self.fault == "cp":
            x = x.cumsum(1)
        if self.fault == "counter":
            self.calls = getattr(self, "calls", 0) + self.training
            x = x * (1 + self.calls / 10)
        if self.fault == "running mean":
            if self.training:
                self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
            x = x - self.mean
        x = self.block(x, attention_mask(batch, self.block.attention))
        if self.fault == "logits":
            return Output(self.head(x))
        if self.fault == "batch loss":
            return Output(x, losses={"balance": x.mean().square().expand(len(x))})
        return Output(x)


@dataclass(kw_only=True)
class BrokenModel(Model):
    fault: str
    dropout: float = 0.1

    def build(self, vocab_size, seq_len):
        network = Net(self.fault, vocab_size)
        network.block.attention.dropout = self.dropout  # It must not hide a wrong TP plan.
        return network


class LostValues(Model):
    def build(self, vocab_size, seq_len):
        network = Net("none", vocab_size)
        network.layer_scale = nn.Parameter(torch.full((16,), 0.01))
        return network


@dataclass(kw_only=True)
class DocumentsInASet(DocumentDataset):
    def documents(self):
        return set(sample_documents())


@dataclass(kw_only=True)
class DocumentsWithALicence(DocumentDataset):
    def documents(self):
        licence = "Permission is granted to copy this file and to change it. " * 3
        return [licence * (i % 3 == 0) + text for i, text in enumerate(sample_documents(600))]


@dataclass(kw_only=True)
class ShuffledDocuments(DocumentDataset):
    def documents(self):
        documents = sample_documents()
        random.shuffle(documents)
        return documents


class _Samples(Samples):
    def __init__(self, inner, fault):
        self.inner, self.fault, self.cursor = inner, fault, 0

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        self.cursor += 1
        if self.fault == "global rng":
            index = np.random.randint(len(self))
        sample = self.inner[self.cursor if self.fault == "cursor" else index]
        return dataclasses.replace(sample, tokens=sample.tokens + 100 * (self.fault == "ids"))


@dataclass(kw_only=True)
class BrokenDataset(Dataset):
    fault: str

    def prepare(self, codec, workspace):
        return Prepared(fingerprint="broken")

    def open(self, prepared, codec, split, window, seed):
        split = "train" if self.fault == "leak" else split
        inner = Synthetic(tokens=3000, held_out_tokens=1000)
        return _Samples(inner.open(prepared, codec, split, window, seed), self.fault)


@dataclass(kw_only=True)
class MisdealingBlend(Blend):
    sources: dict[str, Dataset] = dataclasses.field(
        default_factory=lambda: {"a": Synthetic(tokens=3000), "b": Synthetic(tokens=4000)}
    )

    def dealer(self, phase):
        return Blend(sources=self.sources, weights={"a": 3, "b": 1}).dealer(phase)


class _Codec(Codec):
    size, special = 257, SpecialIds(end=256, all=frozenset({256}))

    def __init__(self, fault):
        self.fault, self.lossless = fault, fault != "uncased"

    def encode(self, text):
        if self.fault == "special" and text == "</s>":
            return [256]
        return list((text.lower() if self.fault in ("lossy", "uncased") else text).encode())

    def decode(self, ids):
        return bytes(i for i in ids if i < 256).decode(errors="replace")

    def fingerprint(self):
        return str(os.getpid()) if self.fault == "fingerprint" else "bytes"

    def save(self, folder):
        pass


@dataclass(kw_only=True)
class BrokenTokenizer(Tokenizer):
    fault: str

    def build(self, documents):
        return _Codec(self.fault)

    def load(self, folder):
        return _Codec(self.fault)


@dataclass(kw_only=True)
class BrokenObjective(Causal):
    fault: str

    def example(self, sample, seq_len, codec, rng):
        example = super().example(sample, seq_len, codec, rng)
        kept = (np.random if self.fault == "global rng" else rng).random(seq_len) < 0.5
        return dataclasses.replace(example, weights=example.weights * kept)

    def loss(self, head, hidden, batch):
        return super().loss(head, hidden, batch) / (len(hidden) if self.fault == "mean" else 1)


class _Momentum(Updater):
    def __init__(self, parameters, fault):
        self.parameters, self.fault = parameters, fault
        self.moments = {n: s.like(torch.zeros_like(s.local)) for n, s in parameters.items()}

    def step(self, update):
        for name, shard in self.parameters.items():
            if update.skip and self.fault != "no skip":
                return
            gradient = update.gradients[name] / (1 if self.fault == "no clip" else update.divisor)
            if self.fault == "local norm":
                gradient = gradient / (gradient.norm() + 1e-9)
            shard.local.sub_(self.moments[name].local.mul_(0.9).add_(gradient), alpha=update.lr)

    def state_dict(self):
        return {} if self.fault == "forgets" else self.moments

    def load_state_dict(self, state):
        self.moments |= state


@dataclass(kw_only=True)
class BrokenOptimizer(Optimizer):
    fault: str
    lr: float = 0.05

    def build(self, parameters, network, seed):
        return _Momentum(parameters, self.fault)


class CountingSchedule(Schedule):
    rate = 1.0

    def factor(self, step, steps):
        self.rate *= 0.99
        return self.rate


@dataclass(kw_only=True)
class AveragingStrategy(DDP):
    def build(self, root, plan, fabric):
        engine = super().build(root, plan, fabric)
        summed = engine.gradients
        engine.gradients = lambda: {name: g / plan.world_size for name, g in summed().items()}
        return engine


@dataclass(kw_only=True)
class BrokenCallback(Callback):
    fault: str

    def __post_init__(self):
        self.seen = 0

    def on_start(self, ctx):
        if self.fault == "resets":
            self.seen = 0

    def on_step_end(self, ctx):
        self.seen += 1
        if self.fault == "local norm":
            ctx.log({"norm": next(iter(ctx.engine.parameters.values())).local.norm()})

    def metric_names(self):
        return ["norm"]

    def state_dict(self):
        return {} if self.fault == "forgets" else {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class UnsavedBest(Callback):
    best = float("inf")

    def on_step_end(self, ctx):
        self.best = min(self.best, 1 / ctx.step)


class NeverLoads(Callback):
    def state_dict(self):
        return {"seen": 1}


class VersionAsText(Callback):
    api_version = "1"


class NoDataclass(Callback):
    every: int = 3


class MisspeltHook(Callback):
    def on_step_ended(self, ctx):
        pass


@dataclass(kw_only=True)
class CheerfulLauncher(Launcher):
    def launch(self, job):
        Local(devices=self.devices).launch(job)
        return 0


class RememberingFilter(Filter):
    def load(self, workspace):
        self.seen = set()

    def keep(self, text):
        is_new = text not in self.seen
        self.seen.add(text)
        return is_new


class WordyFilter(Filter):
    def keep(self, text):
        return len(text) / len(text.split()) < 20


@dataclass(kw_only=True)
class BrokenTask(Task):
    fault: str = "none"

    def load(self):
        self._words = [f"word {number}" for number in range(20)]
        if self.fault == "global rng":
            random.shuffle(self._words)
        if self.fault == "set":
            self._words = list(set(self._words))

    def metric_names(self):
        return ["acc"] if self.fault == "undeclared" else ["nats"]

    def score(self, scorer):
        found = [each.log_prob for each in scorer.likelihoods([(w, "s") for w in self._words])]
        if self.fault == "drops":
            found = found[: 1 + int(-1000 * found[0]) % 19]
        return TaskResult([ItemResult(values={"nats": -each}) for each in found])
