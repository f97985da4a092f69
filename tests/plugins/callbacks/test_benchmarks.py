import pytest
import torch

import chats
import scored
import tiny
import treadle
from commands_here import enter_trial_forking_ranks
from commands_here import treadle as command
from treadle.testing import run, spawn
from wandb_files import offline_run

SHORT = ["train.steps=2", "train.seq_len=64", "train.global_batch=4", "train.eval_tokens=64"]
TWO = "launcher.devices=2"
MOE = "model=llama_moe model.layers=2 model.width=32 model.heads=4 model.experts=4 model.active=2"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("tasks"), scored.questions(48)
    written = {"quiz": rows, "words": [{"text": row["context"]} for row in rows]}
    return [chats.write(folder / f"{name}.jsonl", each) for name, each in written.items()]


def benchmarks(files):
    key = "callbacks.benchmarks"
    tasks = f"{key}.tasks=[{','.join(files)}]"
    return [
        f"+{key}=benchmarks", tasks, f"+{key}.named.echo={{_target_:scored.Echo}}",
    ]  # fmt: skip


def scores(row):
    return {name: value for name, value in row.items() if name.startswith("bench/")}


def assert_scores_are_those_of_eval(folder, files):
    rows = [row for row in folder.metrics() if scores(row)]
    assert [row["step"] for row in rows] == [0, 2]
    tasks = {"quiz": files[0], "words": files[1], "echo": scored.Echo()}
    expected = {
        f"bench/{name}/{metric}": estimate.value
        for name, found in treadle.evaluate(folder, task=tasks).tasks.items()
        for metric, estimate in found.metrics.items()
    }
    assert scores(rows[-1]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", ["", f"{TWO} strategy=fsdp2", f"{TWO} strategy=tp"])
def test_it_gives_the_scores_of_eval_and_training_is_as_without_it(layout, files):
    lines = [*SHORT, *layout.split(), "model.dropout=0.1"]
    plain = run(tiny.recipe, [*lines, "run.name=plain"])
    measured = run(tiny.recipe, [*lines, *benchmarks(files)])
    assert measured.path != plain.path
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert tiny.series(measured, name) == tiny.series(plain, name)
    torch.testing.assert_close(*map(tiny.final_weights, (measured, plain)), rtol=0, atol=0)
    assert_scores_are_those_of_eval(measured, files)


@pytest.mark.parametrize("layout", ["strategy.cp=2", "strategy.pp=2", f"{MOE} strategy.ep=2"])
def test_other_layouts_give_the_scores_of_eval(layout, files):
    lines = [*SHORT, TWO, "strategy=fsdp2", *layout.split(), *benchmarks(files)]
    assert_scores_are_those_of_eval(run(tiny.recipe, lines), files)


def test_its_metrics_reach_keep_best_wandb_and_the_report(files, tmp_path):
    metric, key = "bench/words/perplexity", "callbacks.checkpoint"
    best = [f"{key}.keep_best=1", f"{key}.metric={metric}", f"{key}.mode=max"]
    more = ["+callbacks.wandb=wandb", "callbacks.benchmarks.every=1"]
    folder = run(tiny.recipe, [*SHORT, *benchmarks(files), *best, *more])
    values = tiny.series(folder, metric)
    assert len(values) == 3 and offline_run(folder).rows == folder.metrics()
    chosen = treadle.evaluate(folder, checkpoint="best", task=files[1]).tasks["words"]
    assert chosen.metrics["perplexity"].value == pytest.approx(max(values[1:]), rel=1e-4)
    command("report", folder.path, "--output", tmp_path / "report.html")
    assert metric in (tmp_path / "report.html").read_text()


def test_a_sweep_ranks_by_it_without_any_validation(files, monkeypatch):
    spawn(int, 1)  # It starts the server from which the trials are forked.
    monkeypatch.setattr("treadle_tools.sweeps.processes._enter", enter_trial_forking_ranks)
    metric, lines = "bench/words/perplexity", [*SHORT[:3], *benchmarks(files)]
    ranking = treadle.sweep(
        tiny.FILE, [*lines, "train.eval_tokens=0", "optimizer.lr=1e-4,1e-2"], metric=metric
    )
    last = [tiny.series(trial.folder, metric)[-1] for trial in ranking.trials]
    assert ranking.best.value == min(last) < max(last)


def test_mistakes_surface_before_training(files, tmp_path):
    bad = chats.write(tmp_path / "bad.jsonl", [scored.questions(1)[0] | {"answer": 9}])
    key, saving = "callbacks.benchmarks", "callbacks.checkpoint"
    best = [f"{saving}.keep_best=1"]
    for lines, cause in (
        ([f"{key}.tasks={bad}"], f"{key}.settings.skip_bad=true"),
        ([*best, f"{saving}.metric=bench/quiz/ac"], "Did you mean 'bench/quiz/acc'"),
        ([*best, f"{saving}.metric=bench/quiz/acc"], f"Try: {saving}.mode=max"),
    ):
        findings = treadle.check(tiny.recipe, [*benchmarks(files), *lines]).findings
        assert any(cause in str(finding) for finding in findings), findings
    with pytest.raises(treadle.Refused, match="no chat template"):
        run(tiny.recipe, [*benchmarks(files), f"{key}.chat_template=true"])
