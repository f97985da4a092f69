"""`treadle data` and the report, against what a run with phases gave its model."""

import re
from collections import Counter

import pytest

import phased
from commands_here import treadle
from treadle.store import skips
from treadle.testing import run
from treadle_plugins.tokenizers import Bytes
from treadle_tools.reports.curves import read_curves
from treadle_tools.reports.phases import marks
from treadle_tools.reports.summary import Summary

PHASES = [
    "+train.phases.long={start: 512, end: 1536, seq_len: 32, global_batch: 2}",
    "+data.phases.anneal={start: 75%, weights: {a: 0, b: 1, c: 1}}",
]
"""Steps 1 to 4 are in no phase, 5 to 20 in `long`, and 21 to 24 in `anneal`."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return run(phased.FILE, [*PHASES, f"run.dir={tmp_path_factory.mktemp('phased') / 'run'}"])


def shown(*arguments):
    return treadle("data", phased.FILE, *arguments, "--samples=99", "--json").json


def assert_shows(step, rows):
    """A sample's text is what the model is given, and then the last target."""
    decode = Bytes().build(()).decode
    texts = ["".join(span["text"] for span in s["parts"][0]["spans"]) for s in step["samples"]]
    found = [(s["source"], text[:-1]) for s, text in zip(step["samples"], texts, strict=True)]
    assert sorted(found) == sorted((phased.places(row)[0][0], decode(list(row))) for row in rows)


@pytest.mark.parametrize(("step", "phase"), [(4, None), (5, "long"), (20, "long"), (21, "anneal")])
def test_a_step_s_samples_are_those_that_it_trained_on(folder, step, phase):
    found, rows = shown(*PHASES, f"--step={step}")["step"], phased.rows_by_step(folder)[step]
    assert (found["phase"], found["global_batch"]) == (phase, len(rows))
    assert {sample["targets"] for sample in found["samples"]} == {len(rows[0])}
    assert_shows(found, rows)


def test_epochs_and_mixes_are_those_of_the_run(folder, tmp_path):
    rows = [row for batch in phased.rows_by_step(folder).values() for row in batch]
    groups = Counter(source for row in rows for source, _ in phased.places(row))
    found = shown(*PHASES)
    for name, source in found["sources"].items():
        assert source["epochs"] == pytest.approx(groups[name] / 400, abs=0.02)
    assert [phase["first_step"] for phase in found["phases"]] == [1, 5, 21]
    out = treadle("data", phased.FILE, *PHASES, "-o", tmp_path / "page.html").out
    assert re.search(r"anneal +21 to 24 +512 +8 +16 +b 50.0%, c 50.0%", out)
    assert "<td>b 50.0%, c 50.0%</td>" in (tmp_path / "page.html").read_text()


def test_a_branch_starts_after_its_parent(folder):
    branch = [f"run.parent={folder.path}", "train.tokens=2304", "data.weights={a: 1, b: 0, c: 1}"]
    child = run(phased.FILE, branch)
    step = shown(*branch)["step"]
    assert step["step"] == 25
    assert_shows(step, phased.rows_by_step(child)[25])
    assert "steps 25 to 26" in treadle("data", phased.FILE, *branch, "--step=3", expect=2).err
    # The report's clock starts there too, although the parent's steps were of other sizes.
    first = read_curves(Summary.read(child.path), 100)["perf/tokens_per_s"].points()[0]
    assert first.place.tokens == 2048 + 128
    assert first.place.seconds == pytest.approx(128 / first.value)


def test_samples_that_the_run_skipped_are_left_out(tmp_path):
    skips.write(tmp_path, [skips.Skip(8, 24, "a spike")])
    step = shown(f"run.dir={tmp_path}", "--step=2")["step"]
    assert [sample["index"] for sample in step["samples"]] == list(range(24, 32))


def test_overlapping_phases_and_a_missing_parent_are_refused(tmp_path):
    assert "run.parent" in treadle("data", phased.FILE, f"run.parent={tmp_path}", expect=2).err
    other = "+train.phases.wide={start: 1024, global_batch: 16}"
    assert "overlaps" in treadle("data", phased.FILE, *PHASES, other, expect=2).err


def test_the_report_marks_where_each_phase_begins(folder, tmp_path):
    summary = Summary.read(folder.path)
    logged = {row["step"]: row["train/tokens"] for row in folder.metrics() if "train/tokens" in row}
    assert {step: summary.tokens_at(step) for step in logged} == logged
    found = marks(0, summary, read_curves(summary, 100))
    places = [(mark.label, mark.place.step, mark.place.tokens) for mark in found]
    assert places == [("long", 4, logged[4]), ("anneal", 20, logged[20])]
    treadle("report", folder.path, "-o", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert html.count("<title>anneal</title>") >= html.count("<figure>") > 0
    assert "<td>anneal</td><td>21</td><td>1,536</td>" in html
