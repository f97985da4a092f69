"""`run.remote` against a real S3 server."""

import json
import shlex
import shutil

import pytest
from tests.benchmarks.remote_soak import soak

import faulty
import forked
import ports
import seaweed
import tiny
from commands_here import treadle
from resuming import Subject, uninterrupted
from treadle import Config

EVERY = "callbacks.checkpoint.every=2"


@pytest.fixture
def run(tmp_path):
    return Subject(tmp_path / "disk" / "run")


@pytest.fixture
def dead_port():
    with ports.reserved() as port:
        yield port


@pytest.fixture(scope="module")
def finished(_server, tmp_path_factory):
    """A run that keeps its best checkpoint and exports, with its URL."""
    run, url = Subject(tmp_path_factory.mktemp("finished") / "run"), "s3://runs/finished"
    settings = [f"run.remote={url}", EVERY, "run.stages=prepare,train,export"]
    run.train(*settings, environment=_server.environment)
    return run, url, settings


def train_here(run, *overrides, expect):
    """For commands that start no rank."""
    return treadle("train", faulty.FILE, f"run.dir={run.path}", *overrides, expect=expect).err


def copy_of(s3, finished, url):
    for name in s3.names(finished[1]):
        s3.files.pipe_file(f"{url}/{name}", s3.files.cat_file(f"{finished[1]}/{name}"))


def test_kills_with_the_disk_wiped_end_bit_identical(s3, url, tmp_path):
    assert soak(tmp_path, s3, url, kills=2, seed=0, ranks=1)["last resumed from"] > 0


def test_a_remote_changes_no_result_and_no_hash(s3, finished):
    run, url, _ = finished
    run.assert_identical_to(uninterrupted())
    assert Config.resolve(tiny.FILE, f"run.remote={url}").dir == Config.resolve(tiny.FILE).dir
    assert s3.steps(url) == run.saved() == [10, 12]
    for name in s3.names(url) - {".mirror.json"}:
        assert s3.files.cat_file(f"{url}/{name}") == (run.path / name).read_bytes(), name
    assert {"export/model.safetensors", "metrics.jsonl", "status.json"} <= s3.names(url)


def test_a_finished_run_is_fetched_and_not_trained_again(s3, finished, run):
    assert "already finished" in train_here(run, *finished[2], expect=0)
    run.assert_identical_to(uninterrupted())
    assert (run.path / "export" / "model.safetensors").exists()


def test_a_stop_is_uploaded_and_a_stale_disk_catches_up(run, tmp_path):
    remote = Subject(tmp_path / "mounted")
    settings = (f"run.remote=file://{remote.path}", "callbacks.checkpoint.keep_last=1")
    run.stop_at(3, *settings)
    assert remote.saved() == [3]
    elsewhere = Subject(tmp_path / "other" / "run")
    assert "Resuming from step 3" in elsewhere.stop_at(7, *settings).output
    assert "Resuming from step 7" in run.train(*settings).output
    remote.assert_identical_to(uninterrupted())
    assert remote.saved() == [12]


def test_a_damaged_upload_yields_to_the_one_before(s3, finished, url, run):
    copy_of(s3, finished, url)
    s3.files.pipe_file(f"{url}/checkpoints/step-00000012/state.json", b"{}")
    output = run.train(f"run.remote={url}", EVERY).output
    assert f"{url}/checkpoints/step-00000012 is damaged: state.json has changed" in output
    assert "Resuming from step 10" in output
    run.assert_identical_to(uninterrupted())
    name = "checkpoints/step-00000012/state.json"
    assert s3.files.cat_file(f"{url}/{name}") == (run.path / name).read_bytes()


def test_a_remote_that_holds_anything_else_is_refused_and_left_alone(s3, finished, url, run):
    theirs = f"run.remote={finished[1]}"
    before = s3.files.find(finished[1], detail=True)
    assert "optimizer.lr: 0.003 there, 0.1 here" in train_here(
        run, theirs, "optimizer.lr=0.1", expect=2
    )
    shutil.copytree(uninterrupted().path, run.path)
    assert "trained apart" in train_here(run, theirs, expect=2)
    assert s3.files.find(finished[1], detail=True) == before
    s3.files.pipe_file(f"{url}/thesis.pdf", b"mine")
    assert "holds thesis.pdf, and is not a run" in train_here(run, f"run.remote={url}", expect=2)


def test_wrong_credentials_are_refused_before_training(s3, url, run, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-secret")
    assert "credentials" in train_here(run, f"run.remote={url}", expect=2)
    assert not run.exists()


def test_training_outlasts_an_outage_but_is_no_success_until_it_is_uploaded(
    s3, url, run, tmp_path, dead_port
):
    remote = f"run.remote={url}"
    run.stop_at(3, remote)
    outage = seaweed.client_environment(dead_port) | {"TREADLE_REMOTE_SECONDS": "0"}
    output = run.train(remote, expect=1, environment=outage).output
    assert "the same command completes the upload" in output
    assert (run.saved()[-1], run.state(), s3.steps(url)) == (12, "failed", [3])

    empty = Subject(tmp_path / "empty" / "run")
    assert "hasn't started" in empty.train(remote, expect=1, environment=outage).output

    train_here(run, remote, expect=0)
    run.assert_identical_to(uninterrupted())
    assert s3.steps(url) == [3, 12]
    assert json.loads(s3.files.cat_file(f"{url}/status.json"))["state"] == "done"


def test_eval_export_and_generate_take_a_remote_run(s3, finished, url, tmp_path):
    run, remote, _ = finished
    for command in (["eval", "--json"], ["generate", "--checkpoint=10", "--prompt=a"]):
        here, there = (treadle(command[0], place, *command[1:]) for place in (run.path, remote))
        assert there.out == here.out
    assert treadle("export", remote, url, "--json").json["path"] == url
    weights = (run.path / "export" / "model.safetensors").read_bytes()
    assert s3.files.cat_file(f"{url}/model.safetensors") == weights

    s3.files.pipe_file(f"{url}/README.md", b"mine")
    treadle("export", remote, url, "--checkpoint=10")
    assert s3.files.cat_file(f"{url}/model.safetensors") != weights
    assert s3.files.cat_file(f"{url}/README.md") == b"mine"
    assert "was not written by" in treadle("export", run.path, remote, expect=2).err
    assert f"no run at {url}" in treadle("eval", url, expect=2).err
    assert (
        f"{remote} has no checkpoint '3'" in treadle("eval", remote, "--checkpoint=3", expect=2).err
    )


def test_the_advice_to_branch_works_from_a_remote_parent(s3, finished, run):
    parent, url, _ = finished
    command = ["train", faulty.FILE, f"run.dir={parent.path}", f"run.remote={url}"]
    advice = shlex.split(parent.config().branching(10))
    assert f"run.parent={url}:10" in advice
    forked.finish(*command, *advice, f"run.dir={run.path}")
    assert tiny.series(run, "train/loss") == tiny.series(parent, "train/loss")[-2:]
    assert s3.steps(f"{url}-2") == [12]


def test_a_mounted_remote_needs_a_whole_path_of_its_own(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "needs three" in train_here(run, "run.remote=file://mnt/first", expect=2)
    for place in (run.path, run.path / "copy", run.path.parent):
        assert "overlaps" in train_here(run, f"run.remote=file://{place}", expect=2)
    assert not run.path.exists() and not (tmp_path / "mnt").exists()


def test_the_url_of_a_checkpoint_is_not_taken_for_a_run(tmp_path):
    (checkpoint := tmp_path / "checkpoints" / "step-00000002").mkdir(parents=True)
    (checkpoint / "manifest.json").write_text("{}")
    said = treadle("export", f"file://{checkpoint}", tmp_path / "out", expect=2).err
    assert "Give the URL that was its run.remote" in said


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_the_advice_for_exporting_a_damaged_checkpoint_works(finished, tmp_path, scheme):
    copy = shutil.copytree(finished[0].path, tmp_path / "copy")
    next(copy.glob("checkpoints/step-00000012/model-*")).write_bytes(b"cut")
    command = ("export", f"{scheme}{copy}", tmp_path / "out")
    assert "give --checkpoint STEP" in treadle(*command, expect=2).err
    treadle(*command, "--checkpoint", "10", expect=0)
