"""What `pp` and `ep` can't do is refused before any rank starts, with settings that work."""

import re

import pytest
import torch

import divided
import tiny
from treadle import Config, Job, Plan, Refused
from treadle_plugins.models import Llama

MOE = divided.MODELS["moe-loss"]
PP, EP = "launcher.devices=2 strategy.pp=2", f"{MOE} launcher.devices=2 strategy.ep=2"
RAMP = "+train.phases.ramp={start:50%,global_batch"


def check(overrides):
    Job(Config.resolve(tiny.FILE, overrides.split())).check()


def assert_refused(overrides, words, fix):
    with pytest.raises(Refused, match=re.escape(words)) as refusal:
        check(overrides)
    assert re.findall(r"Try: (.*)", str(refusal.value)) == [fix]
    check(f"{overrides} {fix}")


@pytest.mark.parametrize(
    ("overrides", "words", "fix"),
    [
        ("strategy.pp=2", "the 1 device(s)", "launcher.devices=2"),
        ("launcher.devices=3 strategy.pp=2", "the 3 device(s)", "strategy.pp=1"),
        ("launcher.devices=4 strategy.pp=4", "4 stages can't share 2 layer", "strategy.pp=2"),
        (f"{PP} strategy.interleave=2", "4 stages can't share", "strategy.interleave=1"),
        ("strategy.interleave=2", "needs a pipeline", "strategy.interleave=1"),
        (f"{PP} train.global_batch=1", "only 1 sequence", "strategy.pp=1"),
        (f"{PP} {RAMP}:1}}", "train.phases.ramp.global_batch: a pipeline", "strategy.pp=1"),
        (f"{PP} {RAMP}:4}} train.micro_batch=4", "in the phase 'ramp'", "train.micro_batch=2"),
        (f"{PP} train.micro_batch=8", "fewer micro-batches", "train.micro_batch=4"),
        (
            "strategy.pp=2 train.micro_batch=8",
            "the 1 device(s)",
            "launcher.devices=2 train.micro_batch=4",
        ),
        (f"{PP} launcher.devices=8 strategy.tp=4", "doesn't divide 2", "strategy.tp=2"),
        (f"{PP} strategy.offload=true", "with strategy.offload", "strategy.offload=false"),
        (f"{PP} launcher.devices=4 strategy.cp=2", "with strategy.cp", "strategy.cp=1"),
        (f"{PP} model=bert objective=mlm model.layers=2", "declare its stages", "strategy.pp=1"),
        ("launcher.devices=2 strategy.ep=2", "declares no experts", "strategy.ep=1"),
        (f"{EP} model.experts=5", "2 ranks don't divide 5 experts", "strategy.ep=1"),
        (f"{EP} launcher.devices=1", "shards × tp, which is 1", "launcher.devices=2"),
        (f"{EP} launcher.devices=6 strategy.ep=4", "which is 6", "strategy.ep=2"),
        (f"{EP} strategy.offload=true", "with strategy.offload", "strategy.offload=false"),
    ],
)
def test_the_fix_that_is_offered_works(overrides, words, fix):
    assert_refused(overrides, words, fix)


@pytest.mark.parametrize("layout", [PP, EP])
def test_a_reference_model_is_refused(layout):
    plan = Plan.of(Config.resolve(tiny.FILE, [*layout.split(), "objective=dpo"]))
    with pytest.raises(Refused, match=r"isn't supported together with .*reference.* Try: .*p=1"):
        plan.layout  # noqa: B018


def share_between_blocks(network):
    network.blocks[1].out.weight = network.blocks[0].out.weight


def add_a_loose_weight(network):
    network.gain = torch.nn.Parameter(torch.ones(1))


def replace_forward(network):
    network.__class__ = type("Own", (type(network),), {"forward": lambda self, batch: None})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (share_between_blocks, "shares 'blocks.1.out.weight'"),
        (add_a_loose_weight, "keeps 'gain'"),
        (replace_forward, "`forward` of its own"),
    ],
)
def test_a_network_that_cannot_be_cut(monkeypatch, change, words):
    build = Llama.build

    def changed(*arguments):
        change(network := build(*arguments))
        return network

    monkeypatch.setattr(Llama, "build", changed)
    assert_refused(PP, words, "strategy.pp=1")
