"""Ranks' processes start while the launcher still checks, and do nothing until it is done."""

import signal
import subprocess
import sys

import psutil
import pytest

import forked
import tiny
import treadle
from treadle import Job, Refused
from treadle.config.resolved import Config
from treadle_plugins.launchers import processes, standby


def test_the_process_that_waited_is_the_rank_and_trains_as_any_other(tmp_path, monkeypatch):
    waiting, prepare = [], Job.prepare

    def watched(job):
        waiting.extend(process for process, _ in standby._waiting.values())
        assert not job.folder.path.exists()
        prepare(job)

    monkeypatch.setattr(Job, "prepare", watched)
    early = treadle.train(tiny.FILE, ["train.steps=2", f"run.dir={tmp_path / 'early'}"])
    assert [process.returncode for process in waiting] == [0]
    forked.finish("train", tiny.FILE, "train.steps=2", f"run.dir={tmp_path / 'late'}")
    late = treadle.RunFolder(tmp_path / "late")
    assert early.metrics()[-1]["val/loss"] == late.metrics()[-1]["val/loss"]


def test_a_refusal_leaves_no_process_and_no_folder(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(Refused, match="this machine"):
        treadle.train(tiny.FILE, ["launcher.nodes=2", f"run.dir={tmp_path / 'run'}"])
    assert set(psutil.Process().children()) <= before
    assert not (tmp_path / "run").exists()


def test_one_that_died_while_it_waited_is_not_used():
    job = Job(Config.resolve(tiny.FILE))
    with processes.start_early(job, 1):
        [(process, environment)] = standby._waiting.values()
        process.kill()
        process.wait()
        assert standby.release(job.command("train"), environment) is None


@pytest.mark.parametrize(
    ("present", "listed", "count"),
    [(0, None, 0), (0, "0,1", 0), (4, None, 4), (4, "2,3", 2), (4, "", 0), (4, "-1", 0)],
)
def test_gpus_are_counted_without_torch(tmp_path, monkeypatch, present, listed, count):
    for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{n}" for n in range(present))):
        (tmp_path / name).touch()
    monkeypatch.setattr(standby, "_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert standby.likely_gpus() == count


def test_those_of_a_wrong_guess_are_gone_once_the_ranks_start(tmp_path, monkeypatch):
    waiting, ended, wait = [], [], processes._wait

    def watched(children, *rest):
        ended.extend(process.returncode for process in waiting)
        return wait(children, *rest)

    job = Job(Config.resolve(tiny.FILE, ["train.steps=2", f"run.dir={tmp_path / 'run'}"]))
    monkeypatch.setattr(processes, "_wait", watched)
    with processes.start_early(job, 2):
        waiting.extend(process for process, _ in standby._waiting.values())
        assert job.plan.launcher.launch(job) == 0
    assert ended == [-signal.SIGKILL] * 2 and job.folder.state() == "done"


IMPORTS = """
import sys
from treadle import Job
from treadle.config.resolved import Config
from treadle_tools.starting.fabric import import_fabric
job = Job(Config.resolve("quickstart"))
with job.plan.launcher.expecting(job):
    assert "torch" not in sys.modules
job.check()
assert "torch._dynamo" not in sys.modules
import_fabric()
import pickle
pickle.whichmodule(object(), "float32")  # As for a dtype, in the key of torch's compile cache.
assert not {"lightning.pytorch", "torchmetrics", "transformers"} & sys.modules.keys()
import lightning, torchmetrics
assert lightning.Trainer.__name__ == "Trainer" and torchmetrics.Accuracy
"""


def test_slow_imports_are_put_off_but_work_when_a_plugin_wants_them():
    subprocess.run([sys.executable, "-c", IMPORTS], check=True)
