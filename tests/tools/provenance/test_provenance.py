import importlib.metadata
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from commands_here import treadle
from forked import finish
from treadle import Config, Job, Plan, Refused, RunFolder
from treadle.testing import run
from treadle_tools.provenance import lock, manifest

RECIPE = """
import dataclasses
from treadle import Recipe, Schedule, Train, conf
from treadle_plugins.datasets import Text
from treadle_plugins.models import Llama

@dataclasses.dataclass
class Rising(Schedule):
    def factor(self, step, steps):
        return step / steps

recipe = Recipe(
    data=conf(Text)(paths=["corpus.jsonl"], split=(90, 10)),
    tokenizer="bytes",
    model=conf(Llama)(layers=1, width=16, heads=2),
    schedule=conf(Rising)(),
    callbacks={"wandb": None, "progress": None},
    train=Train(steps=8, seq_len=64, global_batch=8, log_every=1),
)
"""


@pytest.fixture
def recipe(tmp_path):
    (file := tmp_path / "project" / "mine.py").parent.mkdir()
    file.write_text(RECIPE)
    lines = (json.dumps({"text": f"{n} squared is {n * n}"}) + "\n" for n in range(150))
    file.with_name("corpus.jsonl").write_text("".join(lines))
    return file


def change_one_byte(recipe):
    corpus = recipe.with_name("corpus.jsonl")
    corpus.write_bytes(corpus.read_bytes().replace(b"77 squared", b"77 squarEd"))


def git(folder, *arguments):
    who = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    return subprocess.check_output(["git", *who, *arguments], cwd=folder, text=True).strip()


def test_replay_from_the_folder_alone_and_after_one_byte_changes(recipe, tmp_path):
    folder = run(recipe, [f"run.cache={tmp_path / 'cache'}"])
    recipe.unlink()
    shutil.rmtree(tmp_path / "cache")
    before = {file: file.read_bytes() for file in tmp_path.glob("runs/**/*") if file.is_file()}
    assert "identical through step 8" in finish("replay", folder.path).output
    assert "identical through step 3" in finish("replay", folder.path, "--steps=3").output

    change_one_byte(recipe)
    output = finish("replay", folder.path, expect=1).output
    assert "the data changed" in output and str(recipe.with_name("corpus.jsonl")) in output
    assert "identical" not in output
    recipe.write_text(RECIPE)
    again = run(recipe, [f"run.dir={tmp_path / 'again'}"])
    pairs = zip(folder.metrics(), again.metrics(), strict=True)
    name = ("train/loss", "val/loss")
    first = next(a["step"] for a, b in pairs if any(a.get(k) != b.get(k) for k in name))
    assert f"first differs at step {first}:" in output
    assert before == {f: f.read_bytes() for f in tmp_path.glob("runs/**/*") if f.is_file()}


def test_replay_names_edited_code_and_refuses_another_run(recipe):
    folder = run(recipe)
    (folder.path / "recipe" / "mine.py").write_text(
        RECIPE.replace("step / steps", "min(step, 4) / steps")
    )
    output = finish("replay", folder.path, expect=1).output
    assert "first differs at step 5" in output and "recipe/mine.py" in output
    assert "run.seed" in treadle("replay", folder.path, "run.seed=1", expect=2).err


def test_the_manifest_has_git_and_resumes_but_no_secret(recipe, monkeypatch, caplog):
    monkeypatch.setenv("SOME_TOKEN", "hush-hush")
    recipe.with_name(".env").write_text("A=1\n")
    git(recipe.parent, "init", "-q")
    git(recipe.parent, "remote", "add", "origin", "https://hush-hush@example.invalid/a")
    git(recipe.parent, "add", ".")
    git(recipe.parent, "commit", "-qm", "First")
    recipe.write_text(RECIPE + "# An edit\n")
    recipe.with_name(".env").write_text("A=hush-hush\n")
    folder = run(recipe)
    found = folder.manifest()
    assert found["git"]["commit"] == git(recipe.parent, "rev-parse", "HEAD")
    assert found["git"]["dirty"] and "+# An edit" in found["git"]["diff"]
    assert found["plugins"]["model"]["version"] == found["versions"]["treadle"]
    assert found["versions"]["torch"] == importlib.metadata.version("torch")
    assert set(found["fingerprints"]) == {"data", "tokenizer"}
    assert "hush-hush" not in json.dumps(found)

    found["attempts"][0]["versions"]["torch"] = "2.0"
    (folder.path / "manifest.json").write_text(json.dumps(found))
    git(recipe.parent, "commit", "-qam", "Second")
    monkeypatch.setattr(manifest.log, "propagate", True)
    manifest.record_attempt(folder, Plan.of(Config.resolve(recipe)), 4)
    assert "torch 2.0 →" in caplog.text
    resumed = folder.manifest()["attempts"][1]
    assert (resumed["step"], resumed["git"]["dirty"]) == (4, False)


def enforce(recipe, *overrides):
    lock.enforce(Job(Config.resolve(recipe, overrides)), str(recipe))


def test_a_lock_survives_a_move_and_operational_changes(recipe, tmp_path):
    with pytest.raises(Refused, match="treadle lock"):
        enforce(recipe)
    assert treadle("lock", recipe).out.strip() == str(recipe.with_suffix(".lock"))
    assert str(tmp_path) not in recipe.with_suffix(".lock").read_text()
    moved = Path(shutil.copytree(recipe.parent, tmp_path / "moved"), "mine.py")
    os.utime(moved.with_name("corpus.jsonl"), (0, 0))
    text = moved.with_suffix(".lock").read_text().replace(": 1.0,", ": 1,")  # As jq may write it.
    moved.with_suffix(".lock").write_text("\ufeff" + text.replace("\n", "\r\n"))  # As on Windows.
    enforce(moved, "launcher.devices=2", "train.micro_batch=1", "+callbacks.profiler=profiler")
    treadle("sweep", moved, "optimizer.lr=1,2", "--locked", "--dry-run")
    ended = treadle("sweep", moved, "optimizer.lr=1,2", "run.seed=1", "--locked", expect=2)
    assert "run.seed: 0 in the lock, 1 now" in ended.err


def test_a_lock_recalls_the_overrides_that_it_was_written_with(recipe):
    treadle("lock", recipe, "run.seed=3")
    enforce(recipe, "run.seed=3")
    with pytest.raises(Refused, match=r"It was locked with: run\.seed=3"):
        enforce(recipe)


def test_a_lock_names_what_no_longer_matches(recipe, monkeypatch, tmp_path):
    from treadle_plugins.models import Llama

    monkeypatch.setattr(Llama, "source_revision", lambda _: "abc")
    treadle("lock", recipe)
    file = recipe.with_suffix(".lock")
    text = file.read_text()
    for section, key, words in [
        ("settings", "optimizer.lr", "optimizer.lr"),  # As when an upgrade changes a default.
        ("packages", "treadle", "the package treadle"),
        ("revisions", "model", "the revision of model"),
    ]:
        stored = json.loads(text)
        stored[section][key] = "other"
        file.write_text(json.dumps(stored))
        with pytest.raises(Refused, match=f'{words}: "other" in the lock'):
            enforce(recipe)
    file.write_text("<<<<<<< HEAD\n" + text)
    with pytest.raises(Refused, match="is damaged"):
        enforce(recipe)
    file.write_text(text)
    change_one_byte(recipe)
    assert "fingerprint of the data" in treadle("train", recipe, "--locked", expect=2).err
    assert not RunFolder(Config.resolve(recipe).dir).exists()
