"""Work that a release left unfinished goes on: its runs, sweeps, lock files and job scripts."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clusters import needs_slurm
from commands_here import treadle
from manual import ROOT
from treadle import Config, Job, RunFolder, stage
from treadle.testing import run, spawn

STORED = Path(__file__).with_name("release-20bb356")
EXPECTED = json.loads((STORED / "expected.json").read_text())
PLACES = ["run.root=runs", "run.cache=cache"]


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    """A copy, as the working directory. It has no cache, so the data is prepared afresh."""
    place = shutil.copytree(STORED, tmp_path / "stored")
    for file in place.rglob("*"):
        if file.suffix in (".json", ".yaml", ".sbatch") and "checkpoints" not in file.parts:
            text = file.read_text().replace("/stored-run", str(place))
            file.write_text(text.replace("/python/bin/python", sys.executable))
    monkeypatch.chdir(place)
    return place


def last_loss(folder):
    return folder.metrics()[-1]["val/loss"]


@pytest.mark.parametrize("recipe", EXPECTED["recipes"])
def test_a_built_in_recipe_keeps_its_hash(recipe):
    config = Config.resolve(recipe, ["data.paths=corpus.jsonl"])
    assert config.dir.name == EXPECTED["recipes"][recipe]


def test_a_run_with_functions_and_classes_as_settings_is_found_and_resumed():
    folder = run("recipe.py", PLACES)
    assert folder.path.name == EXPECTED["run"]
    assert folder.manifest()["attempts"][-1]["step"] == 3
    assert last_loss(folder) == pytest.approx(EXPECTED["val/loss"], rel=1e-4)


def test_the_lock_file_admits_its_recipe_and_no_other():
    treadle("prepare", "recipe.py", "--locked", *PLACES)
    refused = treadle("prepare", "recipe.py", "--locked", "train.steps=7", *PLACES, expect=2)
    assert "train.steps: 6 in the lock, 7 now" in refused.err


def test_the_pruned_sweep_runs_only_its_stopped_trial(place):
    [sweep] = place.glob("runs/*-sweep-*")
    trials = [RunFolder(file.parent) for file in sweep.glob("*/manifest.json")]
    assert all(trial.config().build("callbacks")["prune"].peers == 2 for trial in trials)
    spawn(int, 1)  # A process has one fork server, and the other tests need this one.
    axes = ["optimizer.lr=4e-2,5e-2,1e-6,6e-2", "--prune", "--parallel=1"]
    found = treadle("sweep", "recipe.py", *axes, *PLACES, "--json").json
    assert found["sweep"] == str(sweep)
    assert sorted(len(trial.manifest()["attempts"]) for trial in trials) == [1, 1, 1, 2]
    for got, then in zip(found["trials"], EXPECTED["trials"], strict=True):
        assert (got["settings"], got["state"]) == (then["settings"], then["state"])
        assert got["value"] == pytest.approx(then["value"], rel=1e-4)


def test_the_queued_replay_trains_to_its_step(place):
    folder = RunFolder(place / "runs/.replay-queued")
    job = Job(folder.config())
    job.prepare()
    job.record()
    assert spawn(stage.main, 1, ["train", str(folder.path)]) == [0]
    # Another processor rounds otherwise, which ends a replay at its first step.
    assert folder.status()["message"].startswith("The replay ")
    original = RunFolder(place / "runs" / EXPECTED["run"]).metrics()
    assert folder.metrics()[0]["val/loss"] == pytest.approx(original[0]["val/loss"], rel=1e-4)


@needs_slurm
def test_the_queued_job_scripts_train_evaluate_and_export(place):
    [folder] = [RunFolder(file.parents[1]) for file in place.glob("runs/*/slurm/eval.sbatch")]
    folder.logs.mkdir()
    for name in ("prepare", "train", "eval", "export"):
        script = folder.path / f"slurm/{name}.sbatch"
        subprocess.run(["sbatch", "--wait", script], check=True)
    assert folder.status()["stages"] == ["train", "eval", "export"]
    assert last_loss(folder) == pytest.approx(EXPECTED["queued val/loss"], rel=1e-4)
    assert (folder.path / "export/config.json").exists()


def test_the_example_package_is_as_it_was_released():
    """tests/docs runs the kit on it, which then stands for other people's plugins."""
    sources = sorted((ROOT / "docs/examples/treadle-moe/src").rglob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    assert digest[:16] == "87a1140f1ae1ea5d"
