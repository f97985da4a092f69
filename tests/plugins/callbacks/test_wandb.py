import json
import signal

import pytest

import ports
import tiny
from commands_here import treadle
from forked import Command, finish, is_gone, until
from treadle import Config, Plan, RunFolder
from treadle.testing import run
from treadle_plugins.callbacks import WandB
from wandb_files import offline_run
from wandb_server import WandBServer

ON = "+callbacks.wandb=wandb"
ENDLESS = ["train.steps=100000", "train.eval_every=0", "train.log_every=5"]


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Nobody is logged in, and whatever the client tries stays on loopback."""
    with WandBServer() as server:
        for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
            monkeypatch.delenv(name, raising=False)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        yield server


@pytest.fixture
def logged_in(server, tmp_path):
    """As `wandb login` leaves it."""
    host = server.url.removeprefix("http://")
    (tmp_path / "NETRC").write_text(f"machine {host}\n  login user\n  password {'a' * 40}\n")


def test_without_a_login_two_ranks_write_one_offline_run(server):
    more = ["+callbacks.samples=samples", "callbacks.samples.max_tokens=4"]
    more += ["callbacks.wandb.x_axis=tokens", "callbacks.wandb.artifacts=recipe"]
    folder = run(tiny.FILE, [ON, *more, "launcher.devices=2", "+launcher.env.SOMETHING=hush"])
    found = offline_run(folder)
    assert found.rows == folder.metrics()
    for slot in ("model", "optimizer", "train", "run"):
        assert found.config[slot] == folder.config().tree[slot]
    assert "hush" not in json.dumps(found.config)
    assert (found.run.run_id, found.run.display_name) == (folder.manifest()["id"], folder.path.name)
    assert [m.step_metric for m in found.all("metric") if m.glob_name == "*"] == ["train/tokens"]
    (table,) = folder.path.glob("wandb/offline-run-*/files/media/table/*")
    assert json.loads(table.read_text())["data"] == [[10, "sample", folder.texts()[0]["text"]]]
    (recipe,) = [a for a in found.all("artifact") if a.type == "recipe"]
    assert {e.path for e in recipe.manifest.contents} >= {"config.yaml", "recipe/tiny.py"}
    assert server.requests == 0
    assert "not logged in" in folder.log(0).read_text()


def test_one_offline_run_survives_ctrl_c_and_sigkill_to_the_group(tmp_path):
    folder = RunFolder(tmp_path / "run")
    arguments = ["train", tiny.FILE, ON, *ENDLESS, f"run.dir={folder.path}"]
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = len(folder.metrics())
        with Command(*arguments) as command:
            command.until(lambda: len(folder.metrics()) > before + 2)  # noqa: B023
            below = [each for child in command.children() for each in child.children(True)]
            command.signal_all(number)
            assert command.wait() == status, command.output
        until(lambda: all(map(is_gone, below)))  # noqa: B023
        found, recorded = offline_run(folder), folder.metrics()
        assert found.run.run_id == folder.manifest()["id"]
        assert found.rows == recorded or (status < 0 and found.rows == recorded[:-1])
        assert "Traceback" not in command.output


def test_online_a_resume_and_a_sync_continue_one_run(server, logged_in, tmp_path):
    folder = RunFolder(tmp_path / "run")
    arguments = ["train", tiny.FILE, *ENDLESS, f"run.dir={folder.path}"]
    online = [ON, "callbacks.wandb.project=mine", "callbacks.wandb.wait=200"]
    for overrides in (online, []):  # The second attempt reports nothing, as if the network died.
        before = len(folder.metrics())
        with Command(*arguments, *overrides) as command:
            command.until(lambda: len(folder.metrics()) > before + 2)  # noqa: B023
            command.signal_all(signal.SIGTERM)
            assert command.wait() == 143, command.output
        if overrides:
            (name,) = server.runs
            assert server.rows(name) == folder.metrics()
            assert f"/someone/mine/runs/{name}" in command.output
    assert len(server.rows(name)) < len(folder.metrics())
    assert f"/someone/mine/runs/{name}" in treadle("sync", folder.path).out
    assert list(server.runs) == [name]
    assert server.rows(name) == folder.metrics()
    assert json.loads(server.runs[name]["config"])["optimizer"]["value"]["lr"] == 3e-3


def test_a_run_that_was_deleted_in_wandb_is_sent_anew(server, logged_in):
    folder = run(tiny.FILE)
    server.deleted.add(old := folder.manifest()["id"])
    assert f"/runs/{old}-again-1" in treadle("sync", folder.path).out
    assert server.rows(f"{old}-again-1") == folder.metrics()
    assert json.loads((folder.path / "wandb/treadle.json").read_text())["id"] == f"{old}-again-1"


def test_a_dead_network_leaves_an_offline_run(monkeypatch):
    with ports.reserved() as port:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        folder = run(tiny.FILE, [ON, "callbacks.wandb.wait=200"])
    assert offline_run(folder).rows == folder.metrics()
    assert "treadle sync" in folder.log(0).read_text()
    holding = [f for f in folder.path.rglob("*") if f.is_file() and b"a" * 40 in f.read_bytes()]
    assert not holding


def test_a_server_that_never_answers_does_not_hold_the_run(server, logged_in):
    server.stalled.set()
    command = finish("train", tiny.FILE, ON, "callbacks.wandb.wait=0.5")
    assert "W&B may lack the end of this run" in command.output
    assert Config.resolve(tiny.FILE).dir.joinpath("checkpoints", "step-00000010").exists()


def test_a_client_that_crashes_is_only_a_warning(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "no such mode")
    folder = run(tiny.FILE, [ON])
    assert folder.state() == "done"
    assert "W&B has stopped, which doesn't affect training" in folder.log(0).read_text()


def test_sync_without_a_login_says_to_log_in(server):
    assert "wandb login" in treadle("sync", run(tiny.FILE).path, expect=2).err
    assert server.requests == 0


def test_as_the_program_of_an_agent(monkeypatch, tmp_path):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
    from wandb.sdk.lib.config_util import save_config_file_from_dict

    values = {"optimizer.lr": 1e-05, "optimizer.betas": [0.8, 0.9], "train.clip": None}
    values |= {"train.deterministic": True, "schedule": "linear"}
    chosen = {key: {"value": value} for key, value in values.items()}
    save_config_file_from_dict(str(tmp_path / "chosen.yaml"), chosen)
    agent = {"MODE": "offline", "SWEEP_ID": "s1", "RUN_ID": "r1", "PROJECT": "theirs"}
    for name, value in (agent | {"SWEEP_PARAM_PATH": tmp_path / "chosen.yaml"}).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    folder = run(tiny.FILE, [ON, *create_sweep_command_args({"args": chosen})["args_no_hyphens"]])
    found = offline_run(folder)
    assert (found.run.run_id, found.run.sweep_id, found.run.project) == ("r1", "s1", "theirs")
    assert found.config["optimizer.lr"] == found.config["optimizer"]["lr"] == 1e-5
    assert found.config["optimizer"]["betas"] == [0.8, 0.9]
    assert found.config["train"]["clip"] is None
    assert found.rows == folder.metrics()


def test_the_export_joins_the_same_run(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    folder = run(tiny.FILE)
    (exported := tmp_path / "exported").mkdir()
    (exported / "model.safetensors").write_text("weights")
    WandB(artifacts=("export",)).on_export(folder, Plan.of(folder.config()), exported)
    found = offline_run(folder)
    (artifact,) = found.all("artifact")
    assert (artifact.type, found.run.run_id) == ("model", folder.manifest()["id"])
    assert [entry.path for entry in artifact.manifest.contents] == ["model.safetensors"]
    assert found.rows == folder.metrics()


def test_a_project_name_that_wandb_would_reject_is_refused():
    ended = treadle("train", tiny.FILE, ON, "callbacks.wandb.project=a/b", expect=2)
    assert "callbacks.wandb.project: 'a/b'" in ended.err


def test_a_tag_that_wandb_would_reject_is_refused():
    ended = treadle("train", tiny.FILE, ON, f"callbacks.wandb.tags=[{'x' * 65}]", expect=2)
    assert "callbacks.wandb.tags" in ended.err and "64 characters" in ended.err
