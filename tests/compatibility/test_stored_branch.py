"""A branch that a release began goes on by that release's rules, and a new one by today's."""

import json
import shutil
from pathlib import Path

import pytest

import tiny
from treadle import Config, Job, RunFolder
from treadle.testing import run
from treadle_tools.phases.reading import Reading
from treadle_tools.provenance.replay import _config

STORED = Path(__file__).with_name("branch-20bb356")
EXPECTED = json.loads((STORED / "expected.json").read_text())
CHILD = ["run.dir=runs/child", "run.cache=cache", "run.parent=runs/parent"]
CHILD += ["data.weights.a=1", "train.global_batch=8", "train.tokens=1024"]


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    place = shutil.copytree(STORED, tmp_path / "stored")
    for file in place.rglob("*"):
        if file.suffix in (".json", ".yaml") and "checkpoints" not in file.parts:
            file.write_text(file.read_text().replace("/stored-run", str(place)))
    monkeypatch.chdir(place)
    return place


@pytest.mark.parametrize("lost", ["runs/parent", "runs/child/checkpoints"])
def test_it_resumes_as_it_began_without_its_parent_or_without_a_checkpoint(lost):
    shutil.rmtree(lost)
    assert run("recipe.py", [*CHILD, "callbacks.stopper.step=7"]).state() == "stopped"
    rows = tiny.record(run("recipe.py", CHILD))
    assert rows == [pytest.approx(row, rel=1e-4) for row in EXPECTED]
    assert rows[-1]["train/tokens"] == 768


def test_its_replay_keeps_its_rules(place):
    config = _config(RunFolder(place / "runs/child"), place / "runs/.replay", 6, [])
    assert Job(config).plan.steps == 8


def test_a_new_branch_of_its_parent_goes_on_in_each_source_and_has_its_tokens():
    parent, child = (
        Job(Config.resolve("recipe.py", overrides))
        for overrides in (["run.cache=cache"], [*CHILD, "run.dir=runs/new"])
    )
    parent.prepare_data()
    child.prepare_data()
    assert (child.plan.steps, child.plan.tokens_at(10)) == (10, 1024)
    sources, reading = parent.plan.samples("train").sources(), Reading(child.plan)
    samples = [reading[index] for index in reading.indices(5)]
    for name, taken in {"a": 12, "b": 4}.items():
        ours = [sample.tokens.tolist() for sample in samples if sample.source == name]
        assert ours == [sources[name][taken + n].tokens.tolist() for n in range(4)]
