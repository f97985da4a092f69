"""A run whose mix, batch and length change: what the model is given, and what `check` says."""

import json
import random
from collections import Counter

import pytest

import faulty
import phased
import tiny
import treadle
from resuming import Subject
from treadle import Refused
from treadle.store.skips import Skip
from treadle.testing import run
from treadle_tools.phases.reading import Reading
from treadle_tools.provenance.replay import replay

# 4 steps of 8 × 16, then 4 of 16 × 8 on another mix, then 4 of 8 × 32 on a third.
PHASES = [
    "+data.phases.middle={start: 25%, weights: {a: 1, b: 2, c: 1}}",
    "+data.phases.last={start: 1024, weights: {a: 1, b: 0, c: 1}}",
    "+train.phases.middle={start: 512, global_batch: 16, seq_len: 8}",
    "+train.phases.last={start: 50%, seq_len: 32}",
]


def train(folder, *overrides):
    return Subject(run(phased.FILE, [*PHASES, f"run.dir={folder}", *overrides]).path)


def seen(rows, steps):
    return [place for step in steps for row in rows[step] for place in phased.places(row)]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole") / "run")


def test_each_phase_has_its_shape_mix_and_tokens_and_nothing_comes_twice(whole):
    rows = phased.rows_by_step(whole)
    shapes = [(len(batch), len(batch[0])) for batch in rows.values()]
    assert shapes == [(8, 16)] * 4 + [(16, 8)] * 4 + [(8, 32)] * 4
    mixes = {1: {"a": 384, "b": 128}, 5: {"a": 128, "b": 256, "c": 128}, 9: {"a": 512, "c": 512}}
    for first, tokens in mixes.items():
        groups = Counter(name for name, _ in seen(rows, range(first, first + 4)))
        assert {name: 4 * count for name, count in groups.items()} == tokens
    assert max(Counter(seen(rows, rows)).values()) == 1
    assert tiny.series(whole, "train/tokens")[-1] == 2048
    starts = [(each["name"], each["first_step"]) for each in whole.manifest()["phases"]]
    assert starts == [("", 1), ("middle", 5), ("last", 9)]


@pytest.mark.parametrize("layout", [(2, "ddp"), (4, "fsdp2")])
def test_more_ranks_see_the_same_samples(whole, tmp_path, layout):
    other = train(tmp_path / "run", f"launcher.devices={layout[0]}", f"strategy={layout[1]}")
    assert phased.rows_by_step(other) == phased.rows_by_step(whole)
    for name in ("train/loss", "val/loss"):
        assert tiny.series(other, name) == pytest.approx(tiny.series(whole, name), rel=1e-5)


def test_it_resumes_bit_identically_from_before_at_and_after_a_boundary(whole, tmp_path):
    for step in (3, 4, 5, 8):
        assert train(tmp_path / "run", *faulty.fault("SIGTERM", step)).status()["step"] == step
    train(tmp_path / "run").assert_identical_to(whole)


def test_validation_measures_the_same_in_every_phase(tmp_path):
    frozen = train(tmp_path / "run", "optimizer.lr=1e-30")
    plain = run(phased.FILE, ["optimizer.lr=1e-30", "train.steps=1"])
    assert tiny.series(frozen, "val/loss") == [tiny.series(plain, "val/loss")[0]] * 4


def test_a_roll_back_keeps_the_budgets_and_a_replay_agrees(tmp_path):
    spoil = ["+callbacks.bad={_target_: phased.BadBatch, step: 6}", "+callbacks.spikes=spikes"]
    folder = train(tmp_path / "run", *spoil)
    [skip] = json.loads((folder.path / "skips.json").read_text())["skips"]
    assert (skip["start"], skip["stop"]) == (32, 64)  # Steps 5 and 6, but none of the phase before.
    tokens = [row["train/tokens"] for row in folder.metrics()]
    assert tokens == [*range(0, 1024, 128), *range(1024, 2049, 256)]
    entries = faulty.witnessed(folder, "rows")
    last_try = {entry["step"]: entry["rows"] for entry in entries}
    first_try = {entry["step"]: entry["rows"] for entry in reversed(entries)}
    kept, skipped = seen(last_try, last_try), seen(first_try, (5, 6))
    assert len(set(kept)) == len(kept) == 2048 // 4 and not set(kept) & set(skipped)
    assert replay(folder, None, []).identical


@pytest.mark.parametrize("seed", range(12))
def test_no_text_comes_twice_in_an_epoch_and_almost_none_is_passed_over(seed):
    rng, overrides = random.Random(seed), ["train.tokens=16000"]
    for name, start in enumerate(rng.sample(range(100), 3)):
        sizes = f"seq_len: {rng.choice([4, 8, 32])}, global_batch: {rng.randint(1, 9)}"
        overrides.append(f"+train.phases.p{name}={{start: {start}%, {sizes}}}")
    for name, start in enumerate(rng.sample(range(16000), 2)):
        weights = f"a: {rng.randint(1, 5)}, b: {rng.randint(0, 5)}, c: {rng.randint(0, 5)}"
        overrides.append(f"+data.phases.p{name}={{start: {start}, weights: {{{weights}}}}}")
    plan = phased.prepared(*overrides)
    reading, by_source = Reading(plan), {}
    for step in range(1, plan.steps + 1):
        for index in reading.indices(step):
            assert len(reading[index].tokens) == plan.stretch_at(step).seq_len + 1
            by_source.setdefault(reading[index].source, []).extend(
                phased.places(reading[index].tokens)
            )
    assert 0 <= 4 * sum(map(len, by_source.values())) - 16000 < plan.stretches[-1].step_tokens
    for groups in by_source.values():
        # An epoch has 400 groups. Each of five boundaries may leave out less than a block of 8.
        epochs = [set()]
        for group in groups:
            if group in epochs[-1]:
                assert len(epochs[-1]) >= 400 - 5 * 7
                epochs.append(set())
            epochs[-1].add(group)


def test_a_step_is_found_beyond_skips():
    reading = Reading(phased.prepared(*PHASES), [Skip(8, 24, ""), Skip(48, 64, "")])
    starts = [reading.indices(step).start for step in range(1, 11)]
    assert starts == [0, 24, 32, 40, 64, 80, 96, 112, 128, 136]


def test_a_change_of_batch_alone_keeps_the_order_of_the_samples():
    plan = phased.prepared("+train.phases.small={end: 25%, global_batch: 2}")
    assert [(each.steps, each.global_batch) for each in plan.stretches] == [(16, 2), (12, 8)]
    reading, plain = Reading(plan), phased.prepared().samples("train")
    assert all((reading[i].tokens == plain[i].tokens).all() for i in range(128))


def test_shares_of_a_run_in_steps_or_epochs_count_steps_or_tokens():
    phase = "+train.phases.big={start: 50%, global_batch: 16}"
    in_steps = phased.prepared(phase, "train.steps=10")
    assert [each.steps for each in in_steps.stretches] == [5, 5]
    in_epochs = phased.prepared(phase, "train.epochs=0.96")  # 192 samples.
    assert [each.steps for each in in_epochs.stretches] == [12, 6]


def test_check_draws_the_plan_and_plans_memory_for_the_largest_phase():
    result = treadle.check(phased.FILE, PHASES, prepare=True)
    assert not result.findings
    assert "············████████████  last        steps 9 to 12, 1,024 tokens" in str(result)
    assert "a 25%, b 50%, c 25%" in str(result)
    assert result.plan["epochs"] == {"a": 0.64, "b": 0.24, "c": 0.4}
    longest = treadle.check(phased.FILE, ["train.seq_len=32"]).plan["memory"]["total"]
    assert (result.plan["memory"]["phase"], result.plan["memory"]["total"]) == ("last", longest)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.phases.middle.end=75%"], "middle.end: it overlaps 'last'"),
        (["data.phases.middle.start=50%"], "both start at"),
        (["train.phases.last.end=10%"], "isn't after its start"),
        (["+data.phases.last.weights.aa=1"], "last.weights: there is no source 'aa'"),
        (["~data.phases.last.weights.b"], "Try: +data.phases.last.weights.b=1"),
        (["train.phases.last.seq_len=null"], "it changes nothing"),
        (
            ["launcher.devices=2", "strategy=tp", "train.phases.last.seq_len=33"],
            "Try: train.phases.last.seq_len=32",
        ),
        (["model.positions=16"], "train.phases.last.seq_len: 32 is longer than the model's 16"),
        (["train.phases.last.seq_len=1e9"], "memory: in the phase 'last', each rank needs"),
    ],
)
def test_check_refuses(overrides, words):
    findings = treadle.check(phased.FILE, [*PHASES, *overrides]).findings
    assert any(words in str(each) for each in findings if each.level == "error"), findings


@pytest.mark.parametrize("start", ["0.8", "120%", "-5", "soon"])
def test_a_start_is_tokens_or_a_share(start):
    with pytest.raises(Refused, match=r"train\.phases\.last\.start.*a share such as 80%"):
        treadle.check(phased.FILE, [*PHASES, f"train.phases.last.start={start}"])


def test_a_phase_that_never_comes_is_warned_of():
    [finding] = treadle.check(phased.FILE, [*PHASES, "data.phases.last.start=1e6"]).findings
    assert finding.key == "data.phases.last" and "no step falls in it" in finding.message


@pytest.mark.parametrize("key", ["train.phases.last.start", "train.phases.middle.end"])
def test_a_number_meant_as_steps_is_pointed_out_beside_the_errors_it_causes(key):
    findings = treadle.check(phased.FILE, [*PHASES, f"{key}=9"]).findings
    assert any(each.key == key and "9 counts tokens" in each.message for each in findings)


def test_chats_can_join_at_one_length(tmp_path):
    rows = [{"q": f"{n}+1", "a": f"{n + 1}"} for n in range(200)]
    (file := tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    chats = ["data.sources.c=chat", f"data.sources.c.paths={file}", "data.sources.c.prompt=q"]
    chats += ["data.sources.c.reply=a"]
    chats += ["train.phases.last.seq_len=128", "train.seq_len=64", "train.tokens=4096"]
    with pytest.raises(Refused, match="the source 'c' is packed with whole chats"):
        train(
            tmp_path / "twice",
            *chats,
            "data.phases.last.start=50%",
            "train.phases.middle.seq_len=64",
        )
    once = ["data.phases.middle.weights.c=0", "data.phases.last.start=50%"]
    folder = train(tmp_path / "run", *chats, *once)
    last = phased.rows_by_step(folder)[folder.status()["step"]]
    assert sum(b"+1" in bytes(t for t in row if t < 256) for row in last) == 4
