"""Every layout over real NCCL, with all ranks on one GPU.

This shows whether a layout is right, never how fast it is. The runs spend most of their time
starting, so they all go side by side.
"""

import contextlib
import json
import os
import pickle

import pytest

import faulty
import tiny
from forked import Command
from one_gpu import node_variables
from resuming import Subject

pytestmark = pytest.mark.gpu

SHAPE = ["model.width=128", "model.ffn=512", "train.seq_len=128", "data.tokens=20000"]
SHAPE += ["data.held_out_tokens=1100", "train.steps=5", "train.eval_every=0"]
EXACT = [tiny.FILE, *SHAPE, "train.precision=fp32", "train.compile=false"]
DEFAULT = [tiny.FILE, *SHAPE, "train.eval_tokens=0"]
LAYOUTS = {
    "ddp": (2, ["strategy=ddp"]),
    "fsdp2": (2, ["strategy=fsdp2"]),
    "summed-once": (2, ["strategy.reshard=false", "strategy.sum_once=true", "train.micro_batch=2"]),
    "hsdp": (4, ["strategy.replicas=2"]),
    "tp": (2, ["strategy=tp"]),
    "fsdp2-tp": (4, ["strategy.tp=2"]),
    "cp": (2, ["strategy.cp=2"]),
    "pp": (2, ["strategy.pp=2"]),
    "pp-fsdp2": (4, ["strategy.pp=2"]),
}
MOE = ["model=llama_moe", "model.layers=4", "model.width=256", "model.heads=4", "model.experts=4"]
MOE += ["model.active=2", "model.expert_ffn=256"]  # Enough for the experts' kernels.
MOE_LAYOUTS = {
    "ep": (2, ["strategy.ep=2"]),
    "interleaved": (2, ["strategy.pp=2", "strategy.interleave=2"]),
    "pp-ep": (4, ["strategy.pp=2", "strategy.ep=2"]),
}
# bf16 sends a few tokens to other experts on each layout. At the recipe's rate, which is too high
# for this width, their effect would grow with each step.
MOE_BF16 = [*DEFAULT, *MOE, "optimizer.lr=3e-4"]
TIMEOUT = 30
WATCHED = [faulty.FILE, *SHAPE, "train.eval_tokens=0", "strategy=fsdp2", f"train.timeout={TIMEOUT}"]
STALLS = {
    "first-step": faulty.fault("stall_in_the_next_step", 0, rank=1),
    "later-step": ["train.compile=false", *faulty.fault("stall_in_the_next_step", 2, rank=1)],
    "unhurried": ["train.compile=false", *faulty.fault("miss_a_sum_on_the_gpu", 2, rank=1)],
}
RUNS = {
    "single": (1, EXACT),
    **{name: (count, [*EXACT, *settings]) for name, (count, settings) in LAYOUTS.items()},
    "compiled-single": (1, DEFAULT),
    "compiled": (4, [*DEFAULT, "strategy.tp=2"]),
    "moe-single": (1, MOE_BF16),
    **{name: (count, [*MOE_BF16, *more]) for name, (count, more) in MOE_LAYOUTS.items()},
    "exact-moe-single": (1, [*EXACT, *MOE]),
    "exact-pp-ep": (4, [*EXACT, *MOE, *MOE_LAYOUTS["pp-ep"][1]]),
    **{name: (2, [*WATCHED, *settings]) for name, settings in STALLS.items()},
    "older-gpu": (2, DEFAULT),
    "no-gpu": (2, DEFAULT),
}
REFERENCES = {
    **dict.fromkeys(LAYOUTS, "single"),
    "exact-pp-ep": "exact-moe-single",
    "compiled": "compiled-single",
    **dict.fromkeys(MOE_LAYOUTS, "moe-single"),
}
AN_OLDER_GPU = """
import dataclasses, treadle
detect = treadle.Hardware.detect
treadle.Hardware.detect = lambda: dataclasses.replace(detect(), capability=(7, 0))
"""


@pytest.fixture(scope="module")
def ended(request, tmp_path_factory):
    """Starts the chosen tests' runs. Gives a function that waits for one, and its command."""
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    home, nodes = tmp_path_factory.mktemp("nccl"), {}
    (home / "sitecustomize.py").write_text(AN_OLDER_GPU)

    def start(name, count, arguments, **on_the_last):
        own = node_variables(count)
        own[-1] |= on_the_last
        command = ["train", *arguments, f"run.dir={home / name / 'run'}"]
        nodes[name] = [
            stack.enter_context(Command(*command, fresh=True, environment=each)) for each in own
        ]

    def wait(name, status):
        statuses = [node.wait() for node in nodes[name]]
        assert set(statuses) == {status}, [node.output for node in nodes[name]]
        return Subject(home / name / "run"), nodes[name][0]

    path = os.pathsep.join([str(home), *filter(None, [os.environ.get("PYTHONPATH")])])
    odd_nodes = {"older-gpu": {"PYTHONPATH": path}, "no-gpu": {"CUDA_VISIBLE_DEVICES": ""}}
    tests = [test for test in request.session.items if test.module is request.module]
    chosen = [test.callspec.params["name"] for test in tests]
    with contextlib.ExitStack() as stack:
        for name in dict.fromkeys([*chosen, *filter(None, map(REFERENCES.get, chosen))]):
            start(name, *RUNS[name], **odd_nodes.get(name, {}))
        yield wait


def largest_gap(run, reference, metric):
    pairs = zip(tiny.series(run, metric), tiny.series(reference, metric), strict=True)
    gap = max(abs(ours - theirs) for ours, theirs in pairs)
    print(f"{run.path.parent.name}: {metric} differs from one rank's by {gap:.1e}")
    return gap


@pytest.mark.parametrize(
    ("name", "words"),
    [("older-gpu", "train.precision: `auto` became bf16"), ("no-gpu", "but cpu on rank 1")],
)
def test_ranks_that_disagree_on_auto_are_refused_before_step_1(ended, name, words):
    run, command = ended(name, 2)
    assert words in command.last_line
    assert not run.metrics()


@pytest.mark.parametrize("name", [*LAYOUTS, "exact-pp-ep"])
def test_a_layout_matches_one_rank(ended, name):
    (run, _), (reference, _) = ended(name, 0), ended(REFERENCES[name], 0)
    for metric in ("train/loss", "val/loss", "train/grad_norm"):
        assert largest_gap(run, reference, metric) < 1e-4


@pytest.mark.parametrize("name", list(reversed(STALLS)))
def test_a_rank_that_stalls_is_ended_and_named(ended, name):
    run, command = ended(name, 1)
    errors = [json.loads((run.logs / f"rank-{rank}.error").read_text()) for rank in range(2)]
    waited = min(error["time"] for error in errors) - (run.path.parent / "stalled").stat().st_mtime
    print(f"{name}: found after {waited:.1f} s. Rank 0 was at", errors[0]["text"].split("File")[-1])
    assert [error["follows"] for error in errors] == [True, False]
    assert "in sleep_for_ever" in command.output.partition("error: rank 1: stuck at")[2]
    assert f"No progress for {TIMEOUT} s" in command.output
    records = [pickle.loads((run.logs / f"nccl-trace-{rank}").read_bytes()) for rank in range(2)]
    assert len(records[0]["entries"]) > len(records[1]["entries"])


@pytest.mark.parametrize("name", ["compiled"])
def test_the_compiled_bf16_default_matches_one_rank(ended, name):
    (run, command), (reference, _) = ended(name, 0), ended(REFERENCES[name], 0)
    assert "bf16" in command.output and "uncompiled" not in command.output
    assert largest_gap(run, reference, "train/loss") < 2e-3
    assert largest_gap(run, reference, "train/grad_norm") < 2e-2


@pytest.mark.parametrize("name", MOE_LAYOUTS)
def test_experts_and_stages_match_one_rank_in_compiled_bf16(ended, name):
    (run, command), (reference, _) = ended(name, 0), ended(REFERENCES[name], 0)
    assert "bf16" in command.output and "uncompiled" not in command.output
    assert largest_gap(run, reference, "train/loss") < 1e-3
    assert largest_gap(run, reference, "train/grad_norm") < 2e-2
