import pytest
import torch

import chats
import scored
import tiny
import treadle
from treadle.testing import run

SHORT = ["train.steps=4", "train.eval_every=2", "train.seq_len=64", "train.micro_batch=2"]
LAYOUTS = {
    "single": [],
    "fsdp2": ["strategy=fsdp2", "launcher.devices=2"],
    "tp": ["strategy=tp", "launcher.devices=2"],
    "cp": ["strategy=fsdp2", "strategy.cp=2", "launcher.devices=2"],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("tasks"), scored.questions(70)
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


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_scores_of_eval_and_trains_as_it_would_without(layout, files):
    lines = [*SHORT, *LAYOUTS[layout], "model.dropout=0.1"]
    plain = run(tiny.recipe, [*lines, "run.name=plain"])
    measured = run(tiny.recipe, [*lines, *benchmarks(files)])
    assert measured.path != plain.path
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert tiny.series(measured, name) == tiny.series(plain, name)
    torch.testing.assert_close(*map(tiny.final_weights, (measured, plain)), rtol=0, atol=0)

    rows = [row for row in measured.metrics() if scores(row)]
    assert [row["step"] for row in rows] == [0, 2, 4]
    tasks = {"quiz": files[0], "words": files[1], "echo": scored.Echo()}
    expected = {
        f"bench/{name}/{metric}": estimate.value
        for name, found in treadle.evaluate(measured, task=tasks).tasks.items()
        for metric, estimate in found.metrics.items()
    }
    assert scores(rows[-1]) == pytest.approx(expected, rel=1e-4)


def test_its_metrics_reach_keep_best_wandb_and_the_report(files, tmp_path):
    from commands_here import treadle as command
    from wandb_files import offline_run

    metric, key = "bench/words/perplexity", "callbacks.checkpoint"
    best = [f"{key}.keep_best=1", f"{key}.metric={metric}", f"{key}.mode=max"]
    more = ["+callbacks.wandb=wandb", "callbacks.benchmarks.every=1"]
    folder = run(tiny.recipe, [*SHORT, *benchmarks(files), *best, *more])
    values = tiny.series(folder, metric)
    assert len(values) == 5 and offline_run(folder).rows == folder.metrics()
    chosen = treadle.evaluate(folder, checkpoint="best", task=files[1]).tasks["words"]
    assert chosen.metrics["perplexity"].value == pytest.approx(max(values[1:]), rel=1e-4)
    command("report", folder.path, "--out", tmp_path / "report.html")
    assert metric in (tmp_path / "report.html").read_text()


def test_a_sweep_ranks_by_it_without_any_validation(files):
    from commands_here import treadle as command

    metric, lines = "bench/words/perplexity", [*SHORT, *benchmarks(files), "train.eval_tokens=0"]
    found = command("sweep", tiny.FILE, *lines, "optimizer.lr=1e-2", "--metric", metric, "--json")
    [trial] = found.json["trials"]
    assert trial["value"] == tiny.series(treadle.RunFolder(trial["folder"]), metric)[-1]


def test_mistakes_surface_before_training(files, tmp_path):
    bad = chats.write(tmp_path / "bad.jsonl", [scored.questions(1)[0] | {"answer": 9}])
    key, saving = "callbacks.benchmarks", "callbacks.checkpoint"
    best = [f"{saving}.keep_best=1"]
    for lines, cause in (
        ([f"{key}.tasks={bad}"], f"{key}.settings.skip_bad=true"),
        ([f"{key}.chat_template=true"], "no chat template"),
        ([*best, f"{saving}.metric=bench/quiz/ac"], "Did you mean 'bench/quiz/acc'"),
        ([*best, f"{saving}.metric=bench/quiz/acc"], f"Try: {saving}.mode=max"),
    ):
        findings = treadle.check(tiny.recipe, [*benchmarks(files), *lines]).findings
        assert any(cause in str(finding) for finding in findings), findings
