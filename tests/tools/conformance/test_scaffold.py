"""For each kind: `new`, `pip install`, `plugins test` and a run, without an edit."""

import json
import subprocess
import sys

import pytest

from treadle import Refused, RunFolder
from treadle.cli import main
from treadle.config import registry
from treadle_tools.scaffold import write_package
from warm_shell import shell

NOT_APPLICABLE = {
    "dataset": ["deals as it opens"],
    "model": ["matches one process under pp", "matches one process under ep"],
}


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scaffold")
    lines = [f"treadle plugins new my-{kind} --kind {kind}" for kind in registry.KINDS]
    shell().must("\n".join([*lines, "pip install ./my-*"]), folder, folder / "site")
    return folder


@pytest.fixture
def installed(projects, monkeypatch):
    monkeypatch.syspath_prepend(projects / "site")
    monkeypatch.setenv("PYTHONPATH", str(projects / "site"))
    registry.forget()
    yield projects
    registry.forget()


@pytest.mark.parametrize("kind", registry.KINDS)
def test_a_new_package_passes_the_kit_and_trains(kind, installed, tmp_path, capsys):
    # The recipe's own run follows, so the kit needn't try it too.
    with pytest.raises(SystemExit) as end:
        main(["plugins", "test", f"my-{kind}", "--only", kind, "--json"])
    [report] = json.loads(capsys.readouterr().out)
    others = {r["check"]: r["outcome"] for r in report["results"] if r["outcome"] != "passed"}
    assert others == dict.fromkeys(NOT_APPLICABLE.get(kind, []), "skipped")
    assert end.value.code == 0

    command = f"treadle train my_{kind} train.steps=8 train.eval_tokens=256 run.dir=run"
    shell().must(command, tmp_path, installed / "site")
    run = RunFolder(tmp_path / "run")
    losses = [row["val/loss"] for row in run.metrics() if "val/loss" in row]
    assert run.state() == "done" and losses[-1] < losses[0]
    if kind == "stage":
        assert run.status()["stages"] == ["train", "my_stage"]
        assert json.loads((run.path / "my_stage.json").read_text())["norm.weight"] > 0
    elif kind == "command":
        printed = shell().must("treadle my_command run", tmp_path, installed / "site")
        assert f"{min(losses):.4f} at step 8" in printed
    elif kind != "recipe":
        assert f"my-{kind}:my_{kind}" in (run.path / "config.yaml").read_text()


def test_new_packages_are_tidy(projects):
    packages = [str(path) for path in projects.glob("my-*")]
    for check in (["check", "--select=E,F,W,B,UP"], ["format", "--diff"]):
        command = [sys.executable, "-m", "ruff", *check, "--isolated", "--line-length=100"]
        done = subprocess.run([*command, "--no-cache", *packages], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
    assert len(list(projects.glob("site/my_*/py.typed"))) == len(registry.KINDS)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("../up", "model", "can't name a package"),
        ("3d", "model", "can't name a package"),
        ("class", "model", "can't name a package"),
        ("a\n", "model", "can't name a package"),
        ("llama", "model", "already has a model called 'llama'"),
        ("random", "dataset", "already a Python module"),
        ("fine", "modle", "Did you mean 'model'"),
    ],
)
def test_a_bad_name_is_refused(name, kind, message, tmp_path):
    with pytest.raises(Refused, match=message):
        write_package(name, kind, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(Refused, match="already exists"):
        write_package("fine", "model", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_class_name_never_hides_an_import(tmp_path):
    write_package("finding", "model", tmp_path)
    assert "class MyFinding(Model)" in (tmp_path / "src/finding/model.py").read_text()
