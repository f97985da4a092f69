"""The balancer's rules and figures, and what `check` says of a mixture."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import tiny
from commands_here import treadle
from treadle.nn import Batch
from treadle_plugins.models import LlamaMoE

TOKENS = torch.randint(1, 128, (3, 16), generator=torch.Generator().manual_seed(0))
SMALL = ["model=llama_moe", "model.layers=2", "model.width=32", "model.heads=4"]


def built(**settings):
    network = LlamaMoE(layers=1, width=32, heads=4, experts=4, **settings).build(128, 16)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in network.named_tensors().items():
        network.initialize(name, tensor.data, generator)
    return network


def after_step(network, counts):
    figures = network.structure.balancer.after_step(counts, dict(network.named_buffers()))
    return {name: float(value) for name, value in figures.items()}


def counted(*tokens):
    return {"blocks.0": torch.tensor([*tokens, 0], dtype=torch.float64)}


def test_the_loss_is_switch_transformers_when_a_step_repeats():
    network, inputs = built(balance_weight=1.0), []
    router, batch = network.blocks[0].router, Batch.of_tokens(TOKENS)
    router.weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    router.register_forward_pre_hook(lambda _router, given: inputs.append(given[0]))
    batch = batch.replace(targets=TOKENS)
    figures = after_step(network, network(batch).counts)
    ours = network(batch).losses["balance_loss"].mean()
    logits = inputs[-1].flatten(0, 1) @ router.weight.T
    theirs = load_balancing_loss_func((logits,), 4, 2) / 2  # It counts each of the 2 choices as 1.
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, router.weight) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients)
    entropy = torch.distributions.Categorical(logits=logits.detach()).entropy().mean()
    assert figures["router_entropy/0"] == pytest.approx(entropy.item())
    assert entropy < 0.8 * math.log(4)


def test_a_bias_moves_towards_the_experts_that_got_too_few():
    network = built(balance="bias", bias_rate=0.25)
    figures = after_step(network, counted(0, 10, 10, 20))
    assert network.blocks[0].router.bias.tolist() == [0.25, 0, 0, -0.25]
    assert (figures["load_min/0"], figures["load_max/0"], figures["starved_experts"]) == (
        0,
        2,
        0.25,
    )
    assert all(map(math.isfinite, after_step(network, counted(0, 0, 0, 0)).values()))
    assert network.blocks[0].router.bias.tolist() == [0.25, 0, 0, -0.25]


@pytest.mark.parametrize(
    ("balance", "advice"),
    [("loss", "balance_weight=0.09"), ("bias", "bias_rate=0.003"), ("none", "balance=loss")],
)
def test_only_a_lasting_collapse_is_warned_of_and_only_once(balance, advice):
    network = built(balance=balance)
    collapsed, even = (after_step(network, counted(n, 9, 9, 9)) for n in (0, 9))
    warned = {
        step: warning
        for step in range(10, 1000, 10)
        for warning in network.structure.balancer.warnings(step, even if step == 100 else collapsed)
    }
    assert list(warned) == [310]
    assert "since step 110" in warned[310] and warned[310].endswith(f"model.{advice}")


def test_flops_count_only_the_active_experts():
    network = built(shared=1)
    grouped = {
        torch.ops.treadle.grouped_matmul: lambda rows, stack, *_, **__: (
            2 * math.prod(rows) * stack[2]
        )
    }
    with FlopCounterMode(display=False, custom_mapping=grouped) as counter:
        network.head(network(Batch.of_tokens(TOKENS)).hidden)
    counts = counter.get_flop_counts()["Global"]
    forward = counts[torch.ops.aten.mm] + counts[torch.ops.treadle.grouped_matmul]
    attention = 12 * 32 * 16
    assert network.structure.flops_per_token == 3 * forward / TOKENS.numel() + attention


def test_check_counts_active_parameters():
    command = ["check", tiny.FILE, *SMALL, "model.expert_ffn=16", "model.experts=6"]
    summary = treadle(*command, "--json").json["plan"]
    assert summary["parameters"] - summary["active_parameters"] == 2 * (6 - 2) * 3 * 32 * 16
    assert f"{summary['active_parameters']:,} parameters for each token" in treadle(*command).out
    assert "for each token" not in treadle("check", tiny.FILE).out


@pytest.mark.parametrize(
    "mistake",
    [
        ["model.active=9"],
        ["model.dense_layers=2"],
        ["model.scores=softmax", "model.shared=1"],
        ["model.scores=softmax", "model.balance=bias"],
        ["model.balance=bias", "model.window=8"],
        ["model.qk_norm=false", "model.active=1"],
    ],
)
def test_the_advice_for_a_mistake_works(mistake):
    command = ["check", tiny.FILE, *SMALL, "run.stages=[prepare,train,export]", *mistake]
    refused = treadle(*command, expect=2)
    treadle(*command, *(refused.out + refused.err).split("Try: ")[1].splitlines()[0].split())
