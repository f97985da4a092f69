import json
import random
import re
import shutil
from html.parser import HTMLParser

import pytest

import tiny
from commands_here import treadle
from treadle import RunFolder
from treadle.testing import run
from treadle_tools.reports import charts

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
    assert found["b"]["best_loss"] == min(tiny.series(RunFolder(root / "b"), "val/loss"))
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
    for _ in range(100):
        scale, offset = 10 ** chance.uniform(-12, 12), chance.choice([0, 0, -0.5, 1e10])
        count = chance.choice([2, 3, 1500])
        points = [(n, (chance.random() ** 9 + offset) * scale) for n in range(count)]
        drawn = re.search(r'points="(.*?)"', charts.lines("", [charts.Series("", "", points)]))[1]
        pairs = [tuple(map(float, pair.split(","))) for pair in drawn.split()]
        assert len(pairs) <= 402 and all(0 <= x <= 520 and 0 <= y <= 290 for x, y in pairs)
        assert max(points, key=lambda point: point[1]) in charts._thin(points)
