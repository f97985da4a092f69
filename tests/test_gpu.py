"""Whole commands on a GPU, against the same ones on the CPU."""

import json
import os

import pytest

import faulty
import hf_models as hf
import tiny
from resuming import Subject

pytestmark = pytest.mark.gpu
SHAPE = ["model.width=128", "model.ffn=512", "train.seq_len=128"]  # Enough for every kernel.
FP8 = ["train.precision=fp8", "train.fp8_head=true"]


def treadle(*arguments, gpu=True, expect=0):
    env = os.environ | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    result = tiny.treadle(*arguments, env=env)
    assert result.returncode == expect, result.stderr
    assert "uncompiled" not in result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("model", "options"), [("gpt", []), ("llama", []), ("llama", FP8), ("llama_moe", [])]
)
def test_a_deterministic_run_resumes_to_the_bit(model, options, tmp_path):
    settings = [f"model={model}", "model.layers=2", "model.heads=2", *SHAPE, "model.dropout=0.1"]
    settings += options
    command = ["train", faulty.FILE, *settings, "train.deterministic=true"]
    whole, resumed = Subject(tmp_path / "whole"), Subject(tmp_path / "resumed")
    treadle(*command, f"run.dir={whole.path}")
    treadle(*command, f"run.dir={resumed.path}", *faulty.fault("SIGTERM", 5), expect=143)
    treadle(*command, f"run.dir={resumed.path}")
    resumed.assert_identical_to(whole)


@pytest.mark.parametrize("settings", [["model=gpt", "model.dropout=0.1"], ["model=llama", *FP8]])
def test_cuda_graphs_change_no_result(settings, tmp_path):
    command = ["train", tiny.FILE, *settings, "model.layers=2", "model.heads=2", *SHAPE]
    command += ["train.deterministic=true", "train.micro_batch=2", "train.eval_every=3"]
    got, expected = Subject(tmp_path / "graphs"), Subject(tmp_path / "plain")
    treadle(*command, f"run.dir={got.path}", "train.cuda_graphs=true")
    treadle(*command, f"run.dir={expected.path}")
    for name in ("train/loss", "val/loss"):
        assert tiny.series(got, name) == tiny.series(expected, name)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", ["model=llama", "strategy=fsdp2", "strategy.offload=true"]),
        ("qwen3", ["model=llama", "+callbacks.samples=samples"]),
        ("mixtral", ["model=llama_moe", "+callbacks.samples=samples"]),
        ("bert", ["model=bert", "objective=mlm"]),
        ("gpt_neox", ["model=hf"]),
    ],
)
def test_a_pretrained_model_trains_as_on_the_cpu(kind, settings, tmp_path):
    hf.save(kind, tmp_path / "model")
    command = ["train", tiny.FILE, *settings, f"model.pretrained={tmp_path / 'model'}"]
    got, expected = Subject(tmp_path / "gpu"), Subject(tmp_path / "cpu")
    treadle(*command, f"run.dir={got.path}")
    treadle(*command, f"run.dir={expected.path}", gpu=False)
    for name in ("train/loss", "val/loss"):
        assert tiny.series(got, name) == pytest.approx(tiny.series(expected, name), rel=0.02)
    assert len(got.texts()) == len(expected.texts())


def test_eval_and_generate_follow_the_cpu(tmp_path):
    (tmp_path / "corpus.jsonl").write_text(
        "".join(json.dumps({"text": f"{n} " + "wire clock reset " * 20}) + "\n" for n in range(99))
    )
    run, data = tmp_path / "run", ["data=text", f"data.paths={tmp_path / 'corpus.jsonl'}"]
    treadle("train", tiny.FILE, *data, *SHAPE, "train.steps=60", f"run.dir={run}")
    got, expected = (json.loads(treadle("eval", run, "--json", gpu=on)) for on in (True, False))
    assert got["loss"] == pytest.approx(expected["loss"], rel=0.02)
    greedy = ["--prompt", "1 wire clock reset wire ", "--temperature", 0, "--max-tokens", 20]
    assert "reset wire clock reset wire" in treadle("generate", run, *greedy)
