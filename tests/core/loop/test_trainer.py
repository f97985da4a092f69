"""The arithmetic of a step."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn import functional

import tiny
from treadle import Plan, conf
from treadle.loop.weights import initial_tensor
from treadle.nn import Batch
from treadle.testing import run
from treadle_plugins.objectives import Causal


@dataclass(kw_only=True)
class Ragged(Causal):
    """Keeps a random number of each sequence's targets."""

    def example(self, sample, seq_len, codec, rng):
        example = super().example(sample, seq_len, codec, rng)
        kept = example.weights.copy()
        kept[rng.integers(seq_len + 1) :] = 0
        return replace(example, weights=kept)


@pytest.mark.parametrize("objective", [Causal, Ragged])
def test_the_micro_batch_changes_nothing(objective):
    recipe = tiny.recipe.replace(objective=conf(objective)())
    one, eight = (run(recipe, [f"train.micro_batch={n}", f"run.name=m{n}"]) for n in (1, 8))
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert tiny.series(one, name) == pytest.approx(tiny.series(eight, name), rel=1e-5)


def test_a_run_matches_a_plain_pytorch_loop():
    folder = run(tiny.FILE, ["train.micro_batch=3", "train.clip=0.5", "optimizer.weight_decay=0"])
    plan = Plan.of(folder.config(), prepared=folder.prepared())
    plan = plan.replace(codec=plan.tokenizer.load(folder.tokenizer))
    network = plan.build_network().to_empty(device="cpu")
    network.tie()
    for name, parameter in network.named_parameters():
        parameter.data = initial_tensor(plan.network, name, parameter, 0)
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.95), weight_decay=0)
    samples = plan.samples("train")
    assert len(samples) < 80  # So the run meets the short sample at the end of an epoch.
    for row in folder.metrics()[1:]:
        losses = []
        for index in range((row["step"] - 1) * 8, row["step"] * 8):
            tokens = torch.tensor(samples[index].tokens)
            logits = network.head(network(Batch.of_tokens(tokens[None, :-1])).hidden[0])
            logits = logits[:, : plan.vocab_size]
            losses.append(functional.cross_entropy(logits, tokens[1:], reduction="none"))
        (loss := torch.cat(losses).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        expected = (row["train/loss"], row["train/grad_norm"])
        assert (loss.item(), norm.item()) == pytest.approx(expected, rel=1e-5)
        optimizer.param_groups[0]["lr"] = row["train/lr"]
        optimizer.step()
        optimizer.zero_grad()


def test_rows_come_at_log_steps_and_validations_and_the_end():
    rows = run(tiny.FILE, ["train.steps=9", "train.log_every=3", "train.eval_every=4"]).metrics()
    assert [row["step"] for row in rows] == [0, 3, 4, 6, 8, 9]
    assert [row["step"] for row in rows if "val/loss" in row] == [0, 4, 8, 9]


@pytest.mark.parametrize(("length", "steps"), [("train.tokens=300", 3), ("train.epochs=0.5", 4)])
def test_other_lengths_are_rounded_up_to_steps(length, steps):
    assert run(tiny.FILE, [length]).metrics()[-1]["step"] == steps
