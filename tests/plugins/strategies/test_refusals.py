"""A layout that can't work is refused before any process starts, with settings that would."""

import dataclasses
import re

import pytest

import forked
import tiny
from treadle import Config, Job, Refused
from treadle_plugins.models import Llama


def check(overrides):
    Job(Config.resolve(tiny.FILE, overrides)).check()


def assert_refused_with_a_fix(overrides, words, fix):
    with pytest.raises(Refused, match=re.escape(words)) as refusal:
        check(overrides)
    assert f"Try: {fix}" in str(refusal.value)
    check([*overrides, *fix.split()])


@pytest.mark.parametrize(
    ("overrides", "words", "fix"),
    [
        ("launcher.devices=4 strategy.tp=4", "over 4 ranks doesn't divide 2", "strategy.tp=2"),
        ("launcher.devices=3 strategy=tp", "model.heads", "strategy=fsdp2 strategy.tp=1"),
        ("launcher.devices=4 strategy.cp=4", "doesn't divide 2 KV heads", "strategy.cp=2"),
        ("launcher.devices=2 strategy=tp train.seq_len=17", "divide 17", "train.seq_len=16"),
        ("launcher.devices=2 strategy.cp=2 train.seq_len=15", "divide 15", "train.seq_len=14"),
        ("strategy=fsdp2 strategy.tp=2", "the 1 device(s)", "launcher.devices=2"),
        ("launcher.devices=4 strategy.tp=3", "the 4 device(s)", "strategy.tp=2"),
        (
            "strategy.tp=2 train.seq_len=17",
            "the 1 device(s)",
            "launcher.devices=2 train.seq_len=16",
        ),
        ("launcher.devices=5 strategy.replicas=2", "the 5 device(s)", "launcher.devices=4"),
        ("launcher.devices=2 strategy=single", "uses one device", "strategy=auto"),
    ],
)
def test_the_fix_that_is_offered_works(overrides, words, fix):
    assert_refused_with_a_fix(overrides.split(), words, fix)


def test_one_piece_of_advice_takes_fp8_and_its_head_off_a_card_without_it():
    command = ["check", tiny.FILE, "train.precision=fp8", "train.fp8_head=true"]
    refusal = tiny.treadle(*command, "--gpu", "a100-80gb").stdout
    advice = re.search(r"8\.9 or more.*Try: (.*)", refusal)[1].split()
    assert tiny.treadle(*command, *advice, "--gpu", "a100-80gb").returncode == 0


def test_an_fp8_head_needs_fp8():
    with pytest.raises(Refused, match=r"needs train\.precision=fp8") as refusal:
        check(["train.fp8_head=true"])
    check(["train.fp8_head=true", *re.search(r"Try: (.*)", str(refusal.value))[1].split()])


def test_a_model_without_a_plan_for_tensor_parallelism(monkeypatch):
    build = Llama.build

    def without_plan(*arguments):
        network = build(*arguments)
        network.structure = dataclasses.replace(network.structure, tp={})
        return network

    monkeypatch.setattr(Llama, "build", without_plan)
    overrides = ["launcher.devices=2", "strategy=fsdp2", "strategy.tp=2"]
    assert_refused_with_a_fix(overrides, "declares no plan for tensor", "strategy.tp=1")


def test_the_command_exits_2_and_writes_nothing(tmp_path):
    command = forked.finish("train", tiny.FILE, "launcher.devices=3", "strategy=tp", expect=2)
    assert "Traceback" not in command.output
    assert not (tmp_path / "runs").exists()


def test_devices_alone_choose_a_strategy_and_it_is_printed():
    assert "ddp (replicas=4)" in forked.finish("train", tiny.FILE, "launcher.devices=4").output
