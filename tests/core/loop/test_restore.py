"""A resumed run is the uninterrupted run: to the bit on its layout, and to rounding on another."""

import json
import os
import shutil

import pytest

import tiny
from faulty import FILE, witnessed
from resuming import TWO, Subject, uninterrupted
from treadle import Config, Job

PLAIN = ("model.dropout=0", "callbacks.witness.on=true")


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


@pytest.fixture
def stopped(run):
    """A run with checkpoints at steps 4 and 6."""
    shutil.copytree(stopped_once(), run.path)
    return run


def stopped_once():
    run = Subject(uninterrupted().path.with_name("stopped"))
    if not run.exists():
        run.stop_at(6, "callbacks.checkpoint.every=4")
    return run.path


def rows_by_step(run):
    found = {}
    for entry in witnessed(run, "rows"):
        found.setdefault(entry["step"], []).extend(entry["rows"])
    return {step: sorted(rows) for step, rows in found.items()}


def assert_close(run, expected):
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert tiny.series(run, name) == pytest.approx(tiny.series(expected, name), rel=1e-5)
    (mine,), (theirs,) = run.texts(), expected.texts()
    assert json.loads(mine["text"]) == pytest.approx(json.loads(theirs["text"]), rel=1e-5)


def test_a_run_moves_from_2_to_1_to_4_processes_across_an_epoch(run):
    run.stop_at(5, *PLAIN, *TWO)
    run.stop_at(9, *PLAIN)
    run.train(*PLAIN, "launcher.devices=4", "strategy=fsdp2")
    expected = uninterrupted(*PLAIN)
    job = Job(Config.resolve(FILE))
    job.prepare_data()
    assert 5 * 8 < len(job.plan.samples("train")) < 9 * 8  # The epoch ends on one process.
    rows = rows_by_step(expected)
    assert [len(rows[step]) for step in range(1, 13)] == [8] * 12
    assert rows_by_step(run) == rows
    assert_close(run, expected)


def test_muon_and_callback_shards_move_between_cuts_along_either_dimension(run):
    muon = ["model.dropout=0", "optimizer=muon"]
    run.stop_at(4, *muon, "launcher.devices=4", "strategy=fsdp2", "strategy.tp=2")
    run.stop_at(8, *muon, "launcher.devices=3", "strategy=fsdp2")
    run.train(*muon, "launcher.devices=2", "strategy=tp")
    assert_close(run, uninterrupted(*muon))


@pytest.mark.parametrize(
    "settings",
    [
        ("launcher.devices=2", "strategy=ddp"),
        ("launcher.devices=2", "strategy=tp", "model=gpt", "model.layers=1", "model.width=32",
         "model.heads=4", "model.dropout=0.1"),
        (*TWO, "optimizer=muon"),
        ("optimizer=lean_adamw",),
    ],
    ids=["ddp", "tp-gpt", "muon", "lean_adamw"],
)  # fmt: skip
def test_a_second_resume_is_bit_identical_with_dropout(run, settings):
    run.stop_at(3, *settings)
    run.stop_at(9, *settings)
    run.train(*settings)
    run.assert_identical_to(uninterrupted(*settings))


def test_dropout_does_act_in_these_tests():
    assert tiny.series(uninterrupted(), "train/loss") != tiny.series(
        uninterrupted(*PLAIN), "train/loss"
    )


def test_callbacks_may_be_dropped_added_and_swapped(stopped):
    command = stopped.stop_at(8, "callbacks.average=progress")
    assert "callbacks.average has changed from Average to Progress" in command.output
    stopped.stop_at(9, "~callbacks.average")
    stopped.train()
    assert tiny.record(stopped) == tiny.record(uninterrupted())
    assert json.loads(stopped.texts()[0]["text"])[0] == 3


def change_a_byte(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "name", "problem"),
    [
        (os.remove, "state-00000.safetensors", "is missing"),
        (change_a_byte, "model-00000.safetensors", "has changed"),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(stopped, damage, name, problem):
    damage(stopped.checkpoints.select("6").path / name)
    with stopped.metrics_file.open("a") as file:
        file.write('{"step": 7, "train/lo')
    output = stopped.train().output
    assert f"step-00000006 is damaged: {name} {problem}" in output
    assert "Resuming from step 4" in output
    assert (stopped.checkpoints.path / "unusable-step-00000006-1").is_dir()
    stopped.assert_identical_to(uninterrupted())


def test_with_no_sound_checkpoint_the_run_is_refused_and_nothing_is_lost(stopped):
    change_a_byte(stopped.checkpoints.select("6").path / "state.json")
    (stopped.checkpoints.select("4").path / "manifest.json").unlink()
    before = stopped.contents()
    output = stopped.train(*TWO, "launcher.restarts=1", expect=2).output
    assert "No checkpoint is sound" in output and "Restarting" not in output
    assert "state.json has changed" in output and "manifest.json is missing" in output
    after = stopped.contents()
    kept = [file for file in before if "checkpoints" in file.parts or file.name == "metrics.jsonl"]
    assert all(after[file] == before[file] for file in kept)


def test_a_child_of_any_checkpoint_goes_on_as_its_parent_would(stopped, tmp_path):
    before = stopped.contents()
    child = Subject(tmp_path / "child")
    child.stop_at(7, f"run.parent={stopped.path}:4")
    assert stopped.contents() == before
    shutil.rmtree(stopped.path)  # With a checkpoint of its own, it needs no parent.
    child.train(f"run.parent={stopped.path}:4")
    assert tiny.record(child)[1:] == tiny.record(uninterrupted())[5:]


def test_a_child_takes_new_settings_and_weights_alone(stopped, tmp_path):
    parent = stopped.checkpoints.select("4")
    parent.drop_state()
    child = Subject(tmp_path / "child")
    longer = ["train.seq_len=32", "train.steps=6", "optimizer.lr=1e-12"]
    assert "starts afresh" in child.train(f"run.parent={parent.path}", *longer).output
    assert [row["step"] for row in child.metrics()] == [4, 5, 6]
    for name, tensor in tiny.final_weights(child).items():
        assert (tensor - parent.weights()(name)).abs().max() < 1e-9


@pytest.mark.parametrize(
    ("which", "overrides", "words"),
    [
        (":5", [], "It has: last, best, 4, 6"),
        ("-absent", [], "there is no folder"),
        ("", ["model.width=64"], "another model"),
        ("", ["train.steps=6"], "train.steps=12"),
        (":4", [], "model-00000.safetensors has changed"),
    ],
)
def test_a_parent_that_cannot_serve_is_refused(stopped, tmp_path, which, overrides, words):
    change_a_byte(stopped.checkpoints.select("4").path / "model-00000.safetensors")
    child = Subject(tmp_path / "child")
    assert words in child.train(f"run.parent={stopped.path}{which}", *overrides, expect=2).output
