"""Chains that run, against an uninterrupted one and against the commands that they stand for."""

import json
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import forked
import hf_models
import tiny
import tiny_chain
import treadle
from clusters import needs_slurm, until
from commands_here import treadle as command
from tiny_chain import FILE, STEPS
from treadle import RunFolder

RESULTS = ["mean/model.safetensors", "measure/results.json", "ship/model.gguf"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    home = tmp_path_factory.mktemp("chain")
    inputs = tiny_chain.write_inputs(home)
    done = forked.finish("train", FILE, *inputs, f"run.dir={home / 'whole'}")
    return SimpleNamespace(folder=home / "whole", inputs=inputs, output=done.output)


@pytest.fixture
def copy(whole, tmp_path):
    """A finished chain that has moved, and the arguments that name it."""
    folder = shutil.copytree(whole.folder, tmp_path / "moved", symlinks=True)
    return SimpleNamespace(folder=folder, arguments=[FILE, *whole.inputs, f"run.dir={folder}"])


def assert_identical(ours, theirs):
    for name in ("first", "second", "tune"):
        one, other = RunFolder(ours / name), RunFolder(theirs / name)
        assert tiny.record(one) == tiny.record(other)
        expected = tiny.final_weights(other)
        assert all(tensor.equal(expected[key]) for key, tensor in tiny.final_weights(one).items())
    for file in RESULTS:
        assert (ours / file).read_bytes() == (theirs / file).read_bytes(), file


def done_steps(*arguments):
    steps = treadle.check(arguments[0], arguments[1:]).plan["chain"]
    return [name for name, step in steps.items() if step["done"]]


def test_killed_in_each_step_it_ends_bit_identical(whole, tmp_path):
    arguments = [FILE, *whole.inputs, f"run.dir={tmp_path / 'killed'}"]
    for index, step in enumerate(STEPS):
        killing = {"environment": {"KILL_IN": step}, "before": tiny_chain.arm}
        forked.finish("train", *arguments, expect=-signal.SIGKILL, **killing)
        assert done_steps(*arguments) == STEPS[:index]
    forked.finish("train", *arguments)
    assert_identical(tmp_path / "killed", whole.folder)
    assert not list(tmp_path.glob("killed/*/unfinished"))


def test_steps_give_what_their_commands_give(whole, tmp_path):
    first, second, tune = (whole.folder / name for name in ("first", "second", "tune"))
    command("merge", first, second, "--weights", "1,3", "--out", tmp_path / "mean")
    merged = hf_models.stored_tensors(whole.folder / "mean")
    assert all(t.equal(merged[k]) for k, t in hf_models.stored_tensors(tmp_path / "mean").items())
    for step, start in ((second, first), (tune, whole.folder / "mean")):
        text = whole.inputs[0].removeprefix("text=")
        reading = ["data=text", f"data.paths={text}", "data.split=80,20", "train.seq_len=96"]
        began = treadle.evaluate(step, reading, checkpoint="start")
        expected = treadle.evaluate(start, reading, data=text)
        assert began.loss == pytest.approx(expected.loss, rel=1e-6)
    measured = json.loads((whole.folder / "measure/results.json").read_text())["held_out"]
    for name, run in (("first", first), ("tune", tune)):
        assert measured[name][name] == treadle.evaluate(run, split="test").bits_per_byte
    assert f"{measured['tune']['tune']:.4f}" in whole.output
    assert len(command("runs", whole.folder, "--json").json) == 3
    assert f"{whole.folder}/tune" in command("chat", whole.folder, expect=2).err


def test_an_evaluation_scores_tasks_and_is_redone_when_one_is_edited(copy, tmp_path):
    rows = [{"context": "a", "choices": ["b", "cd"], "answer": index % 2} for index in range(3)]
    (quiz := tmp_path / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [*copy.arguments, f"measure.tasks={quiz}", "measure.task.limit=2"]
    assert "quiz" in command("train", *arguments).out
    models = {name: copy.folder / name for name in ("first", "tune")}
    expected = treadle.evaluate(models, ["task.limit=2"], task=quiz).to_dict()["models"]
    assert json.loads((copy.folder / "measure/results.json").read_text())["models"] == expected
    assert done_steps(*arguments) == STEPS
    quiz.write_text(json.dumps(rows[0]))
    assert "measure" not in done_steps(*arguments)


def test_a_change_redoes_only_that_step_and_what_uses_it(copy):
    assert done_steps(*copy.arguments, "train.log_every=2", "launcher.restarts=1") == STEPS
    assert done_steps(*copy.arguments, "second.optimizer.lr=1e-3") == STEPS[:1]
    assert done_steps(*copy.arguments, "mean.weights=1,1") == STEPS[:2]
    assert done_steps(*copy.arguments, "tune.run.name=again") == STEPS[:3]
    assert done_steps(*copy.arguments, "measure.held_out=tune") == [*STEPS[:4], "ship"]
    assert done_steps(*copy.arguments, "optimizer.lr=1e-3") == []

    before = {file: file.stat().st_mtime_ns for file in copy.folder.glob("*-*/**/*.*")}
    old = (copy.folder / "ship").resolve()
    command("train", *copy.arguments, "ship.dtype=q8_0")
    assert {file: file.stat().st_mtime_ns for file in before} == before
    assert (copy.folder / "ship/model.gguf").stat().st_size < (old / "model.gguf").stat().st_size
    command("train", *copy.arguments)
    assert (copy.folder / "ship").resolve() == old


def test_a_failed_step_keeps_the_earlier_ones(copy):
    failed = forked.finish("train", *copy.arguments, "tune.optimizer.lr=1e30", expect=1)
    assert "The step tune did not finish" in failed.output
    assert done_steps(*copy.arguments, "tune.optimizer.lr=1e30") == STEPS[:3]


def test_what_followed_a_deleted_run_is_not_taken_for_done(copy):
    shutil.rmtree((copy.folder / "first").resolve())
    refused = command("train", *copy.arguments, expect=2).err
    assert f"to redo this step too, delete {(copy.folder / 'second').resolve()}" in refused


def test_a_bad_row_of_a_late_step_stops_the_first(whole, tmp_path):
    good = Path(whole.inputs[1].removeprefix("chats=")).read_text()
    (bad := tmp_path / "bad.jsonl").write_text(good * 20 + '{"messages": []}\n')
    folder = tmp_path / "chain"
    refused = command("train", FILE, whole.inputs[0], f"chats={bad}", f"run.dir={folder}", expect=2)
    assert "bad.jsonl" in refused.err and "1201" in refused.err.replace(",", "")
    assert "tune.data.skip_bad=true" in refused.err
    assert not folder.exists()


def test_a_lock_covers_every_step(whole, tmp_path):
    recipe = shutil.copy(FILE, tmp_path / "mine.py")
    arguments = [recipe, *tiny_chain.write_inputs(tmp_path)]
    command("lock", *arguments)
    command("check", *arguments, "--locked", "launcher.restarts=3")
    refused = command("train", *arguments, "--locked", "mean.scale=2", "tune.run.seed=5", expect=2)
    assert "mean.scale: 1.0 in the lock, 2.0 now" in refused.err
    assert "tune.run.seed: 0 in the lock, 5 now" in refused.err
    with (tmp_path / "chats.jsonl").open("a") as file:
        file.write('{"prompt": "a", "reply": "b"}\n')
    assert "the data of tune" in command("check", *arguments, "--locked", expect=2).err


def queue():
    listed = subprocess.run(["squeue", "--noheader", "--format=%i"], capture_output=True, text=True)
    return set(listed.stdout.split())


def jobs_of(folder):
    files = [*folder.glob("*-*/slurm/jobs.json"), *folder.glob("*-*/job/slurm/jobs.json")]
    return {job["id"] for file in files for job in json.loads(file.read_text())["jobs"]}


@needs_slurm
@pytest.mark.timeout(1500)
def test_under_slurm_it_is_queued_whole_and_matches_the_local_one(whole, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(FILE).parent))
    folder = tmp_path / "queued"
    slurm = ["launcher=slurm", "launcher.gpu=cpu", "launcher.prepare_shards=1"]
    arguments = [
        FILE,
        *whole.inputs,
        f"run.dir={folder}",
        *slurm,
        "+launcher.sbatch.cpus-per-task=1",
    ]
    try:
        command("train", *arguments, "first.launcher.sbatch.hold=true")
        held = jobs_of(folder)
        assert len(held) == 9 and held <= queue()
        command("train", *arguments)
        assert jobs_of(folder) == held
        command("cancel", folder)
        until(lambda: not held & queue())

        command("train", *arguments)
        until(lambda: not jobs_of(folder) & queue(), 1400)
    finally:
        command("cancel", folder)
    logs = "".join(file.read_text() for file in folder.glob("*-*/*/slurm-*.log"))
    assert done_steps(*arguments) == STEPS, logs
    assert_identical(folder, whole.folder)
