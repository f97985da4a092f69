"""Run folders with sound checkpoints and a damaged small file, and checkpoints of live runs."""

import gc
import shutil

import pytest
import torch

import faulty
import tiny
from commands_here import treadle
from resuming import Subject, uninterrupted
from treadle.store import lease
from treadle_tools.inference.trained import Trained


@pytest.fixture
def run(tmp_path):
    run = Subject(tmp_path / "run")
    shutil.copytree(uninterrupted().path, run.path)
    return run


def spoil(file, text):
    file.unlink() if text is None else file.write_text(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("manifest.json", None),
        ("manifest.json", ""),
        ("tokenizer/tokenizer.json", '{"version": "1.'),
        ("data.json", ""),
    ],
)
def test_other_commands_give_advice_that_repairs_the_folder(run, tmp_path, name, text):
    spoil(run.path / name, text)
    assert "`treadle train` command" in treadle("export", run.path, tmp_path / "out", expect=2).err
    assert "made again" in treadle("train", faulty.FILE, f"run.dir={run.path}").err
    treadle("export", run.path, f"file://{tmp_path}/out")
    assert (tmp_path / "out" / "model.safetensors").exists()
    run.assert_identical_to(uninterrupted())
    assert run.manifest()["fingerprints"] == uninterrupted().manifest()["fingerprints"]


@pytest.mark.parametrize("text", ["", '{"state": "done", "stages": null}'])
def test_a_damaged_status_is_made_again(run, text):
    spoil(run.path / "status.json", text)
    assert "Finished: 12 steps" in run.train().output
    run.assert_identical_to(uninterrupted())


def test_another_command_does_not_adopt_a_folder_without_a_manifest(run):
    spoil(run.path / "manifest.json", None)
    ended = treadle("train", faulty.FILE, f"run.dir={run.path}", "run.seed=1", expect=2)
    assert "holds a different run" in ended.err and not run.exists()


def test_a_live_runs_checkpoint_is_held_while_it_is_read(run):
    with lease.hold(run.path):
        trained = Trained.open(run, "last")
        for checkpoint in run.checkpoints.list():
            checkpoint.delete()
    read = trained.weights()
    expected = tiny.final_weights(uninterrupted())
    assert all(torch.equal(read(name), tensor) for name, tensor in expected.items())
    del trained, read
    gc.collect()
    assert not list(run.path.glob(".held-*"))
