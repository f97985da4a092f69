import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import forked
import warm_shell
from clusters import needs_slurm, until
from treadle import Config, Job, Refused, RunFolder
from treadle_plugins.launchers.slurm import commands
from treadle_plugins.launchers.slurm.scripts import seconds_in
from treadle_tools import scheduled
from treadle_tools.api.train import launch

HOSTILE = """a b'c"d $(touch pwned) `touch pwned` ; #e %j é"""


@pytest.fixture
def submit(site):
    folders = []

    def submit(*overrides, dry_run=False):
        config = Config.resolve(site.recipe, [*site.overrides, "launcher=slurm", *overrides])
        job = Job(config, dry_run=dry_run)
        folders.append(job.folder)
        assert launch(job) == 0
        return job.folder

    yield submit
    for folder in folders:
        scheduled.cancel(folder)


@pytest.fixture
def stand_in(tmp_path):
    """Overrides that have each job run a line of bash in place of training."""

    def overrides(train):
        program = tmp_path / "python"
        program.write_text(
            "#!/bin/bash\n[[ $4 == train ]] || exit 0\n"
            f'run=$5\necho >>"{tmp_path}/starts"\n{train}\n'
        )
        program.chmod(0o755)
        return [f"launcher.python={program}", "launcher.prepare_shards=1"]

    return overrides


def jobs(folder):
    stored = json.loads((folder.path / "slurm" / "jobs.json").read_text())
    return {job["stage"]: job["id"] for job in stored["jobs"]}


def squeue(*options):
    command = ["squeue", "--noheader", *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def ending(folder):
    until(lambda: not squeue(f"--jobs={','.join(jobs(folder).values())}"), 600)
    return scheduled.state_of(folder)


def logs(folder):
    return "".join(file.read_text() for file in scheduled.logs_of(folder))


@needs_slurm
def test_two_nodes_requeue_after_a_signal_and_match_the_local_run(
    site, submit, matches_local, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_do_not_write_this_down")
    (site.switches / "pause").touch()
    settings = ["launcher.nodes=2", "launcher.prepare_shards=2", f"launcher.env.NOTE={HOSTILE}"]
    settings += [f"run.dir={tmp_path / HOSTILE}", "run.stages=prepare,train,export"]
    folder = submit(*settings)
    submitted = jobs(folder)
    assert list(submitted) == ["shards", "prepare", "train", "export"]
    assert jobs(submit(*settings)) == submitted
    with pytest.raises(Refused, match=r"(queued|running) with Slurm"):
        Job(Config.resolve(site.recipe, [*site.overrides, settings[3]])).refuse_if_running()
    Path(site.recipe).write_text("raise SystemExit('edited after submission')")

    def paused():
        assert scheduled.state_of(folder) in scheduled.ACTIVE, logs(folder)
        return (site.switches / "paused").exists()

    until(paused, 600)
    assert scheduled.state_of(folder) == "running"
    # What Slurm sends before the time limit.
    subprocess.run(["scancel", "--batch", "--signal=USR1", submitted["train"]], check=True)
    assert ending(folder) == "done", logs(folder)

    assert "Stopped by SIGUSR1 at step 5" in logs(folder)
    assert [attempt["step"] for attempt in folder.manifest()["attempts"]] == [0, 5]
    assert folder.status()["stages"] == ["train", "export"]
    matches_local(folder)
    assert json.loads((site.switches / "rank-1.json").read_text()) == {
        "NOTE": HOSTILE,
        "shape": [2, 1],
    }
    assert not list(tmp_path.rglob("pwned"))
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and secret.encode() in f.read_bytes()]


@pytest.fixture
def in_an_ngc_image(tmp_path):
    """Overrides that give each task the variables that pyxis and enroot's PyTorch hook set."""
    program = tmp_path / "python"
    program.write_text(
        "#!/bin/bash\n"
        "export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS\n"
        'export MASTER_ADDR=$(scontrol show hostname "$SLURM_STEP_NODELIST" | head -n 1)\n'
        "export MASTER_PORT=$((61000 + SLURM_JOB_ID % 4536))\n"
        f'exec {warm_shell.shell().programs / "python"} "$@"\n'
    )
    program.chmod(0o755)
    return [f"launcher.python={program}", "launcher.prepare_shards=1"]


@needs_slurm
@pytest.mark.parametrize("nodes", [1, 2])
def test_in_an_ngc_image_each_node_starts_its_ranks(
    site, submit, in_an_ngc_image, matches_local, nodes
):
    shape = [f"launcher.nodes={nodes}", "launcher.devices=2"]
    folder = submit(*in_an_ngc_image, *shape, "run.stages=prepare,train,eval")
    assert ending(folder) == "done", logs(folder)
    assert json.loads((site.switches / "rank-1.json").read_text())["shape"] == [nodes, 2]
    assert folder.status()["stages"] == ["train", "eval"]
    matches_local(folder)


@needs_slurm
def test_a_job_that_was_planned_for_gpus_does_not_train_without_any(submit, in_an_ngc_image):
    folder = submit(*in_an_ngc_image, "launcher.sbatch.gpus-per-node=null")
    assert ending(folder) == "failed"
    assert "Slurm gave the job none" in folder.status()["message"]


@needs_slurm
def test_a_failed_prepare_leaves_nothing_pending(site, submit, corpus, tmp_path):
    bad = shutil.copytree(corpus.partition("=")[2], tmp_path / "bad")
    with (bad / "1.jsonl").open("a") as file:
        file.write("{oops\n")
    folder = submit(
        f"data.paths={bad}", "launcher.prepare_shards=2", "run.stages=prepare,train,eval"
    )
    assert ending(folder) == "failed"
    assert "1.jsonl" in folder.status()["message"]
    assert squeue("--states=all", "--format=%T", f"--jobs={jobs(folder)['eval']}") == "CANCELLED"
    assert "1.jsonl" in forked.finish("logs", folder.path).output


@needs_slurm
def test_only_crashes_are_requeued_and_only_while_the_run_gets_on(submit, stand_in, tmp_path):
    # The first two attempts reach a new checkpoint, and the third doesn't.
    progress = f'n=$(wc -l <"{tmp_path}/starts"); ((n > 2)) || mkdir -p "$run/checkpoints/step-$n"'
    folder = submit(*stand_in(f"{progress}; kill -KILL $$"), "launcher.restarts=1")
    assert ending(folder) == "failed"
    assert (tmp_path / "starts").read_text().count("\n") == 3
    assert "Not requeuing" in logs(folder)

    assert ending(submit(*stand_in("exit 2"))) == "failed"
    assert (tmp_path / "starts").read_text().count("\n") == 4


@needs_slurm
def test_a_preempted_run_requeues_and_a_cancelled_one_saves_and_stays_stopped(
    submit, stand_in, tmp_path
):
    save = f'sleep 2; echo >>"{tmp_path}/saves"; exit 143'
    ready = f'echo >>"{tmp_path}/ready"'
    (tmp_path / "ready").touch()
    folder = submit(*stand_in(f"trap '{save}' TERM; {ready}; while :; do sleep 0.2; done"))
    until(lambda: (tmp_path / "ready").read_text() == "\n")
    subprocess.run(["scancel", "--signal=TERM", jobs(folder)["train"]], check=True)
    until(lambda: (tmp_path / "ready").read_text() == "\n\n")

    assert forked.finish("cancel", folder.path).last_line == "State: stopped. Cancelled."
    assert (tmp_path / "saves").read_text() == "\n\n"
    assert squeue("--states=all", "--format=%T", f"--jobs={jobs(folder)['train']}") == "CANCELLED"


@needs_slurm
def test_options_reach_slurm_as_text(submit, monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "1")
    comment = HOSTILE + " \\ --hold\\"
    folder = submit(f"launcher.sbatch.comment={comment}", "launcher.sbatch.hold=true",
                    "launcher.time=2:00:00", "launcher.nodes=2", "launcher.devices=4")  # fmt: skip
    assert scheduled.state_of(folder) == "queued"
    train = f"--jobs={jobs(folder)['train']}"
    assert (
        squeue(train, "--format=%l %D %b %k").replace("gres:", "") == f"2:00:00 2 gpu:4 {comment}"
    )


@needs_slurm
def test_a_refusal_is_shown_as_it_came_and_withdraws_the_earlier_jobs(site, submit):
    with pytest.raises(Refused, match=r"(?s)train\.sbatch:\nsbatch: error: .*partition.*: nowhere"):
        submit("launcher.partition=nowhere", "launcher.cpu_sbatch.partition=main")
    assert list(jobs(site.run)) == ["shards", "prepare"]
    assert ending(site.run) == "failed"


@needs_slurm
def test_doctor_examines_an_allocation(site):
    done = forked.finish("doctor", "launcher=slurm", "launcher.nodes=2", "--json")
    report = json.loads(done.output[done.output.index("{") :])
    assert report["healthy"]
    assert [rank["collectives"]["all_reduce"]["bus_gb_per_s"] > 0 for rank in report["ranks"]] == [
        True,
        True,
    ]
    assert not Path(os.environ["TREADLE_RUNS"]).exists()


@pytest.fixture
def no_slurm(monkeypatch, tmp_path):
    bash = shutil.which("bash")
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    commands.node_of.cache_clear()
    yield bash
    commands.node_of.cache_clear()


def test_a_dry_run_writes_the_scripts_without_slurm(submit, no_slurm):
    with pytest.raises(Refused, match="sbatch is not on the PATH"):
        submit()
    folder = submit(
        "launcher.nodes=2", "launcher.devices=8", "launcher.account=chips", "launcher.image=t.sqsh",
        "launcher.mounts=/data:/data", "launcher.setup=[module load cuda]",
        "launcher.sbatch.gpu_bind=closest", "launcher.cpu_sbatch.partition=cpu", dry_run=True,
    )  # fmt: skip
    scripts = {file.stem: file for file in (folder.path / "slurm").iterdir()}
    assert set(scripts) == {"shards", "prepare", "train"}
    for file in scripts.values():
        subprocess.run([no_slurm, "-n", file], check=True)
    train, shards = scripts["train"].read_text(), scripts["shards"].read_text()
    for line in ("--nodes=2", "--gpus-per-node=8", "--account=chips", "--gpu-bind=closest"):
        assert f"#SBATCH {line}\n" in train
    assert "--container-image=t.sqsh" in train and ",/data:/data python -P" in train
    assert "\nmodule load cuda\n" in shards and "--partition=cpu\n" in shards
    assert "--array=0-3\n" in shards and "--gpu" not in shards
    assert scheduled.state_of(folder) == "created"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("launcher.partition=a\n#SBATCH --x", "launcher.partition: .* line break"),
        ("launcher.env.A=x\ny", "launcher.env.A: .* line break"),
        ("launcher.env.A;B=x", "not the name of a variable"),
        ("launcher.env.WANDB_API_KEY=abc", "looks like a secret"),
        ("launcher.setup=[login hf_do_not_write_this_down]", r"launcher.setup: .*\$HF_TOKEN"),
        ("launcher.sbatch.a b=1", "not the long name"),
        ("launcher.sbatch.ntasks_per_node=8", "Use launcher.devices"),
        ("launcher.time=4h", "launcher.time"),
        ("launcher.time=5", "launcher.warn_before=60"),
        ("launcher.mounts=/a:/a", "needs a launcher.image"),
        ("launcher.gpu=h1000", "Did you mean"),
        ("run.dir=a\nb", "run.dir: .* line break"),
        ("run.dir=a\\b", "run.dir: .* backslash"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    site, submit, no_slurm, monkeypatch, override, message
):
    monkeypatch.setenv("HF_TOKEN", "hf_do_not_write_this_down")
    with pytest.raises(Refused, match=message) as refusal:
        submit(override, dry_run=True)
    assert "hf_do_not" not in str(refusal.value)
    assert not site.run.path.exists()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("1:30", 90), ("1:00:30", 3630), ("2-1", 176_400), ("1-0:30", 88_200),
     ("1-0:0:5", 86_405), ("0", float("inf")), ("1h", None), ("1:2:3:4", None), ("", None)],
)  # fmt: skip
def test_time_limits(text, seconds):
    assert seconds_in(text) == seconds


def test_a_damaged_record_of_jobs_is_named(tmp_path):
    (tmp_path / "slurm").mkdir()
    (tmp_path / "config.yaml").write_text("launcher: {_plugin_: 'treadle:slurm'}")
    job = {"stage": "train", "id": "--user=root", "name": "x"}
    (tmp_path / "slurm" / "jobs.json").write_text(json.dumps({"format": 1, "jobs": [job]}))
    with pytest.raises(Refused, match=r"jobs\.json is damaged"):
        scheduled.cancel(RunFolder(tmp_path))
