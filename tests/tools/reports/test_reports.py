import json
import os
import random
import re
import shutil
import tracemalloc
from html.parser import HTMLParser

import pytest
import yaml
from rich.cells import cell_len

import tiny
from commands_here import treadle
from treadle import RunFolder
from treadle.testing import run
from treadle_tools.reports import charts, scanning
from treadle_tools.reports.curves import Curve, Place, read_curves
from treadle_tools.reports.summary import Summary

MARKUP = "</pre><script>alert(1)</script><img src=x>&amp;\"'"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    run(tiny.FILE, [f"run.dir={root / 'a'}"])
    run(tiny.FILE, [f"run.dir={root / 'b'}", "optimizer.lr=1e-2", "train.log_every=2"])
    return root


@pytest.fixture
def root(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


def listed(root):
    return {run["path"].rpartition("/")[2]: run for run in treadle("runs", root, "--json").json}


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_runs_lists_what_differs(root):
    found = listed(root)
    assert found["b"]["settings"] == {"optimizer.lr": 0.01, "train.log_every": 2}
    assert found["b"]["best_loss"] == min(tiny.series(RunFolder(root / "b"), "val/loss")[1:])
    assert re.search(r"b +done +10/10 +5\.\d{4} +optimizer.lr=0.01 ", treadle("runs").out)


def test_a_run_is_done_only_with_all_its_stages(root):
    replace_in(root / "a" / "config.yaml", "  - train\n", "  - train\n  - export\n")
    RunFolder(root / "b").update_status(state="running", stages=[])
    assert [run["state"] for run in listed(root).values()] == ["stopped", "failed"]
    RunFolder(root / "a").update_status(stages=["train", "export"])
    assert listed(root)["a"]["state"] == "done"


@pytest.mark.parametrize("name", ["manifest.json", "config.yaml", "status.json"])
@pytest.mark.parametrize("content", [b"", b'{"format": "x", "step": []', b"[1]", b"\xff\0", None])
def test_a_damaged_folder_is_listed_as_damaged(root, name, content):
    (root / "a" / name).unlink()
    if content is not None:
        (root / "a" / name).write_bytes(content)
    elif name == "status.json":
        (root / "a" / name).mkdir()
    assert {k: run["state"] for k, run in listed(root).items()} == {"a": "damaged", "b": "done"}
    treadle("report", root, "-o", root / "page.html")
    assert "damaged" in (root / "page.html").read_text()


def test_reading_executes_nothing(root, tmp_path):
    trap = f"open({str(tmp_path / 'sprung')!r}, 'w')\nclass X: pass\n"
    (root / "a" / "recipe" / "tiny.py").write_text(trap)
    for plugin in ("local", "llama", "progress"):
        old, new = f"_plugin_: treadle:{plugin}", "_target_: treadle_recipe.X"
        replace_in(root / "a" / "config.yaml", old, new)
    RunFolder(root / "a").update_status(state="running", stages=[])
    assert listed(root)["a"]["settings"]["model"] == "treadle_recipe.X"
    treadle("show", root / "a")
    treadle("diff", root / "a", root / "b")
    treadle("diff", root / "a", tiny.FILE)
    treadle("report", root / "a", "-o", tmp_path / "page.html")
    assert not (tmp_path / "sprung").exists()


def test_diff_separates_what_changes_results(root):
    found = treadle("diff", root / "a", root / "b", "--json").json
    assert found["results"] == {"optimizer.lr": {"a": 0.003, "b": 0.01}}
    assert found["operational"] == {"train.log_every": {"a": 1, "b": 2}}
    assert treadle("diff", root / "a", tiny.FILE).out == "No differences.\n"
    found = treadle("diff", tiny.FILE, tiny.FILE, "schedule=wsd", "strategy=ddp", "--json").json
    assert "schedule" in found["results"] and list(found["operational"]) == ["strategy"]
    manifest = RunFolder(root / "b").manifest()
    manifest["fingerprints"]["data"] = "other"
    manifest["attempts"][-1]["versions"]["torch"] = "1.0"
    (root / "b" / "manifest.json").write_text(json.dumps(manifest))
    found = treadle("diff", root / "a", root / "b", "--json").json
    assert "fingerprints.data" in found["results"] and "versions.torch" in found["environment"]


def test_text_stays_text_in_the_page(root, tmp_path):
    folder = RunFolder((root / "a").rename(root / "<img src=x>\"'"))
    folder.texts_file.write_text(
        json.dumps({"step": 1, "name": MARKUP, "text": MARKUP + "\ud800"}) + "\n"
    )
    with folder.metrics_file.open("a") as file:
        file.write(json.dumps({"step": 11, MARKUP: 1, "train/loss": float("nan"), "x": "y"}) + "\n")
    folder.update_status(message=MARKUP)
    replace_in(folder.path / "config.yaml", "parent: null", f"parent: {json.dumps(MARKUP)}")
    treadle("report", folder.path, root / "b", "-o", tmp_path / "page.html")
    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    page.handle_data = texts.append
    page.feed((tmp_path / "page.html").read_text())
    assert not {"script", "img", "link", "src", "href"} & {*tags}
    assert {MARKUP, f"{MARKUP} at step 1", f"\n{MARKUP}?"} <= {*texts}
    assert tags.count("polyline") >= 8


def test_any_curve_is_drawn_within_its_frame_with_its_extremes():
    chance = random.Random(0)
    for _ in range(60):
        scale, offset = 10 ** chance.uniform(-12, 12), chance.choice([0, 0, -0.5, 1e10])
        values = [
            (chance.random() ** 9 + offset) * scale for _ in range(chance.choice([2, 3, 700]))
        ]
        values[1] *= chance.choice([0, 1])
        curve = Curve(50)
        for step, value in enumerate(values):
            curve.add(Place(step, step * 128, step / 7), value)
        kept = [point.value for point in curve.points()]
        assert {min(values), max(values)} <= {*kept} and kept[-1] == values[-1]
        drawn = charts.lines("", [charts.Line("", "", curve.points(), curve.smoothed())])
        paths = re.findall(r'points="(.*?)"', drawn)
        assert len(paths) >= 3
        for path in paths:
            pairs = [tuple(map(float, pair.split(","))) for pair in path.split()]
            assert len(pairs) <= 102 and all(0 <= x <= 520 and 0 <= y <= 290 for x, y in pairs)


def test_smoothing_removes_noise_and_keeps_a_trend():
    curve = Curve(200)
    for step in range(3000):
        curve.add(Place(step, 0, 0), step / 100 + (-1) ** step)
    assert len(curve.smoothed()) > 100
    assert all(p.value == pytest.approx(p.place.step / 100, abs=0.05) for p in curve.smoothed())


def test_tokens_and_time_follow_from_the_rows(root):
    written = [
        {"step": 0, "train/tokens": 0, "loss": 3},
        {"step": 2, "train/tokens": 256, "perf/tokens_per_s": 128, "loss": 2},
        {"step": 3, "loss": 2},
        {"step": 4, "train/tokens": 512, "perf/tokens_per_s": 32, "loss": 1},
    ]
    (root / "a/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in written))
    places = [point.place for point in read_curves(Summary.read(root / "a"), 50)["loss"].points()]
    assert places == [(0, 0, 0), (2, 256, 2), (3, 384, 2), (4, 512, 10)]


def test_the_scan_agrees_with_parsing_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "_BLOCK", 300)
    chance, folder = random.Random(0), RunFolder(tmp_path)
    for _ in range(100):
        lines = []
        for step in range(40):
            value = chance.choice([chance.uniform(-1, 9)] * 6 + [float("nan"), -float("inf"), "x"])
            line = json.dumps({"step": step, chance.choice(["val/loss", "val/loss/a"]): value})
            lines.append(line[: chance.randrange(len(line))] if chance.random() < 0.1 else line)
        folder.metrics_file.write_text("\n".join(lines) + chance.choice(["", "\n"]))
        rows = folder.metrics()
        losses = [row.get("val/loss") for row in rows if row["step"] > 3]
        finite = [loss for loss in losses if isinstance(loss, float) and abs(loss) < 10]
        assert scanning.lowest(folder.metrics_file, "val/loss", 3) == min(finite, default=None)
        assert scanning.last_step(folder.metrics_file) == rows[-1]["step"]


def test_the_loss_before_training_is_never_the_best(root):
    rows = [{"step": 0, "val/loss": 1.0}, {"step": 5, "val/loss": 3.0, "train/loss": 0.5}]
    (root / "a/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "b/metrics.jsonl").write_text(json.dumps(rows[0]) + "\n")
    assert [run["best_loss"] for run in listed(root).values()] == [3.0, None]


def test_a_long_run_is_not_held_in_memory(root):
    row = '{"step": %d, "train/loss": 2.5, "note": "' + "x" * 2000 + '"}\n'
    (root / "a/metrics.jsonl").write_text("".join(row % step for step in range(1, 8001)))
    tracemalloc.start()
    assert listed(root)["a"]["step"] == 8000
    treadle("report", root / "a", "-o", root / "page.html")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (root / "a/metrics.jsonl").stat().st_size / 4


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_runs_fits_the_terminal_and_shows_what_sets_a_run_apart(root, monkeypatch, columns):
    monkeypatch.chdir(root)
    monkeypatch.setenv("COLUMNS", str(columns))
    other = shutil.copytree(root / "a", root / "芯片") / "config.yaml"
    config = yaml.safe_load(other.read_text())
    config["recipe"]["name"] = "other"
    config["model"] |= {"layers": 9, "width": 9, "heads": 9, "kv_heads": 9, "ffn": 9}
    config["data"] |= {"tokens": 9, "held_out_tokens": 9}
    other.write_text(yaml.safe_dump(config))
    child = shutil.copytree(root / "a", root / "child") / "config.yaml"
    replace_in(child, "parent: null", f"parent: {root / 'a'}")
    replace_in(child, "  steps: 10\n", "  steps: 20\n")
    shown = treadle("runs", root).out
    assert max(map(cell_len, shown.splitlines())) <= columns
    assert re.search(r"\nchild .*\s+run.parent=a\s+train.steps=20\s", shown)
    assert re.search(r"\nb .*\s+optimizer.lr=0.01\s+train.steps=10\s+train.log_every=2\s", shown)


def test_report_replaces_no_pipe_and_no_link(root):
    os.mkfifo(root / "pipe")
    assert "not a regular file" in treadle("report", root, "-o", root / "pipe", expect=2).err
    assert (root / "pipe").is_fifo()
    (root / "page.html").touch()
    (root / "latest.html").symlink_to("page.html")
    treadle("report", root, "-o", root / "latest.html")
    assert (root / "latest.html").is_symlink() and "<svg" in (root / "page.html").read_text()
