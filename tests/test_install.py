"""The built distribution, away from the checkout."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import lowest_versions

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quickstart_trains_from_an_installed_copy(tmp_path, source):
    def pip(*arguments):
        options = ["--quiet", "--no-deps", "--no-build-isolation"]
        subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)

    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+file://{ROOT}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    pip("install", requirement, "--target", site)
    short = ["train.steps=2", "train.eval_tokens=64", "data.include=a*.py"]
    result = subprocess.run(
        [site / "bin/treadle", "train", "quickstart", *short],
        env=os.environ | {"PYTHONPATH": str(site)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "sample at step 2" in result.stderr
    (config,) = tmp_path.glob("runs/*/config.yaml")
    assert f"{site}/treadle_recipes/quickstart.py" in config.read_text()

    (installed,) = importlib.metadata.distributions(name="treadle", path=[str(site)])
    plain_linux = {"sys_platform": "linux", "platform_machine": "x86_64", "extra": ""}
    needs = map(Requirement, installed.requires)
    assert "fastokens" in [r.name for r in needs if not r.marker or r.marker.evaluate(plain_linux)]


def test_every_dependency_states_its_lowest_version():
    assert {"typer==0.19", "torch==2.11"} <= set(lowest_versions.pins())
