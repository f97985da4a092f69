"""Made-up secrets are planted wherever users put them, and looked for in all that is written."""

import base64
import dataclasses
import json
import os
import random
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

import forked
import tiny
from commands_here import treadle
from treadle import Config, RunFolder, without_secrets
from treadle.config import identity
from treadle_tools.sweeps.options import Options
from treadle_tools.sweeps.sweep import Sweep

MARK = "pl4nted"
"""Part of every secret."""
CORPUS = "".join(json.dumps({"text": f"line {n} " * 9}) + "\n" for n in range(200)).encode()
RECIPE = """
from tiny import recipe

SIGNED = "{address}/b.jsonl?part=2&X-Amz-Date=1&X-Amz-Signature=" + "{mark}-in-recipe"
recipe = recipe.override("data=text", f"data.validation_paths={{SIGNED}}")
"""


class Guarded(BaseHTTPRequestHandler):
    """Serves only those who show a secret."""

    def do_HEAD(self):
        password = base64.b64decode(self.headers.get("Authorization", "").partition(" ")[2])
        allowed = MARK in self.path or MARK.encode() in password
        self.send_response(200 if allowed and ".jsonl" in self.path else 403)
        self.send_header("Content-Length", len(CORPUS))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CORPUS)

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def project(tmp_path, monkeypatch, address):
    """A checkout whose uncommitted changes hold secrets."""
    changes = {
        "secrets/prod.yaml": f"login: {MARK}-in-a-folder\n",
        "launch.sh": f"export WANDB_API_KEY={MARK}-assigned\nlogin {MARK}-from-the-shell\nls -l\n",
        "recipe.py": RECIPE.format(address=address, mark=MARK),
    }
    (home := tmp_path / "project" / "secrets").mkdir(parents=True)
    monkeypatch.chdir(home.parent)
    monkeypatch.setenv("MY_SERVICE_TOKEN", f"{MARK}-from-the-shell")
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    for name in changes:
        Path(name).touch()
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "start"]):
        subprocess.run(["git", *words], check=True)
    for name, text in changes.items():
        Path(name).write_text(text)
    yield home.parent
    for name in [name for name in os.environ if name.startswith("TREADLE_SECRET_")]:
        del os.environ[name]


def planted(address, renewal=0):
    with_password = address.replace("://", f"://me:{MARK}-password-{renewal}@")
    return [
        "recipe.py",
        f"data.paths=[{with_password}/a.jsonl,{address}/c.jsonl?se={renewal}&sig={MARK}{renewal}]",
        f"+launcher.env.FTP_PROXY=http://me:{MARK}-proxy@127.0.0.1:1",
        f"+launcher.env.rsync_proxy=me:{MARK}-bare-proxy@127.0.0.1:1",
        f"+launcher.env.GITHUB_PAT={MARK}-pat",
    ]


def leaks(home, *messages):
    files = [f for f in home.rglob("*") if f.is_file() and home / "project" not in f.parents]
    found = [str(file) for file in files if MARK.encode() in file.read_bytes() or MARK in str(file)]
    return found + [message for message in messages if MARK in message]


def test_no_secret_reaches_a_file_or_a_message(project, address, tmp_path):
    trackers = ["+callbacks.wandb=wandb", "+callbacks.tensorboard=tensorboard"]
    remote = f"run.remote=file://{tmp_path}/remote"
    said = [forked.finish("train", *planted(address), *trackers, remote).output]
    [run] = map(RunFolder, (tmp_path / "runs").iterdir())
    assert list(run.path.rglob("*.wandb")) and "+ls -l" in run.manifest()["git"]["diff"]
    assert run.config().tree["data"]["validation_paths"] == [f"{address}/b.jsonl?part=2"]

    renewed = planted(address, renewal=1)
    for command in (
        ["train", *renewed],
        ["check", *renewed, "--json"],
        ["show", *renewed],
        ["diff", run.path, *renewed],
        ["lock", *renewed],
        ["train", *planted(address, renewal=2), "--locked"],
        ["report", run.path, "-o", tmp_path / "report.html"],
        ["train", *renewed, "launcher=slurm", "launcher.gpu=cpu", "run.seed=1", "--dry-run"],
    ):
        ended = treadle(*command)
        said.append(ended.out + ended.err)
    assert "already finished" in said[1]
    assert list((tmp_path / "runs").rglob("train.sbatch"))
    said.append(
        treadle("prepare", "recipe.py", f"data.paths={address}/x?token={MARK}", expect=2).err
    )
    assert leaks(tmp_path, *said, (project / "recipe.lock").read_text()) == []


def test_a_sweep_keeps_secrets_out_and_gives_each_trial_a_remote(project, address, tmp_path):
    remote = f"run.remote=file://{tmp_path}/remote"
    recipe, paths = planted(address)[:2]
    sweep = Sweep(recipe, [paths, remote, "optimizer.lr=1e-3,2e-3"], Options())
    sweep.folder.mkdir(parents=True)
    sweep._save_points()
    for trial in sweep.trials:
        with trial.job.hold():
            trial.job.record()
    mirrored = [RunFolder(path).config() for path in (tmp_path / "remote").iterdir()]
    assert sorted(config.tree["optimizer"]["lr"] for config in mirrored) == [1e-3, 2e-3]
    best = dataclasses.replace(sweep.results()[0], state="done")
    assert leaks(tmp_path, sweep.best_command([best])) == []


def test_a_process_that_reads_the_run_folder_gets_the_secrets_by_inheritance(project, address):
    config = Config.resolve(planted(address)[0], planted(address)[1:])
    (project / "config.yaml").write_text(config.to_yaml())
    stored = Config.read(project)
    assert MARK not in json.dumps(stored.to_dict())
    assert stored.build("launcher").env["rsync_proxy"] == f"me:{MARK}-bare-proxy@127.0.0.1:1"
    assert stored.override("run.seed=1").build("data").paths == config.build("data").paths
    assert all(MARK in path for path in stored.build("data").paths)


def test_a_run_whose_hash_held_a_signature_is_still_found(tmp_path):
    def resolve(signature):
        return Config.resolve(tiny.FILE, ["data=text", f"data.paths={url}{signature}"])

    url = "http://127.0.0.1:1/a.jsonl?Expires=1&Signature="
    config = resolve("first")
    signed = config.identity | {"data.paths": [f"{url}first"]}
    old = config.dir.with_name(f"tiny-{identity.digest(signed)}")
    old.mkdir(parents=True)
    (old / "manifest.json").write_text(json.dumps({"identity": signed}))
    stored = config.to_dict() | {"data": config.tree["data"] | {"paths": [f"{url}first"]}}
    (old / "config.yaml").write_text(yaml.safe_dump(stored))
    assert resolve("first").dir == resolve("renewed").dir == old != config.dir
    assert "first" not in Config.read(old).to_yaml()
    assert Config.read(old).build("data").paths == [f"{url}renewed"]
    shutil.rmtree(old)
    assert resolve("renewed").dir == config.dir


def test_any_signing_of_a_url_gives_the_same_text():
    chance = random.Random(0)
    signings = [
        "X-Amz-Algorithm X-Amz-Credential X-Amz-Date X-Amz-Expires X-Amz-Signature",
        "X-Goog-Algorithm X-Goog-Credential X-Goog-Date X-Goog-SignedHeaders X-Goog-Signature",
        "AWSAccessKeyId Expires Signature",
        "Policy Key-Pair-Id Signature",
        "sv st se sp sr sig",
        "access_token",
    ]
    for _ in range(500):
        secret = "".join(chance.choices("abcXYZ019%+=~_-", k=12))
        kept = chance.sample(
            ["part=2", "versionId=a7", "author=me", "max_tokens=3"], chance.randrange(3)
        )
        fields = kept + [f"{name}={secret}" for name in chance.choice(signings).split()]
        user = chance.choice(["", f"{secret}@", f"me:{secret}@", f"me:a@{secret}@"])
        frame = chance.choice(["{}", "url='{}'", "at {}. Then", "[{},s3://b/c]", "zip://a::{}"])
        clean = "https://host:8/a@b.txt" + ("?" + "&".join(kept) if kept else "")
        signed = f"https://{user}host:8/a@b.txt?{'&'.join(fields)}"
        assert without_secrets(frame.format(signed)) == frame.format(clean)
        assert without_secrets(frame.format(clean)) == frame.format(clean)


@pytest.mark.parametrize(
    "command",
    [
        ["train", tiny.FILE, "run.root=s3://b"],
        ["train", tiny.FILE, "run.dir=file:///b"],
        ["train", tiny.FILE, "run.cache=gs://b"],
        ["report", ".", "-o", "s3://b/report.html"],
        ["plugins", "new", "mine", "--kind=model", "--dir=file:///b"],
        ["logs", "s3://b/run"],
    ],
)
def test_a_url_is_not_taken_for_a_local_path(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "URL" in treadle(*command, expect=2).err
    assert list(tmp_path.iterdir()) == []
