"""Training against a plain transformers loop, and the encoder and `hf` on other layouts."""

import functools

import pytest
import torch

import hf_models as hf
import tiny
from treadle.loop.feed import Feed
from treadle.ranks.peers import Peers
from treadle.testing import run
from treadle_tools.inference.exporting import export
from treadle_tools.inference.trained import Trained

SMALL = ["model.layers=2", "model.width=32", "model.heads=4"]


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", ["model=llama"]),
        ("bert", ["model=bert", "objective=mlm"]),
        ("gpt_neox", ["model=hf", "launcher.devices=2", "strategy=fsdp2"]),
    ],
)
def test_twenty_steps_match_a_plain_loop(kind, overrides, tmp_path):
    theirs = hf.save(kind, tmp_path / "model").train()
    settings = ["train.steps=20", "train.micro_batch=3", "schedule=constant", "schedule.warmup=0"]
    settings += ["optimizer.lr=1e-3", "optimizer.weight_decay=0.1", "optimizer.betas=0.9,0.95"]
    folder = run(tiny.FILE, [*overrides, *settings, f"model.pretrained={tmp_path / 'model'}"])

    plan = Trained.open(folder, "last").plan
    feed = Feed(plan, plan.samples("train"), 0, 0, Peers.alone("cpu"))
    groups = [
        {
            "params": [p for p in theirs.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    losses, norms = [], []
    for step in range(20):
        examples = [feed._example(index) for index in range(8 * step, 8 * step + 8)]
        tokens, targets, weights = (
            torch.stack([torch.from_numpy(getattr(example, name)) for example in examples])
            for name in ("tokens", "targets", "weights")
        )
        seen = (tokens != hf.CODEC.special.pad).long() if kind == "bert" else None
        logits = theirs(tokens, attention_mask=seen).logits
        loss = torch.nn.functional.cross_entropy(logits[weights > 0], targets[weights > 0])
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0).item())
        optimizer.step()
        losses.append(loss.item())
    ours = tiny.series(folder, "train/loss")
    difference = max(abs(a - b) for a, b in zip(ours, losses, strict=True))
    print(f"largest difference in loss: {difference:.1e}")
    assert ours == pytest.approx(losses, abs=1e-4)
    assert tiny.series(folder, "train/grad_norm") == pytest.approx(norms, rel=1e-4)

    export(Trained.open(folder, "last"), tmp_path / "out")
    exported = hf.auto_class(kind).from_pretrained(tmp_path / "out")
    with torch.no_grad():
        torch.testing.assert_close(
            exported(tokens).logits, theirs(tokens).logits, atol=1e-3, rtol=0
        )


MODELS = {
    "bert": ["model=bert", "objective=mlm"],
    "hf-bert": ["model=hf", "model.architecture=bert", "model.dropout=0", "objective=mlm"],
}


@functools.cache
def one_process(model):
    return run(tiny.FILE, [*MODELS[model], *SMALL, "train.global_batch=7", "run.name=one"])


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("bert", ["strategy=fsdp2"]),
        ("bert", ["strategy=tp"]),
        ("bert", ["strategy=fsdp2", "strategy.cp=2"]),
        ("hf-bert", ["strategy=fsdp2", "train.recompute=full"]),
    ],
)
def test_layouts_match_one_process(model, layout, tmp_path):
    uneven = ["train.global_batch=7", "train.micro_batch=3", "launcher.devices=2"]
    expected, got = one_process(model), run(tiny.FILE, [*MODELS[model], *SMALL, *uneven, *layout])
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert tiny.series(got, name) == pytest.approx(tiny.series(expected, name), rel=1e-5)
    losses = tiny.series(got, "val/loss")
    assert losses[-1] < losses[0]

    for name, folder in (("one", expected), ("two", got)):
        export(Trained.open(folder, "last"), tmp_path / name)
    loader = hf.auto_class("bert")
    with torch.no_grad():
        one, two = (
            loader.from_pretrained(tmp_path / name)(torch.arange(16)[None]).logits
            for name in ("one", "two")
        )
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)
