"""What a child of `run.parent` trains on, for how long, and at which rate."""

import shlex
import shutil

import pytest

import faulty
import phased
import tiny
import treadle
from treadle.testing import run
from treadle_tools.phases.reading import Reading

PARENT = ["schedule=wsd", "schedule.decay=25%", "train.tokens=1024"]
"""8 steps, of which the last two decay."""


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    saves = ["callbacks.checkpoint.every=2", "callbacks.checkpoint.keep_last=null"]
    return run(phased.FILE, [*PARENT, *saves, f"run.root={tmp_path_factory.mktemp('parent')}"])


def seen(folder):
    rows = phased.rows_by_step(folder).values()
    return [place for batch in rows for row in batch for place in phased.places(row)]


def to_be_seen(*overrides):
    plan = phased.prepared(*overrides)
    reading = Reading(plan)
    indices = (i for step in range(plan.start.step, plan.steps) for i in reading.indices(step + 1))
    return [place for index in indices for place in phased.places(reading[index].tokens)]


def test_with_other_weights_each_source_goes_on_in_a_child_and_in_its_child(parent, tmp_path):
    copy = shutil.copytree(parent.path, tmp_path / "parent")
    command = [f"run.parent={copy}", "data.weights={a: 0, b: 1, c: 1}"]
    run(phased.FILE, [*command, *faulty.fault("SIGTERM", step=11)])
    shutil.rmtree(copy)  # Its own checkpoint says where it began.
    child = run(phased.FILE, command)
    assert len({*seen(parent), *seen(child)}) == 2048 // 4

    # That takes the rest of the first epoch of `a`, which the child didn't train on.
    rest = ["data.weights={a: 1, b: 0, c: 0}", "train.global_batch=4", "train.tokens=2880"]
    of_a = [place for place in seen(parent) if place[0] == "a"]
    of_a += to_be_seen(f"run.parent={child.path}", *rest)
    assert sorted(of_a) == [("a", number) for number in range(400)]


def test_a_source_is_known_by_its_content_and_a_changed_one_starts_again(parent):
    changes = ["data.sources.c.name=a", "data.sources.a.name=c", "data.sources.b.tokens=1200"]
    changes += ["data.weights={a: 0, b: 1, c: 1}", f"run.parent={parent.path}:6"]
    before = phased.rows_by_step(parent)
    before = {place for step in range(1, 7) for row in before[step] for place in phased.places(row)}
    of_a = {place for place in to_be_seen(*changes) if place[0] == "a"}
    assert len(of_a) == 160 and not of_a & before
    [note] = treadle.check(phased.FILE, changes, prepare=True).findings
    assert "the data of 'b' isn't the parent's" in note.message


def test_one_dataset_goes_on_as_a_source_of_a_blend():
    alone = ["data={_target_: phased.Numbered, name: a}", "train.steps=6"]
    parent = run(phased.FILE, alone)
    later = to_be_seen(f"run.parent={parent.path}", "train.steps=14")
    assert len({*seen(parent), *later}) == 14 * 128 // 4


def test_shorter_sequences_go_on_and_longer_ones_are_warned_of(parent):
    child = [f"run.parent={parent.path}", "schedule=constant", "optimizer.lr=1e-9"]
    assert len({*seen(parent), *to_be_seen(*child, "train.seq_len=8")}) == 2048 // 4
    findings = treadle.check(phased.FILE, [*child, "train.seq_len=32"], prepare=True).findings
    assert any("may come again" in finding.message for finding in findings)


def test_with_twice_the_batch_it_ends_at_the_tokens_asked_for(parent):
    child = run(phased.FILE, [f"run.parent={parent.path}", "train.global_batch=16"])
    assert (child.status()["step"], tiny.series(child, "train/tokens")[-1]) == (12, 2048)
    assert len({*seen(parent), *seen(child)}) == 2048 // 4
    [finding] = treadle.check(phased.FILE, [f"run.parent={parent.path}", *PARENT]).findings
    assert finding.fix == "train.tokens=2048"


def test_extending_a_finished_run_is_drawn_and_warned_of_with_a_fix_that_works(parent):
    longer = [*PARENT, "train.tokens=3072", f"run.parent={parent.path}"]
    result = treadle.check(phased.FILE, longer)
    drawn = dict(result.plan["lr"])
    assert [drawn[step] for step in range(1, 9)] == tiny.series(parent, "train/lr")
    assert "██▅▁██" in str(result) and "0 at the parent's step 8, then 0.003" in str(result)
    [warning] = result.findings
    assert "ended at 0, and jumps to 0.003" in warning.message
    assert shlex.split(warning.fix) == [f"run.parent={parent.path}:6"]
    assert not treadle.check(phased.FILE, [*longer, *shlex.split(warning.fix)]).findings


def test_without_a_checkpoint_from_before_the_decay_the_warning_says_so(parent, tmp_path):
    copy = shutil.copytree(parent.path, tmp_path / "parent")
    for checkpoint in treadle.RunFolder(copy).checkpoints.list()[:-1]:
        checkpoint.delete()
    [warning] = treadle.check(phased.FILE, ["schedule=wsd", f"run.parent={copy}"]).findings
    assert "kept no checkpoint from before the decay, which followed step 6" in warning.message
