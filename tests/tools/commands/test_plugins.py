"""`treadle plugins`, and what a broken or clashing package can and can't affect."""

import json
import os
import subprocess
import sys

import pytest

import tiny
from warm_shell import shell

FILES = {
    "bad_import.py": "import os\nopen(os.environ['TOUCHED'], 'w')\nimport no_such_module\n",
    "bad_exit.py": "raise SystemExit(0)\n",
    "bad_parts.py": '''
from dataclasses import dataclass
from treadle import Callback, Schedule

class Misspelt(Callback):
    def on_step_ned(self, ctx): ...

class Future(Schedule):
    api_version = 999
    def factor(self, step, steps): return 1.0

@dataclass(kw_only=True)
class Negative(Schedule):
    """Goes [bold]below[/bold] zero."""

    rate: float
    """What every step gets."""

    def factor(self, step, steps): return self.rate

class Flat(Schedule):
    def factor(self, step, steps): return 1.0

def trials(folder):
    from treadle import conf
    from treadle.testing import Trial
    return [Trial(conf(Flat)())]
''',
    "bad_pack-1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: Bad_Pack\nVersion: 1.2\n",
    "bad_pack-1.2.dist-info/entry_points.txt": """
[treadle.models]
absent = bad_import:Model
llama = bad_import:Model
a_malformed = not a target!
[treadle.datasets]
exits = bad_exit:Data
[treadle.callbacks]
misspelt = bad_parts:Misspelt
[treadle.schedules]
future = bad_parts:Future
negative = bad_parts:Negative
[treadle.schedule]
flat = bad_parts:Flat
[treadle.trials]
trials = bad_parts:trials
[treadle.defaults]
slots = bad_import:slots
""",
}


@pytest.fixture
def treadle(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)
    monkeypatch.setenv("TOUCHED", str(tmp_path / "touched"))
    return lambda line: shell().run(f"treadle {line}", tmp_path, tmp_path / "site")


@pytest.mark.parametrize("command", ["--help", "plugins"])
def test_neither_torch_nor_a_plugin_is_imported(command, treadle, tmp_path):
    done = subprocess.run(
        [sys.executable, "-v", "-m", "treadle", command],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=True,
    )
    lines = [line for line in done.stderr.splitlines() if line.startswith("import '")]
    imported = {line.split("'")[1] for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "treadle_recipes", "bad_parts"}
    # The list of commands reads the help of `merge` from its module.
    of_merge = {"treadle_plugins.formats", "treadle_plugins.formats.merge_command"}
    assert {name for name in imported if name.startswith("treadle_plugins.")} <= of_merge
    assert not (tmp_path / "touched").exists()


def test_the_list_has_kind_package_and_version(treadle, tmp_path):
    (damaged := tmp_path / "site/damaged-1.dist-info").mkdir()
    (damaged / "entry_points.txt").write_text("[treadle.models]\nno equals sign\n")
    rows = json.loads(treadle("plugins --json").stdout)
    assert {"kind": "model", "name": "absent", "package": "bad-pack", "version": "1.2"} in rows
    assert "For that of bad-pack, write bad-pack:llama." in treadle("plugins").stdout


def test_an_entry_point_in_a_misspelt_group_is_pointed_out(treadle):
    for line in ("plugins", f"check {tiny.FILE} schedule=flat"):
        assert "Did you mean 'treadle.schedules'" in treadle(line).stdout
    assert "Flat has a trial but wasn't" in treadle("plugins test bad-pack --only future").stdout


def test_quickstart_is_unaffected_by_a_broken_package(treadle, tmp_path):
    done = treadle("train quickstart train.steps=2 train.eval_tokens=64")
    assert done.returncode == 0, done.stdout
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model=absent", ["bad-pack 1.2", "no_such_module"]),
        ("model=a_malformed", ["bad-pack 1.2"]),
        ("data=exits", ["bad-pack 1.2", "SystemExit"]),
        ("schedule=future", ["bad-pack 1.2", "999"]),
        ("+callbacks.mine=misspelt", ["bad-pack 1.2", "Did you mean 'on_step_end'"]),
        ("model=llama", ["bad-pack:llama or treadle:llama"]),
    ],
)
def test_selecting_a_broken_plugin_names_its_package(override, words, treadle):
    done = treadle(f"train {tiny.FILE} {override}")
    assert done.returncode == 2 and "Traceback" not in done.stdout
    assert all(word in done.stdout for word in words), done.stdout


def test_a_qualified_name_settles_a_clash(treadle):
    assert treadle(f"show {tiny.FILE} model=treadle:llama").returncode == 0


def test_show_gives_settings_types_defaults_and_docs(treadle):
    shown = treadle("plugins show negative").stdout
    assert "Goes [bold]below[/bold] zero.\n\nrate: float (required)\n    What every step" in shown
    [muon] = json.loads(treadle("plugins show optimizer/muon --json").stdout)
    betas = next(setting for setting in muon["settings"] if setting["name"] == "betas")
    assert betas["default"] == [0.9, 0.95] and "each step keeps" in betas["doc"]  # Inherited.
    assert [d["kind"] for d in json.loads(treadle("plugins show hf --json").stdout)] == [
        "tokenizer",
        "model",
    ]
    assert "Did you mean 'cosine'" in treadle("plugins show cosin").stdout


def test_testing_a_broken_package_fails_and_says_why(treadle):
    done = treadle("plugins test bad_pack --only absent --only negative")
    assert done.returncode == 1
    assert "failed  loads: The model 'absent' of the package bad-pack 1.2" in done.stdout
    assert "schedule.rate is required" in done.stdout and "Add a Trial" in done.stdout
    assert treadle("plugins test bad_pak").returncode == 2
