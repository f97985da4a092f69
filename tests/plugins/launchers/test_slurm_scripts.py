"""What job scripts ask for, and what they do when Slurm's commands misbehave."""

import os
import re
import subprocess

import pytest

from treadle import Config, Job
from treadle_plugins.launchers.slurm import commands
from treadle_tools.api.train import launch


@pytest.fixture
def script(site, monkeypatch):
    """Writes the scripts, and returns the one for training."""
    monkeypatch.setattr(commands, "node_of", lambda _partition: None)

    def write(*overrides):
        config = Config.resolve(site.recipe, [*site.overrides, "launcher=slurm", *overrides])
        assert launch(Job(config, dry_run=True)) == 0
        return site.run.path / "slurm" / "train.sbatch"

    return write


@pytest.mark.parametrize(
    ("gres", "adds_gpus"),
    [("lscratch:100", True), ("gpumem:40g", True), ("null", True), ("'tmp:1,gpu:a100:8'", False)],
)
def test_only_a_gres_of_gpus_replaces_the_request_for_them(script, gres, adds_gpus):
    text = script("launcher.devices=8", f"launcher.sbatch.gres={gres}").read_text()
    assert ("#SBATCH --gpus-per-node=8\n" in text) == adds_gpus


def test_a_container_mounts_all_that_the_run_reads(script, site, tmp_path, monkeypatch):
    corpus = site.overrides[0].partition("=")[2]
    for name in ("hub", "links", "archive"):
        (tmp_path / name).mkdir()
    (real := tmp_path / "archive" / "a.jsonl").write_text('{"text": "wire"}\n' * 99)
    (tmp_path / "links" / "a.jsonl").symlink_to(real)
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub" / "hub"))
    text = script("launcher.image=t.sqsh", f"data.paths=['{corpus}/*.jsonl',links]").read_text()
    mounts = re.search(r"--container-mounts=(\S+)", text)[1].split(",")
    expected = [corpus, real, *(tmp_path / name for name in ("run", "cache", "links", "hub"))]
    assert sorted(mounts) == sorted(f"{path}:{path}" for path in expected)
    assert f"export HF_HOME={tmp_path / 'hub'}\n" in text


@pytest.mark.parametrize(("status", "requeues"), [(138, True), (1, True), (2, False)])
def test_a_busy_controller_does_not_end_the_requeues(script, tmp_path, status, requeues):
    busy_once = '[[ -e $0.busy ]] || { touch "$0.busy"; exit 1; }'
    stand_ins = {
        "srun": f'echo "$@" >"$0.said"; exit {status}',
        "squeue": f"{busy_once}; [[ -n $SQUEUE_STATES ]] || echo RUNNING",
        "scontrol": f'{busy_once}; echo "$@" >"$0.said"',
        "sleep": "",
    }
    (programs := tmp_path / "bin").mkdir()
    for name, body in stand_ins.items():
        (programs / name).write_text(f"#!/bin/bash\n{body}\n")
        (programs / name).chmod(0o755)
    given = {"PATH": f"{programs}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    path = script("launcher.sbatch.cpus-per-gpu=4")
    ended = subprocess.run(["bash", path], env=given | {"SQUEUE_STATES": "PD"}, check=False)
    assert ended.returncode == status
    assert (programs / "scontrol.said").exists() == requeues
    # Without --cpus-per-task from sbatch, srun must not bind the task to one CPU.
    assert (programs / "srun.said").read_text().startswith("--export=ALL ")


def test_a_container_mounts_what_file_urls_name(script, site, tmp_path):
    corpus, remote = site.overrides[0].partition("=")[2], tmp_path / "slow-disk" / "first"
    urls = [f"data.paths=file://{corpus}", f"run.remote=file://{remote}"]
    text = script("launcher.image=t.sqsh", *urls).read_text()
    mounts = re.search(r"--container-mounts=(\S+)", text)[1].split(",")
    assert {f"{corpus}:{corpus}", f"{remote}:{remote}"} <= set(mounts)
    assert remote.is_dir()
