"""`treadle.check` and `treadle.sweep`. The tests of inference cover the other functions."""

import os
import subprocess
import sys

import pytest

import tiny
import treadle
from commands_here import treadle as command
from manual import ROOT, blocks
from treadle_tools.api.sweep import _sweep_lines


def test_check_returns_mistakes_and_writes_nothing(tmp_path):
    sound = treadle.check(tiny.recipe, {"train.steps": 7}, gpu="h100-80gb")
    assert sound.ok and sound.plan["tokens"] == 7 * 16 * 8
    assert f"{sound}\n".count("7 steps") == 1
    faulty = treadle.check(tiny.FILE, {"model.heads": 5})
    assert not faulty.ok and faulty.errors[0].key.startswith("model")
    printed = command("check", tiny.FILE, "model.heads=5", "--json", expect=2).json
    assert printed["findings"] == faulty.to_dict()["findings"]
    with pytest.raises(treadle.Refused, match="'steps'"):
        treadle.check(tiny.FILE, {"train.stpes": 5})
    assert not any(tmp_path.iterdir())


def test_a_dict_sweeps_what_the_same_words_would():
    given = {
        "optimizer": ["adamw", "muon"],
        "optimizer.lr": "interval(0.1,1)",
        "model.layers": range(1, 3),
        "run.name": "a,b",
    }
    typed = ["optimizer=adamw,muon", "optimizer.lr=interval(0.1,1)", "model.layers=1,2"]
    assert _sweep_lines(given) == [*typed, "run.name='a,b'"]
    betas = {"optimizer.betas": [[0.9, 0.95], [0.9, 0.99]]}
    assert len(treadle.sweep(tiny.recipe, betas, dry_run=True).trials) == 2
    with pytest.raises(treadle.Refused, match="'random'"):
        treadle.sweep(tiny.recipe, betas, method="randm")


def test_the_manuals_script_runs_on_a_recipe_and_a_callback_of_its_own(tmp_path):
    (script,) = [block.text for block in blocks(ROOT / "docs/python.md") if block.title]
    (tmp_path / "experiment.py").write_text(
        "import tiny, treadle\n"
        "class Mark(treadle.Callback):\n"
        "    def on_end(self, ctx): (ctx.folder.path / 'mark').touch()\n"
        "mine = tiny.recipe.replace(callbacks={'mark': Mark, 'wandb': None})\n"
        + script.replace('"quickstart"', "mine")
    )
    ended = subprocess.run(
        [sys.executable, "experiment.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests/support")},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("0 error(s)") == 1
    assert len(list(tmp_path.glob("runs/*/mark"))) == 2
    assert (tmp_path / "exported/model.safetensors").is_file()
