"""The example package, built and installed on its own, with nothing in the core that knows it."""

import json
import shutil
import sqlite3
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from treadle import Refused, RunFolder
from treadle.config import registry
from treadle.testing import check_plugin, plugins_of, run, sample_documents
from warm_shell import shell

EXAMPLE = Path(__file__).parents[2] / "docs/examples/treadle-moe"
SHORT = ["train.steps=6", "train.seq_len=16", "train.global_batch=4", "train.log_every=1"]
SHORT += ["train.eval_tokens=64", "model.width=16", "~callbacks.wandb", "~callbacks.progress"]
FSDP2 = ["strategy=fsdp2", "launcher.devices=2"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    shell().must(f"pip install '{EXAMPLE}'", folder, folder / "site")
    with sqlite3.connect(folder / "corpus.db") as database:
        database.execute("CREATE TABLE documents (text TEXT)")
        database.executemany("INSERT INTO documents VALUES (?)", zip(sample_documents()))
    database.close()
    return folder


@pytest.fixture
def short(built, monkeypatch):
    monkeypatch.syspath_prepend(built / "site")
    registry.forget()
    yield [*SHORT, f"data.path={built / 'corpus.db'}"]
    registry.forget()


def test_it_passes_the_kit(short):
    assert len(plugins_of("treadle-moe")) == 4
    for plugin in plugins_of("treadle-moe"):
        check_plugin(plugin).require()


def test_fsdp2_matches_one_process_though_experts_are_unused_and_resumes_exactly(short, tmp_path):
    # A micro-batch has 16 tokens, so it leaves at least half of the 32 experts unused, and
    # different ones on each rank.
    sparse = [*short, "model.layers=1", "model.experts=32", "model.active=1"]
    sparse += ["callbacks.average.decay=0.5", "callbacks.checkpoint.every=3", "optimizer.eps=1e-5"]
    alone = run("tiny_moe", [*sparse, f"run.dir={tmp_path / 'alone'}"])
    sparse += [*FSDP2, "train.micro_batch=1"]
    sharded = run("tiny_moe", [*sparse, f"run.dir={tmp_path / 'sharded'}"])
    for name in ("loss", "grad_norm", "balance", "busiest_expert"):
        expected = tiny.series(alone, f"train/{name}")
        assert len(expected) == 6
        assert tiny.series(sharded, f"train/{name}") == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(tiny.final_weights(sharded), tiny.final_weights(alone))
    torch.testing.assert_close(average(sharded), average(alone))

    resumed = RunFolder(shutil.copytree(sharded.path, tmp_path / "resumed"))
    resumed.checkpoints.select("last").delete()
    resumed.update_status(state="stopped", stages=[])
    (resumed.path / "average.safetensors").unlink()
    run("tiny_moe", [*sparse, f"run.dir={resumed.path}"])
    assert resumed.manifest()["attempts"][-1]["step"] == 3
    assert tiny.record(resumed) == tiny.record(sharded)
    for read in (tiny.final_weights, average):
        torch.testing.assert_close(read(resumed), read(sharded), rtol=0, atol=0)


def test_the_average_is_the_one_that_checkpoints_give(short):
    every = ["callbacks.checkpoint.every=1", "callbacks.checkpoint.keep_last=null"]
    folder = run("tiny_moe", [*short, *every, "callbacks.average.decay=0.1"])
    steps = [checkpoint.weights()("embedding.weight") for checkpoint in folder.checkpoints.list()]
    expected = sum(0.9 * 0.1**age * weight for age, weight in enumerate(reversed(steps)))
    torch.testing.assert_close(average(folder)["embedding.weight"], expected, atol=1e-6, rtol=0)


def test_it_is_swept_by_its_own_metric(short, built, tmp_path):
    words = " ".join(f"'{word}'" for word in [*short, *FSDP2])
    line = f"treadle sweep tiny_moe {words} model.experts=2,8 --metric train/busiest_expert --json"
    shell().must(f"{line} > result.json", tmp_path, built / "site")
    assert json.loads((tmp_path / "result.json").read_text())
    runs = [RunFolder(file.parent) for file in (tmp_path / "runs").rglob("metrics.jsonl")]
    busiest = {
        each.config().tree["model"]["experts"]: tiny.series(each, "train/busiest_expert")[-1]
        for each in runs
    }
    assert busiest[2] == 0.5 > busiest[8]


@pytest.mark.parametrize(
    ("query", "message"),
    [("SELECT body FROM documents", "no such column"), ("SELECT 7", "row 1 holds 7")],
)
def test_a_bad_query_is_refused(short, query, message):
    with pytest.raises(Refused, match=message):
        run("tiny_moe", [*short, f"data.query={query}"])


def average(folder):
    return load_file(folder.path / "average.safetensors")
