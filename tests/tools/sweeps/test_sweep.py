import csv
import json
import shlex
import signal
from pathlib import Path

import pytest

import tiny
from clusters import needs_slurm
from commands_here import enter_trial_forking_ranks, treadle
from forked import Command, find, is_gone, until
from treadle import Config, Hardware, RunFolder
from treadle.testing import spawn
from treadle_tools.sweeps.options import Options
from treadle_tools.sweeps.results import TrialResult, to_csv
from treadle_tools.sweeps.search import random_point, tpe_point
from treadle_tools.sweeps.space import Space
from treadle_tools.sweeps.sweep import Sweep
from wandb_files import offline_run

PAIR = "--pair=model.width,model.layers"


@pytest.fixture(scope="module", autouse=True)
def _one_fork_server():
    """A process has only one, and the other tests need the one that `treadle.testing` starts."""
    spawn(int, 1)


def sweep(*arguments, recipe=tiny.FILE, expect=0):
    return treadle("sweep", recipe, *arguments, "--json", expect=expect)


def folders(root):
    return [RunFolder(file.parent) for file in find(root, "metrics.jsonl")]


def values(found):
    return [(trial["settings"], trial["value"]) for trial in found["trials"]]


def test_a_distributed_grid_that_is_killed_halfway(tmp_path, monkeypatch):
    corpus, root = tmp_path / "corpus.jsonl", tmp_path / "runs"
    corpus.write_text("".join(json.dumps({"text": f"{n} and {n * n}"}) + "\n" for n in range(300)))
    grid = ["optimizer.lr=1e-3,1e-2", "model.layers=1,2", "data=text", f"data.paths={corpus}"]
    grid += ["data.split=90,10", f"run.cache={tmp_path / 'cache'}"]
    whole = [*grid, "launcher.devices=2", "+callbacks.wandb=wandb", "--parallel=1"]
    with Command("sweep", tiny.FILE, *whole, fresh=True) as command:
        command.until(lambda: "[2/4]" in command.output)
        command.signal_all(signal.SIGKILL)
    monkeypatch.setattr("treadle_tools.sweeps.processes._enter", enter_trial_forking_ranks)
    found = sweep(*whole).json
    runs = folders(root)
    assert [len(run.manifest()["attempts"]) for run in runs] == [1] * 4
    assert {run.manifest()["hardware"]["devices"] for run in runs} == {2}
    assert len({run.prepared().stores for run in runs}) == 1
    assert len(list((tmp_path / "cache").rglob("offsets"))) == len(runs[0].prepared().stores)
    tracked = [offline_run(run).run for run in runs]
    assert len({run.run_id for run in tracked}) == 4
    assert {run.run_group for run in tracked} == {Path(found["sweep"]).name}
    in_one_process = sweep(*grid, f"run.root={tmp_path / 'other'}").json
    assert values(found) == [(k, pytest.approx(v, rel=1e-5)) for k, v in values(in_one_process)]


def test_failures_are_named_and_stop_nothing_and_a_new_value_runs_alone(tmp_path):
    ended = sweep("optimizer.lr=1e30,1e-3,0.001,30", expect=1)
    assert [trial["state"] for trial in ended.json["trials"]] == ["done", "diverged", "diverged"]
    assert "The trial optimizer.lr=1e30 diverged" in ended.err
    assert all(trial["step"] > 0 for trial in ended.json["trials"])
    more = treadle("sweep", tiny.FILE, "optimizer.lr=1e30,1e-3,30,1e-2", expect=1)
    assert [line for line in more.err.splitlines() if "Started" in line] == [
        "Started optimizer.lr=1e-2"
    ]
    (command,) = [shlex.split(line) for line in more.out.splitlines() if "treadle train" in line]
    best = RunFolder(Config.resolve(command[2], command[3:]).dir)
    home = Path(ended.json["sweep"])
    first, *_ = csv.DictReader((home / "results.csv").open())
    assert (first["rank"], first["optimizer.lr"], first["run"]) == ("1", "1e-2", str(best.path))
    assert float(first["val/loss"]) == tiny.series(best, "val/loss")[-1]
    assert "val/loss against each setting" in (home / "report.html").read_text()
    assert len(treadle("runs", home, "--json").json) == 4


def test_a_sweep_in_a_recipe_over_an_operational_key_of_its_own_callback(tmp_path):
    (recipe := tmp_path / "mine.py").write_text(
        "import dataclasses, os, tiny, treadle\n"
        "@dataclasses.dataclass\n"
        "class Score(treadle.Callback):\n"
        "    worth: int = 0\n"
        "    def metric_names(self): return ['score']\n"
        "    def on_step_end(self, ctx): ctx.log({'score': 6 // self.worth})\n"
        "recipe = tiny.recipe.replace(\n"
        "    callbacks={'score': treadle.conf(Score)(), 'wandb': None},\n"
        "    sweep=['callbacks.score.worth=range(0,3)', '--metric', 'score', '--mode=min'],\n"
        ")\n"
    )
    ended = sweep("--mode=max", f"run.dir={tmp_path / 'here'}", recipe=recipe, expect=1)
    assert [trial["value"] for trial in ended.json["trials"]] == [6, 3, None]
    assert "callbacks.score.worth=0 failed: ZeroDivisionError" in ended.err
    assert len(folders(tmp_path / "here")) == 3


def test_ctrl_c_saves_the_trials_and_a_kill_leaves_no_process(tmp_path):
    arguments = ["sweep", tiny.FILE, "optimizer.lr=1e-3,1e-2", "train.steps=100000", "--parallel=1"]

    def steps():
        return sum(len(run.metrics()) for run in folders(tmp_path))

    with Command(*arguments) as command:
        command.until(lambda: steps() > 3)
        command.signal_all(signal.SIGINT)
        assert command.wait() == 130, command.output
    (run,) = folders(tmp_path)
    saved = run.checkpoints.select("last").step
    assert (run.state(), run.metrics()[-1]["step"]) == ("stopped", saved)
    with Command(*arguments) as command:
        command.until(lambda: steps() > saved + 3)
        below = [each for child in command.children() for each in child.children(recursive=True)]
        command._process.kill()
        until(lambda: all(map(is_gone, below)))
    assert below and [attempt["step"] for attempt in run.manifest()["attempts"]] == [0, saved]


def test_cancel_stops_a_sweep_and_its_trials(tmp_path):
    arguments = ["sweep", tiny.FILE, "optimizer.lr=1e-3,1e-2", "train.steps=100000", "--parallel=1"]
    with Command(*arguments, f"run.dir={tmp_path / 'all'}") as command:
        command.until(lambda: any(len(run.metrics()) > 3 for run in folders(tmp_path)))
        assert "State: stopped" in treadle("cancel", tmp_path / "all").out
        assert command.wait() == 128 + signal.SIGTERM, command.output
    (run,) = folders(tmp_path)
    assert run.checkpoints.select("last").step == run.metrics()[-1]["step"]


def test_tpe_prunes_and_grows_without_repeating(tmp_path):
    pytest.importorskip("optuna")
    box = ["optimizer.lr=tag(log,interval(1e-5,1e-2))", "train.eval_every=2", "--method=tpe"]
    first = sweep(*box, "--trials=5", "--parallel=1").json
    again = sweep(*box, "--trials=6", "--parallel=1")
    assert again.err.count("Started") == 1
    assert all(trial in again.json["trials"] for trial in first["trials"])
    pruned = [trial for trial in again.json["trials"] if trial["state"] == "pruned"]
    assert pruned and all(trial["step"] < 10 for trial in pruned)
    for trial in pruned:  # `treadle train` must not take it for a finished run.
        lr = trial["settings"]["optimizer.lr"]
        assert float(lr) < float(again.json["best"]["settings"]["optimizer.lr"])
        assert not Config.resolve(tiny.FILE, [f"optimizer.lr={lr}"]).dir.exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model.heads=4,5"], "In the trial model.heads=5"),
        (["model.heads=4,5", "--method=tpe"], "In the trial model.heads=5"),
        (["optimizer.lr=1e-3,abc"], "optimizer.lr: 'abc'"),
        (["optimizer.lr=1,2", "--metric=val_loss"], "Did you mean 'val/loss'"),
        (["optimizer.lr=1,2", "--metric=val/loss/code"], "no metric"),
        (["optimizer.lr=1,2", "train.eval_tokens=0"], "no metric"),
        (["run.seed=range(0,1001)"], "--allow-large"),
        (["optimizer.lr=interval(0,1)"], "--method random"),
        (["model.width=32,64", "model.layers=1,2,3", PAIR], "model.layers has 3"),
        (["model.width=32,64", "model.layers=1", PAIR], "model.layers isn't given several"),
        (["model.width=32,64", "model.layers=interval(1,4)", PAIR], "has an interval"),
        (["model.width=32,64", "model.layers=1,2", PAIR, PAIR], "named twice"),
        (["model.width=32,64", "--pair=model.width"], "two or more"),
        (["optimizer.lr=1"], "nothing to sweep"),
    ],
)
def test_bad_sweeps_write_nothing(tmp_path, arguments, words):
    assert words in sweep(*arguments, expect=2).err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["grid", "random", "tpe"])
def test_paired_values_stay_together(method):
    lines = ["model.width=32,64,96", "optimizer.lr=1,2", "model.layers=1,1,2"]
    space, past = Space.parse(tiny.recipe, lines, [["model.width", "model.layers"]]), []
    while len(past) < space.size:
        point = {
            "grid": lambda: space.grid()[len(past)],
            "random": lambda: random_point(space, 0, len(past), [r.settings for r in past]),
            "tpe": lambda: tpe_point(space, Options(), 6, past),
        }[method]()
        past.append(TrialResult(point, None, "done", value=len(past)))
    assert sorted(" ".join(result.settings.values()) for result in past) == [
        *("32 1 1", "32 2 1", "64 1 1", "64 2 1", "96 1 2", "96 2 2")
    ]
    assert {"model.width": "96", "optimizer.lr": "1", "model.layers": "1"} not in space


def test_a_ladder_shows_sizes_and_ranks_tokenizers_by_bits_per_byte():
    ladder = ["model.width=32,64", "train.steps=2,4", "tokenizer=bytes,bpe"]
    ladder += ["--pair=model.width,train.steps,tokenizer", "data=text", "data.split=80,20"]
    ladder += [f"data.paths={Path(json.__file__).parent}/*.py"]
    found = sweep(*ladder).json
    assert found["metric"] == "val/bits_per_byte" and len(found["trials"]) == 2
    for trial in found["trials"]:
        run = RunFolder(Path(trial["run"]))
        assert trial["value"] == tiny.series(run, "val/bits_per_byte")[-1]
        assert trial["parameters"] == sum(t.numel() for t in tiny.final_weights(run).values())
        usual = 6 * trial["parameters"] * tiny.series(run, "train/tokens")[-1]
        assert usual / 3 < trial["flops"] < usual * 1.2
    assert "<figcaption>FLOPs" in Path(found["sweep"], "report.html").read_text()
    asked = sweep(*ladder, "--metric=val/loss", "--dry-run")
    assert asked.json["metric"] == "val/loss" and "Try: --metric val/bits_per_byte" in asked.err


def test_random_search_is_repeatable_and_a_dry_run_writes_nothing(tmp_path):
    def drawn(*more):
        box = ["optimizer.lr=interval(0.1,1)", "--method=random", "--dry-run"]
        return [trial["settings"] for trial in sweep(*box, *more).json["trials"]]

    assert drawn("--trials=3")[:2] == drawn("--trials=2") != drawn("--trials=2", "--seed=1")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("more", "each"), [([], 1), (["strategy=fsdp2", "strategy.tp=2"], 2)])
def test_trials_take_as_few_gpus_as_they_need(monkeypatch, more, each):
    monkeypatch.setattr(Hardware, "detect", lambda: Hardware.named("h100", count=4))
    planned = Sweep(tiny.FILE, ["run.seed=range(0,4)", *more], Options())
    assert {trial.job.plan.world_size for trial in planned.trials} == {each}
    assert sum(bool(planned.capacity.take(trial, each)) for trial in planned.trials) == 4 // each


def test_text_stays_text_in_the_csv():
    point = {"run.name": '=HYPERLINK("x"),\n', "data.seed": "-1"}
    text = to_csv([TrialResult(point, None, "failed", message="@SUM(1)")], "val/loss")
    (row,) = csv.DictReader(text.splitlines(keepends=True))
    assert (row["run.name"], row["data.seed"]) == (f"'{point['run.name']}", "-1")
    assert row["message"] == "'@SUM(1)"


@needs_slurm
def test_on_slurm():
    cluster = ["launcher=slurm", "launcher.devices=1", "launcher.prepare_shards=1"]
    found = sweep("optimizer.lr=1e-2,1e30", *cluster, "launcher.restarts=0", expect=1).json
    assert [trial["state"] for trial in found["trials"]] == ["done", "diverged"]
    assert RunFolder(Path(found["best"]["run"])).config().tree["launcher"]["restarts"] == 0
