"""What may never reach a checkpoint, and what a failed save leaves."""

import errno
import json
import shutil
import subprocess

import pytest

import tiny
from faulty import fault, witnessed
from resuming import TWO, Subject, uninterrupted

SAVING = ["callbacks.checkpoint.every=2", "callbacks.checkpoint.keep_last=null"]


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "run")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("can't mount a tmpfs here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def assert_only_whole_checkpoints(run, steps):
    assert run.saved() == steps
    assert len(list(run.checkpoints.path.iterdir())) == len(steps)
    for checkpoint in run.checkpoints.list():
        checkpoint.verify()


def fill(disk, leaving):
    with (disk / "ballast").open("wb", buffering=0) as file:
        with pytest.raises(OSError) as full:
            while True:
                file.write(bytes(4096))
        assert full.value.errno == errno.ENOSPC
        file.truncate(file.tell() - leaving)


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_full_disk_fails_the_run_and_leaves_earlier_checkpoints_whole(small_disk, room):
    run = Subject(small_disk / "run")
    with run.start(*TWO, *SAVING, *fault("pause", 5)) as command:
        command.until(run.has_struck)
        fill(small_disk, leaving=room)
        (small_disk / "go").touch()
        assert command.wait() == 1
    assert "No space left on device" in command.output
    assert "the same command resumes" in command.last_line
    assert "Traceback" not in command.output
    assert_only_whole_checkpoints(run, [2, 4])
    (small_disk / "ballast").unlink()
    run.train(*TWO)
    run.assert_identical_to(uninterrupted(*TWO))


def test_a_save_that_fails_on_one_rank_fails_the_run(run):
    command = run.train(*TWO, *SAVING, *fault("limit_files", 5, rank=1), expect=1)
    assert "Saving step 6 failed" in command.last_line
    assert "File too large (rank 1)" in command.last_line
    assert_only_whole_checkpoints(run, [2, 4])


def test_a_slow_save_holds_its_own_step_while_training_goes_on(run):
    slow = fault("hold_the_save", 3)
    with run.start(*slow, "callbacks.checkpoint.every=4", "callbacks.checkpoint.keep_last=3") as c:
        c.until(lambda: any(row["step"] == 8 for row in run.metrics()))
        assert run.saved() == []
        assert run.metrics()[-1]["step"] == 8  # One save at a time.
        (run.path.parent / "go").touch()
        assert c.wait() == 0
    for step in ("8", "12"):
        run.checkpoints.select(step).delete()
    (run.path / "status.json").unlink()
    assert "Resuming from step 4" in run.train().output
    run.assert_identical_to(uninterrupted())


@pytest.mark.parametrize(
    ("action", "settings"),
    [
        ("spoil_loss", ("launcher.devices=2", "strategy=ddp")),
        ("spoil_gradient", TWO),
        ("spoil_gradient", ("optimizer=muon",)),
        ("spoil_loss", ("optimizer=lean_adamw",)),
    ],
)
def test_a_non_finite_step_reaches_neither_the_weights_nor_a_checkpoint(run, action, settings):
    """Step 5 is spoiled on one rank, and nothing reads from the device until the save at step 8."""
    unread = ["train.log_every=100", "train.eval_every=0", "callbacks.checkpoint.every=4"]
    spoil = fault(action, 4, rank=int("launcher.devices=2" in settings))
    command = run.train(*settings, *unread, *spoil, "callbacks.witness.on=true", expect=1)
    assert "at step 5 is not finite" in command.last_line
    weights = {(e["rank"], e["step"]): e["weights"] for e in witnessed(run, "weights")}
    for rank in {rank for rank, _ in weights}:
        assert weights[rank, 3] != weights[rank, 4]
        assert [weights[rank, step] for step in (5, 6, 7, 8)] == [weights[rank, 4]] * 4
    assert_only_whole_checkpoints(run, [4])
    assert all(tensor.isfinite().all() for tensor in tiny.final_weights(run).values())
    json.dumps(run.metrics(), allow_nan=False)


def test_a_non_finite_weight_is_not_saved(run):
    command = run.train(*TWO, *SAVING, *fault("spoil_weight", 6, rank=1), expect=1)
    assert "A weight after step 6 is not finite" in command.last_line
    assert_only_whole_checkpoints(run, [2, 4])


@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        ("keep_an_object", 2, "callbacks/fault/kept: a checkpoint can't hold a value of"),
        ("keep_a_stray_shard", 2, "isn't laid out like a weight called 'stray'"),
        ("keep_a_shard_alone", 1, "Shards don't add up"),
    ],
)
def test_state_that_could_not_be_loaded_is_not_saved(run, action, status, words):
    assert words in run.train(*TWO, *SAVING, *fault(action, 0), expect=status).last_line
    assert run.saved() == []
