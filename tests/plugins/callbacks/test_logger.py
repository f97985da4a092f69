"""The `logger` callback with Lightning's own loggers, and with ones that misbehave."""

import csv
import os
import shlex
import shutil
import signal
import threading

import pytest
import yaml
from lightning.fabric.loggers import Logger

import tiny
from commands_here import treadle
from treadle import Callback, Config, Refused, RunFolder, check
from treadle.testing import run

LOGGERS = "lightning.pytorch.loggers"


def logger(name, target, **settings):
    spelled = "".join(f", {key}: '{value}'" for key, value in settings.items())
    return [f"+callbacks.{name}=logger", f"callbacks.{name}.logger={{_target_: {target}{spelled}}}"]


class Broken(Logger):
    name = version = "broken"

    def __init__(self, where: str):
        self.where = where
        self._misbehave("constructor")

    def log_hyperparams(self, params):
        self._misbehave("config")

    def log_metrics(self, metrics, step=None):
        self._misbehave("metrics")

    def _misbehave(self, where):
        if self.where == "stall":
            threading.Event().wait()
        if self.where == where:
            raise ConnectionError(f"no {where} today")


class Stop(Callback):
    """Ends the first attempt at step 6, as a user would."""

    def on_step_end(self, ctx):
        if ctx.step == 6:
            os.kill(os.getpid(), signal.SIGTERM)


def test_csv_and_mlflow_get_each_loss_of_two_ranks_once_across_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    uri, folder = f"file:{tmp_path / 'mlruns'}", RunFolder(tmp_path / "run")
    lines = [f"run.dir={folder.path}", "launcher.devices=2", "callbacks.checkpoint.every=4"]
    lines += logger("csv", f"{LOGGERS}.CSVLogger", save_dir=tmp_path / "csv")
    lines += logger("mlflow", f"{LOGGERS}.MLFlowLogger", tracking_uri=uri)
    lines += ["callbacks.mlflow.wait=200", "callbacks.csv.wait=200"]
    assert check(tiny.FILE, lines).ok and not any(tmp_path.iterdir())

    run(tiny.FILE, [*lines, f"+callbacks.stop={{_target_: {__name__}.Stop}}"])
    assert (folder.state(), folder.status()["step"]) == ("stopped", 6)
    # As after a kill, the loggers are now ahead of the newest checkpoint.
    shutil.rmtree(folder.checkpoints.select("last").path)
    run(tiny.FILE, [*lines, "strategy=fsdp2"])
    assert [attempt["step"] for attempt in folder.manifest()["attempts"]] == [0, 4]

    (file,) = (tmp_path / "csv").rglob("metrics.csv")
    rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file.open())]
    assert rows == folder.metrics()
    assert yaml.safe_load(file.with_name("hparams.yaml").read_text())["optimizer"]["lr"] == 3e-3

    client = mlflow.MlflowClient(uri)
    (sent,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert (sent.info.status, sent.data.params["optimizer/lr"]) == ("FINISHED", "0.003")
    assert sent.data.metrics.keys() == {name for row in rows for name in row} - {"step"}
    history = client.get_metric_history(sent.info.run_id, "train/loss")
    assert [point.step for point in history] == list(range(1, 11))
    losses = tiny.series(folder, "train/loss")
    assert [point.value for point in history] == pytest.approx(losses, rel=1e-5)


def test_loggers_that_fail_or_stall_warn_once_and_sync_makes_up_for_them(tmp_path):
    faults = ["constructor", "config", "metrics", "stall"]
    lines = [line for f in faults for line in logger(f, f"{__name__}.Broken", where=f)]
    folder = run(tiny.FILE, [*lines, "callbacks.stall.wait=0.1"])
    assert (folder.state(), len(tiny.series(folder, "train/loss"))) == ("done", 10)
    said = folder.log(0).read_text()
    assert [said.count(f"callbacks.{fault}: Broken") for fault in faults] == [1] * 4
    assert "ConnectionError: no metrics today" in said

    dropped = [f"~callbacks.{fault}" for fault in faults] + ["~callbacks.wandb"]
    added = logger("csv", "lightning.fabric.loggers.CSVLogger", root_dir=tmp_path / "csv")
    for _ in range(2):
        assert "csv: CSVLogger, version 0" in treadle("sync", folder.path, *dropped, *added).out
    (file,) = (tmp_path / "csv").rglob("metrics.csv")
    assert len(list(csv.DictReader(file.open()))) == len(folder.metrics())


def test_a_missing_or_mistaken_logger_is_refused_with_an_example():
    (missing,) = check(tiny.FILE, ["+callbacks.x=logger"]).errors
    assert check(tiny.FILE, ["+callbacks.x=logger", *shlex.split(missing.fix)]).ok
    (wrong,) = check(tiny.FILE, logger("x", "collections.Counter")).errors
    assert "not a Lightning logger" in wrong.message
    for lines, words in [
        (["+callbacks.x=logger", "callbacks.x.logger=csv"], "_target_"),
        (logger("x", f"{LOGGERS}.CSVLogger"), "save_dir is required"),
        (logger("x", f"{LOGGERS}.CSVLogger", savedir="a"), "Did you mean 'save_dir'"),
    ]:
        with pytest.raises(Refused, match=words):
            Config.resolve(tiny.FILE, lines)
